from pathlib import Path

import pytest


@pytest.fixture
def published(folder_site):
    folder_site.publish(1)
    folder_site.write_recipe(
        2, {"fp32-cpu": {"opset": 18}, "fp16-cuda": {"precision": "fp16", "target": "cuda"}}
    )
    folder_site.write_catalog(aliases={"demo": {"default": "fp32-cpu"}})
    folder_site.run("publish")
    return folder_site


def test_list_shows_variants_aliases_and_history(published):
    cuda, cpu = published.json("list")
    assert (cuda["release"], cuda["aliases"], cpu["release"], cpu["aliases"]) == (1, [], 2, ["default"])
    published.run("rollback", "demo")
    rows = [line.split()[:4] for line in published.run("list", "demo", "--history").stdout.splitlines()[2:]]
    assert rows == [["demo:fp32-cpu", "r2", "rolled", "back"], ["demo:fp32-cpu", "r1", "current", "fp32"]]


def test_list_leaves_out_a_damaged_variant_and_says_so(published):
    published.tamper({"release.json": b"{"})
    result = published.run("list")
    assert "fp16-cuda" in result.stdout
    assert "release.json of demo:fp32-cpu is not valid JSON" in result.stderr


def test_show_gives_a_release_with_the_whole_history(published):
    shown = published.json("show", "demo:fp32-cpu.r1")
    assert (shown["release"], shown["manifest"]["variant"]["opset"], shown["aliases"]) == (1, 17, [])
    assert [one["state"] for one in shown["history"]] == ["earlier", "current"]
    assert "opset 18" in published.run("show", "demo").stdout
    assert "opset 18" in published.run("show", published.pull()).stdout
    assert published.run("show", "demo", "--card").stdout.startswith("---\n")


def test_diff_names_files_and_inputs(published):
    changes = published.json("diff", "demo")
    assert changes == published.json("diff", "demo:fp32-cpu.r1", "demo:fp32-cpu.r2")
    assert [change["name"] for change in changes["files"]] == ["unet/weights.pb"]
    assert {"name": "variant.opset", "old": 17, "new": 18} in changes["inputs"]
    assert "lineage.source.revision" in published.run("diff", "demo").stdout
    assert "same files" in published.run("diff", published.pull(), "demo").stdout


def test_dry_runs_change_nothing(published):
    before = published.refs
    assert "would move from r2 to r1" in published.run("rollback", "demo", "--dry-run").stdout
    assert published.json("copy", "demo", "--to", "mirror", "--dry-run")[0]["status"] == "planned"
    assert "Would fetch" in published.run("pull", "demo", "-o", "out", "--dry-run").stdout
    assert (published.refs, Path("mirror").exists(), Path("out").exists()) == (before, False, False)


def test_pull_prints_the_folder_alone(published):
    assert published.run("pull", "demo", "-o", "out").stdout == f"{Path('out').resolve()}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "nowhere"], "There is no folder nowhere"),
        (["verify", "registry/demo-onnx"], "write hf://registry/demo-onnx"),
        (["verify", "."], "has no manifest.json"),
        (["pull", "demo:fp32-cpu", "--auto"], "name the model alone"),
        (["pull", "demo", "-o", "recipe.yaml"], "is a file"),
        (["rollback", "demo:fp16-cuda"], "no release before"),
        (["copy", "demo", "--to", "registry"], "already"),
        (["list", "demo:fp32-cpu"], "Name a model"),
        (["list", "--from", "nowhere"], "There is no folder"),
        (["publish", "--to", "recipe.yaml"], "Cannot write"),
    ],
)
def test_a_mistake_gets_its_cause(published, arguments, cause):
    assert cause in published.run(*arguments, status=1).stderr
