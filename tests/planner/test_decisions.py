import json
import subprocess
import sys
from pathlib import Path

import pytest

from publisher import build_key, publish
from publisher.artifact.checksums import entry_of
from publisher.errors import RecipeError
from publisher.planner import workflow


def reasons(site, *options, status=0):
    decisions = site.json("plan", "recipe.yaml", "--to", site.to, *options, status=status)
    return {one["variant"]: (one["action"], one["reason"]) for one in decisions}


def test_says_why_each_variant_is_built_or_skipped(site, monkeypatch):
    site.publish(1, {"same": {}, "other": {}})
    site.write_recipe(1, {"same": {}, "other": {"opset": 18}, "new": {}})
    assert reasons(site) == {
        "same": ("skip", "r1 is up to date"),
        "other": ("build", "opset 17 -> 18"),
        "new": ("build", "not published yet"),
    }
    assert reasons(site, "--rebuild")["same"] == ("build", "--rebuild")
    assert reasons(site, "--check", "full")["same"] == ("build", "check quick -> full")

    for change, expected in (
        ({"revision": 2}, ("build", "source changed")),
        ({"shard_size": "1GB"}, ("build", "settings changed")),
        ({"card": {"text": "New"}}, ("card", "the card changed")),
    ):
        site.write_recipe(variants=["same"], **change)
        action, reason = reasons(site)["same"]
        assert (action, reason.split(",")[0]) == expected

    monkeypatch.setattr(build_key, "tools_for", lambda *_: build_key.tool_versions() | {"torch": "99"})
    assert reasons(site)["same"][1].endswith("-> 99")


def test_an_edited_card_template_is_noticed(folder_site):
    for text, status in (("One", "released"), ("One", "unchanged"), ("Two", "updated"), ("One", "updated")):
        Path("card.md").write_text(text)
        assert folder_site.publish(recipe={"card": {"template": "card.md"}}).status == status


def test_a_plan_and_a_dry_run_change_nothing(site):
    site.run("plan", site.write_recipe(), "--to", site.to)
    assert site.json("publish", "recipe.yaml", "--to", site.to, "--dry-run")[0]["status"] == "planned"
    assert site.built == []
    assert site.hub.repos == {} if site.hub else not Path(site.to).exists()


def test_a_source_that_cannot_be_pinned_fails_its_model_alone(hub_site):
    gone = hub_site.write_recipe(file="gone.yaml", name="gone", source={"repo": "upstream/gone"})
    outcomes = hub_site.json("publish", gone, hub_site.write_recipe(), "--to", "hf://acme", status=1)
    assert [outcome["status"] for outcome in outcomes] == ["failed", "released"]
    assert hub_site.hub.repos.keys() == {"acme/demo"}


def test_the_default_registry_is_a_folder_here_or_beside_the_catalogue(folder_site):
    publish(folder_site.write_recipe())
    assert folder_site.run("list").stdout.count("demo:fp32-cpu") == 1

    Path("models").mkdir()
    folder_site.write_recipe(file="models/recipe.yaml")
    Path("models/registry.yaml").write_text("recipes: [recipe.yaml]")
    publish("models/registry.yaml")
    assert Path("models/registry/demo/refs.json").is_file()


def test_a_recipe_that_the_catalogue_does_not_list_is_not_uploaded(hub_site):
    hub_site.write_recipe()
    hub_site.write_catalog(visibility="public")
    experiment = hub_site.write_recipe(file="experiment.yaml", name="experiment")
    with pytest.raises(RecipeError, match="does not list experiment"):
        publish(experiment)
    assert hub_site.hub.log == []

    publish(experiment, to="hf://acme")
    assert hub_site.hub.repos["acme/experiment"].private


def test_a_folder_of_other_files_is_not_made_a_repository(folder_site):
    Path("demo").mkdir()
    Path("demo/model_index.json").write_text("{}")
    output = folder_site.run("publish", folder_site.write_recipe(), "--to", ".", status=1).output
    assert "holds other files" in output
    assert (folder_site.built, len(list(Path("demo").iterdir()))) == ([], 1)


def test_a_variant_is_taken_from_the_recipes_that_have_it(folder_site):
    recipes = [folder_site.write_recipe(1, ["fp16-cuda"], "a.yaml", name="a"), folder_site.write_recipe()]
    assert [outcome.model for outcome in publish(recipes, variants="fp16-*")] == ["a"]
    with pytest.raises(RecipeError, match="Did you mean fp16-cuda"):
        publish(recipes, variants=["fp16-cdua"])


def test_with_nothing_changed_a_fresh_runner_reads_a_few_small_files(hub_site, hub, monkeypatch, tmp_path):
    hub_site.publish(1, ["fp32-cpu", "fp16-cuda"])
    hub.log.clear()
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "fresh"))
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "publisher",
        "publish",
        "recipe.yaml",
        "--to",
        "hf://acme",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert done.stdout.count("is up to date") == 2
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "publisher.planner" in imported
    assert not imported & {"torch", "numpy", "onnxruntime"}
    assert sorted(request.route for request in hub.log) == ["refs"] + ["resolve"] * 6


def matrices(site, per):
    lines = site.run("plan", "--matrix", per).stdout.splitlines()
    return {name: json.loads(value) for name, value in (line.split("=", 1) for line in lines)}


def test_the_matrices_hold_only_the_work_that_is_due(hub_site, monkeypatch):
    hub_site.write_recipe(1, ["a", "b", "c"])
    hub_site.write_catalog()
    publish(variants="a")
    job = {"recipe": "recipe.yaml", "model": "demo", "variant": "*", "repository": "acme/demo"}
    assert matrices(hub_site, "variant") == {
        "builds": [job | {"variant": tag} for tag in "bc"],
        "overviews": [job],
    }
    assert matrices(hub_site, "model")["builds"] == [job]
    monkeypatch.setattr(workflow, "MAX_JOBS", 1)
    assert matrices(hub_site, "variant")["builds"] == [job]

    publish()
    assert matrices(hub_site, "variant") == {"builds": [], "overviews": []}
    hub_site.write_catalog(aliases={"demo": {"default": "b"}})
    assert matrices(hub_site, "variant") == {"builds": [], "overviews": [job]}


def test_the_summary_puts_what_is_behind_first(folder_site):
    folder_site.publish()
    folder_site.write_recipe(1, ["fp32-cpu", "new"])
    lines = folder_site.run("plan", "recipe.yaml", "--markdown").stdout.splitlines()
    assert lines[0].endswith("1 of 2 variants up to date")
    assert [line.split("|")[1:3] for line in lines[4:-2]] == [
        [" `demo:new` ", "  "],
        [" `demo:fp32-cpu` ", " r1 "],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("variants_each", [1, 10, 100])
def test_plan_and_list_over_500_variants_take_few_requests_and_grow_linearly(hub_site, hub, variants_each):
    """A free account may make 1000 API requests and 5000 file requests in five minutes."""
    models, tags = 500 // variants_each, [f"v{n}" for n in range(variants_each)]
    recipes = [hub_site.write_recipe(1, tags, f"m{n}.yaml", name=f"m{n}") for n in range(models)]
    for count in (models // 5, models):
        publish(recipes[:count], to="hf://acme")
        for arguments in (("plan", *recipes[:count], "--to", "hf://acme"), ("list", "--from", "hf://acme")):
            hub.log.clear()
            assert len(hub_site.json(*arguments)) == count * variants_each
            files = len(hub.requests("resolve"))
            assert len(hub.log) - files <= count + 1 + (count if count <= 100 else 0) < 1000
            assert files <= count * (2 * variants_each + 1) < 5000


def test_a_plan_without_the_build_tools_names_the_extra(folder_site, monkeypatch):
    folder_site.publish()
    monkeypatch.setattr("publisher.errors.find_spec", lambda module: module != "diffusers" or None)
    (entry,) = folder_site.json("plan", "recipe.yaml", status=1)
    assert (entry["action"], "install the `build` extra" in entry["reason"]) == ("fail", True)


@pytest.mark.parametrize("damage", [{"components": {}}, {"notes": ["\ud800"]}])
def test_a_manifest_that_no_card_can_be_made_from_is_built_again(folder_site, damage):
    folder_site.publish()
    head = folder_site.repository.head("fp32-cpu")
    manifest = json.dumps(json.loads(head.document("manifest.json")) | damage).encode()
    ledger = head.ledger.model_dump(mode="json")
    ledger["documents"]["manifest.json"] = entry_of(manifest).model_dump()
    folder_site.tamper({"manifest.json": manifest, "release.json": json.dumps(ledger).encode()})

    assert folder_site.json("plan", "recipe.yaml")[0]["reason"] == "the published manifest is damaged"
    assert "manifest.json is" in folder_site.run("overview", "recipe.yaml").stderr
