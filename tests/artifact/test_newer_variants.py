"""What a newer publisher has released is listed, fetched and copied whole, even where it cannot run."""

import json
from pathlib import Path

import pytest

import publisher
from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CARD, LEDGER, MANIFEST, documents_of, encode, parse_manifest
from publisher.artifact.manifest import VariantRecord
from publisher.artifact.reading import read_manifest
from publisher.errors import PublisherError, VerificationError
from publisher.recipe.spec import Variant
from publisher.registry.index import INDEX
from publisher.registry.overview import update_overview
from publisher.registry.releases import Offer, release
from tests.bundles import make_bundle, make_contents, read_tree

NEW = {"added": {"later": [1, None]}}
NEW_VARIANT = {"precision": "fp99", "target": "npu9", "format": "gguf", "packing": "int4"}


def future_manifest(contents, tag, variant):
    """The JSON of a manifest with a new word wherever one can stand, and a new field in every record."""
    fields = json.loads(encode(make_bundle(contents=contents, tag=tag).manifest)) | NEW
    origin = fields["lineage"]["source"] | {"kind": "oci"} | NEW
    sampling = fields["sampling"] | NEW
    port = {"name": "x", "dtype": "bfloat16", "shape": [1, "n"]} | NEW
    check = {"provider": "NPU", "native": True, "runtime": "9", "cases": [], "relative_error": 0.1}
    check |= {"tolerance": 0.2} | NEW
    component = {"precision": "fp99", "inputs": [port], "outputs": [port], "check": check} | NEW
    drawing = {"size": [64, 64], "steps": 2, "psnr": 40.0, "least_psnr": 30.0, "ran_on": "NPU"} | NEW
    sample = {"sample": {"prompt": "a fox"} | NEW, "picture": "a.png", "reference": "b.png", "psnr": 40.0}
    changes = {"loras": [{"origin": origin, "scale": 1.0} | NEW], "embeddings": [{"origin": origin} | NEW]}
    return fields | {
        "family": "flux9",
        "pipeline": "Flux9Pipeline",
        "check": "thorough",
        "variant": fields["variant"] | variant,
        "lineage": fields["lineage"] | {"source": origin, "sampling": sampling} | changes | NEW,
        "components": dict.fromkeys(fields["components"], component),
        "sampling": sampling,
        "drawing": drawing,
        "samples": [sample | NEW],
        "files": {path: entry | NEW for path, entry in fields["files"].items()},
    }


def release_future(site, seed=1, tag="new", variant=NEW_VARIANT, denoiser="dreamer"):
    """Gives the files of the release, its manifest among them."""
    contents = make_contents({"text_encoder": 0, denoiser: seed})
    data = json.dumps(future_manifest(contents, tag, variant)).encode()
    manifest = parse_manifest(data)
    documents = documents_of(manifest, "A newer card") | {MANIFEST: data}
    site.repository.registry.prepare(site.model, public=False)
    release(site.repository, Offer(manifest, documents, lambda _: contents, None, {}, ""))
    update_overview(site.repository)
    return contents | documents


def edit_document(site, name, branch, change):
    fields = json.loads(site.repository.read(site.refs.branches[branch], name))
    change(fields)
    site.tamper({name: json.dumps(fields).encode()}, branch)


def holds(written, given):
    """Whether JSON has all that was given. Writing fills in defaults."""
    if isinstance(given, dict):
        return all(name in written and holds(written[name], value) for name, value in given.items())
    if isinstance(given, list):
        return all(holds(*pair) for pair in zip(written, given, strict=True))
    return written == given


def test_a_manifest_that_is_edited_and_written_again_loses_nothing():
    given = future_manifest(make_contents({"dreamer": 0}), "new", NEW_VARIANT)
    edited = parse_manifest(json.dumps(given).encode()).model_copy(update={"license": "other"})
    assert holds(json.loads(encode(edited)), given | {"license": "other"})


def test_a_field_that_could_not_be_written_again_is_refused():
    data = encode(make_bundle().manifest).replace(b"{", b'{"deep": ' + b"[" * 400 + b"]" * 400 + b",", 1)
    with pytest.raises(VerificationError, match="nested too deeply"):
        parse_manifest(data)


def test_a_setting_that_recipes_gain_is_written_only_where_it_is_used():
    class LaterVariant(Variant):
        later: str = "usual"

    first_version = {"precision", "target", "opset", "format", "size", "batch", "precisions"}
    first_version |= {"fp32_io", "keep_fp32"}
    assert json.loads(encode(make_bundle(variant=LaterVariant()).manifest))["variant"].keys() == first_version
    assert VariantRecord.of(LaterVariant(later="other")).further_settings == {"later": "other"}


def test_it_is_listed_shown_and_compared(site):
    release_future(site), release_future(site, 2, variant=NEW_VARIANT | {"packing": "int3"})
    where = ("--from", site.to)

    (listed,) = site.json("list", *where)
    assert (listed["variant"], listed["precision"], listed["target"]) == ("new", "fp99", "npu9")
    assert "fp99" in site.run("list", "--history", *where).stdout
    shown = site.run("show", "demo:new", *where).stdout
    assert "fp99, npu9, gguf, opset 17, packing int3" in shown
    assert "dreamer" in shown
    assert site.json("show", "demo:new", *where)["manifest"]["added"] == NEW["added"]
    changes = site.json("diff", "demo:new", *where)
    assert changes["inputs"] == [{"name": "variant.packing", "old": "int4", "new": "int3"}]
    assert [change["name"] for change in changes["files"]] == ["dreamer/weights.pb"]
    overview = site.repository.read(site.refs.branches["main"], CARD).decode()
    assert "| npu9 | fp99 |" in overview


def test_it_is_pulled_whole_or_in_part_and_verified(site):
    files, where = release_future(site), ("--from", site.to)
    said = site.run("pull", "demo:new", "-o", "out", "--component", "dreamer", *where).stderr
    assert "pulled all the same. It needs a newer publisher" in said
    assert [path.parent.name for path in Path("out").glob("*/weights.pb")] == ["dreamer"]
    assert "dreamer only" in site.run("verify", "out").stdout

    assert site.json("pull", "demo:new", "-o", "out", *where)["fetched"] < 51_000
    assert files.items() <= read_tree(Path("out")).items()
    site.run("verify", "out"), site.run("verify", "demo:new", *where)
    assert files.items() <= read_tree(site.pull(":new", "offline", offline=True)).items()
    assert not Path("out.edited").exists()


def test_it_is_copied_rolled_back_and_retired(site):
    first, second, where = release_future(site), release_future(site, 2), ("--from", site.to)
    site.run("copy", "demo", "--all", "--to", "mirror", *where)
    copied = publisher.pull("demo:new", source="mirror", output="copied")
    assert second.items() <= read_tree(copied).items()

    site.run("rollback", "demo:new", *where)
    assert first.items() <= read_tree(site.pull(":new")).items()
    site.run("retire", "demo:new", "--yes", *where)
    assert site.json("list", *where) == []
    assert second.items() <= read_tree(site.pull(":new.r2")).items()


def test_new_fields_of_the_history_and_the_index_are_kept(site):
    def extend_history(fields):
        for record in (fields, fields["releases"][0], fields["documents"][MANIFEST]):
            record.update(NEW)

    def extend_index(fields):
        for record in (fields, fields["variants"]["other"]["summary"]):
            record.update(NEW)

    release_future(site), release_future(site, tag="other")
    edit_document(site, LEDGER, "new", extend_history), edit_document(site, INDEX, "main", extend_index)
    assert read_manifest(site.pull(":new")).tag == "new"
    site.run("retire", "demo:new", "--yes", "--from", site.to)

    ledger, index = site.repository.head("new").ledger, site.repository.index()
    assert (ledger.retired is not None, index.variants["new"].summary) == (True, None)
    records = (ledger, ledger.releases[0], index, index.variants["other"].summary)
    assert [record.model_extra for record in records] == [NEW] * 4


def test_a_new_field_of_a_file_does_not_hide_a_change():
    entry = entry_of(b"one").model_copy(update=NEW)
    assert (entry == entry_of(b"one"), entry == entry_of(b"two")) == (True, False)


@pytest.mark.parametrize(
    ("variant", "denoiser", "why"),
    [
        ({"precision": "fp99"}, "unet", "cannot judge the precision 'fp99'"),
        ({"precisions": {"unet": "fp7"}}, "unet", "cannot judge the precision 'fp7'"),
        ({"sparsity": "2:4"}, "unet", "cannot judge the setting 'sparsity'"),
        ({"format": "gguf"}, "unet", "newer publisher for the format 'gguf'"),
        ({"target": "npu9"}, "unet", "newer publisher for the target 'npu9'"),
        ({}, "dreamer", "newer publisher for the component 'dreamer'"),
    ],
)
def test_auto_passes_over_what_it_cannot_judge(folder_site, notices, variant, denoiser, why):
    release_future(folder_site, tag="a-new", variant=variant, denoiser=denoiser)
    with pytest.raises(PublisherError, match=f"a-new: .*{why}: upgrade publisher"):
        folder_site.pull("", auto=True)
    folder_site.publish(1, {"int8-cpu": {"precision": "int8"}})
    assert read_manifest(folder_site.pull("", auto=True)).tag == "int8-cpu"
    assert any(text.startswith("Chose int8-cpu") and "a-new" in text for text in notices)


@pytest.mark.parametrize(
    ("variant", "denoiser", "unknown"),
    [
        ({"format": "gguf"}, "unet", "the format 'gguf'"),
        ({"target": "npu9"}, "unet", "the target 'npu9'"),
        ({}, "dreamer", "the component 'dreamer'"),
    ],
)
def test_running_it_asks_for_a_newer_publisher_before_any_download(hub_site, variant, denoiser, unknown):
    release_future(hub_site, variant=variant, denoiser=denoiser)
    message = f"It needs a newer publisher for {unknown}: upgrade publisher."
    assert message in hub_site.run("pull", "acme/demo:new", "--runnable", status=1).stderr
    assert (
        message
        in hub_site.run("generate", "acme/demo:new", "--prompt", "a fox", "-o", "a.png", status=1).stderr
    )
    assert hub_site.hub.requests("download") == []
    with pytest.raises(PublisherError, match=message):
        publisher.load_pipeline(hub_site.pull(":new"))


def test_a_new_precision_alone_does_not_keep_it_from_running(folder_site):
    release_future(folder_site, variant={"precision": "fp99", "sparsity": "2:4"}, denoiser="unet")
    assert read_manifest(folder_site.pull(":new", runnable=True)).variant.precision == "fp99"


def test_naming_a_device_does_not_make_it_run(folder_site):
    release_future(folder_site, variant={})
    with pytest.raises(PublisherError, match="newer publisher for the component 'dreamer'"):
        publisher.load_pipeline(folder_site.pull(":new"), device="cpu")


def test_a_recipe_for_its_tag_is_planned_as_a_build(folder_site):
    release_future(folder_site, tag="fp32-cpu")
    outcome = folder_site.publish(dry_run=True)
    assert (outcome.status, outcome.detail[:6]) == ("planned", "build:")
