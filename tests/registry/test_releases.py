"""The life of a variant, the same in every kind of registry."""

import errno
import shutil
import threading
from pathlib import Path

import pytest

from publisher import publish
from publisher.builder import building
from publisher.errors import RegistryError, VerificationError
from publisher.registry.folder import FolderRegistry
from publisher.releaser import PublishError
from tests import fake_builder
from tests.publishing import Site


def test_releases_are_numbered_and_stay_what_they_were(any_site):
    first, second = any_site.publish(1), any_site.publish(2)

    assert (first.status, first.release, second.release) == ("released", 1, 2)
    assert any_site.refs.tags.keys() == {"fp32-cpu.r1", "fp32-cpu.r2"}
    assert any_site.served(":fp32-cpu") == any_site.served("") == 2
    assert any_site.served(":fp32-cpu.r1") == any_site.served(f"@{first.digest}") == 1
    with pytest.raises(VerificationError, match="has the digest"):
        any_site.pull(f":fp32-cpu.r2@{first.digest}")
    with pytest.raises(RegistryError, match=r"r3 does not exist. The releases are: r1, r2"):
        any_site.pull(":fp32-cpu.r3")
    with pytest.raises(RegistryError, match="no such release"):
        any_site.pull(f":fp32-cpu@sha256:{'0' * 64}")


def test_nothing_changed_builds_and_commits_nothing(any_site):
    any_site.publish()
    before = any_site.refs
    assert any_site.publish().status == "unchanged"
    assert (any_site.refs, len(any_site.built)) == (before, 1)


def test_a_new_key_with_the_same_digest_is_recorded_and_releases_nothing(any_site):
    any_site.publish()
    tags = any_site.refs.tags
    for _ in range(2):
        outcome = any_site.publish(recipe={"shard_size": "10GB"})
        assert (outcome.status, outcome.release) == ("unchanged", 1)
    assert (any_site.refs.tags, len(any_site.built)) == (tags, 2)


def test_a_change_of_card_or_licence_rebuilds_nothing(any_site):
    any_site.publish()
    changed = {"card": {"text": "Trained on lighthouses"}, "license": "apache-2.0"}
    assert [any_site.publish(recipe=changed).status for _ in range(2)] == ["updated", "unchanged"]

    card = (any_site.pull() / "README.md").read_text("utf-8")
    assert "Trained on lighthouses" in card
    assert "license: apache-2.0" in card
    assert (len(any_site.built), len(any_site.refs.tags)) == (1, 1)


def test_a_stricter_check_is_run_and_a_laxer_one_is_not(site):
    for check, builds in (("none", 1), ("full", 2), ("quick", 2)):
        site.publish(check=check)
        assert len(site.built) == builds
    assert site.repository.head("fp32-cpu").manifest.check == "full"


def test_rebuild_reports_drift(site, monkeypatch):
    site.publish()
    before = site.refs
    assert site.publish(rebuild=True).drift == ()
    assert (site.refs, len(site.built)) == (before, 2)

    monkeypatch.setenv("FAKE_DRIFT", "1")
    outcome = site.publish(rebuild=True)
    assert (outcome.release, outcome.drift) == (2, ("unet/weights.pb",))
    assert site.publish(2, rebuild=True).drift == ()


def test_a_file_that_the_registry_has_is_not_stored_again(site):
    site.publish(1)
    weights = {name: at for name, at in site.stored().items() if site.blob(name).stat().st_size == 50_000}
    site.publish(2, ["fp32-cpu", "fp16-cuda"])
    site.publish(1, ["fp32-cpu", "fp16-cuda"], rebuild=True)

    assert len(weights) == 3
    assert weights.items() <= site.stored().items()


def test_a_file_that_a_release_drops_is_gone_from_it(site):
    site.publish(1)
    site.tamper({"old/weights.pb": b"old"})
    site.publish(2)
    assert site.served() == 2


def test_one_failing_variant_stops_no_other_and_fails_the_command(site):
    site.write_recipe(variants={"bad": {"opset": 14}, "good": {}})
    result = site.run("publish", "recipe.yaml", "--to", site.to, status=1)

    assert "demo:bad: unet does not match its source" in result.stderr
    assert site.refs.branches.keys() == {"main", "good"}
    assert site.served(":good") == 1


def test_a_rollback_uploads_nothing_and_holds_until_the_files_change(any_site):
    site = any_site
    site.publish(1), site.publish(2)
    log = len(site.hub.log) if site.hub else 0
    assert site.json("rollback", f"{site.model}:fp32-cpu", "--from", site.to)["release"] == 1
    assert not site.hub or "upload" not in {request.route for request in site.hub.log[log:]}
    assert site.served() == 1

    assert "rolled back" in site.publish(2).detail
    assert len(site.built) == 2
    for _ in range(2):
        assert "rolled back" in site.publish(2, recipe={"shard_size": "10GB"}).detail
    assert (site.served(), len(site.built)) == (1, 3)

    site.run("rollback", f"{site.model}:fp32-cpu.r2", "--from", site.to)
    assert site.served() == 2
    site.run("rollback", f"{site.model}:fp32-cpu.r1", "--from", site.to)
    assert site.publish(3).release == 3
    assert site.served() == 3


def test_aliases_come_from_the_catalogue_and_outlive_a_lone_recipe(any_site):
    site = any_site
    site.write_recipe(variants=["fp32-cpu", "fp16-cuda"])
    site.write_catalog(aliases={site.model: {"default": "fp32-cpu", "gpu": "fp16-cuda"}})
    publish()
    assert site.repository.variant(None).tag == "fp32-cpu"

    site.write_catalog(aliases={site.model: {"default": "fp16-cuda"}})
    assert publish()[-1].status == "updated"
    Path("registry.yaml").unlink()
    site.publish(2, ["fp32-cpu", "fp16-cuda"])
    assert site.repository.index().aliases == {"default": "fp16-cuda"}
    assert site.served(":default.r1") == 1


def test_an_alias_waits_for_its_variant(site):
    site.write_recipe(variants={"old": {}, "new": {"opset": 14}})
    for target in ("old", "new"):
        site.write_catalog(aliases={"demo": {"default": target}})
        with pytest.raises(PublishError):
            publish()
        assert site.repository.index().aliases == {"default": "old"}


def test_cleaning_asks_first_and_spares_what_a_tag_needs(site):
    for revision in range(1, 5):
        site.publish(revision)
    site.run("rollback", "demo:fp32-cpu.r1", "--from", site.to)
    clean, before = ("clean", "releases", "--from", site.to, "--keep", 1), (site.refs, site.stored())

    assert "fp32-cpu.r2, fp32-cpu.r3" in site.run(*clean, "--dry-run").stdout
    site.run(*clean, status=1, input="n\n")
    site.run(*clean, status=1)
    assert (site.refs, site.stored()) == before

    site.run(*clean, input="y\n")
    assert site.refs.tags.keys() == {"fp32-cpu.r1", "fp32-cpu.r4"}
    assert [site.served(name) for name in ("", ":fp32-cpu.r1", ":fp32-cpu.r4")] == [1, 1, 4]
    assert site.hub or sum(site.blob(name).stat().st_size == 50_000 for name in site.stored()) == 4
    assert "nothing to remove" in site.run(*clean).stdout
    with pytest.raises(RegistryError, match="r2 was removed"):
        site.pull(":fp32-cpu.r2")
    assert site.publish(5).release == 5


def test_a_copy_keeps_digest_and_number_and_gets_a_card_of_its_own(hub_site, tmp_path):
    local, mirror = Site(str(tmp_path / "local")), Site(str(tmp_path / "mirror"))
    stable = Site("hf://stable", hub_site.hub)
    local.publish(1)
    local.write_recipe(2, ["fp32-cpu", "fp16-cuda"])
    local.write_catalog(aliases={"demo": {"default": "fp16-cuda"}})
    digest = publish()[0].digest

    local.run("copy", "demo", "--all", "--from", local.to, "--to", "hf://acme")
    (promoted,) = local.json("copy", "acme/demo:fp32-cpu", "--to", "hf://stable")
    local.run("copy", "acme/demo", "--all", "--to", mirror.to)

    assert (promoted["destination"], promoted["digest"]) == ("stable/demo:fp32-cpu.r2", digest)
    assert mirror.served(f":fp32-cpu@{digest}") == stable.served() == 2
    assert mirror.repository.variant(None).tag == "fp16-cuda"
    card = (stable.pull() / "README.md").read_text("utf-8")
    assert "stable/demo" in card
    assert "acme" not in card
    assert stable.publish(2, ["fp32-cpu", "fp16-cuda"]).status == "unchanged"
    assert not [path for path in (tmp_path / "cache/copies").rglob("*") if path.is_dir()]


def test_a_repeated_copy_moves_only_what_changed(hub_site):
    copy = ("copy", "acme/demo:fp32-cpu", "--to", "hf://stable")
    hub_site.publish(1)
    hub_site.run(*copy)
    hub_site.publish(2)
    hub_site.hub.log.clear()

    assert [hub_site.json(*copy)[0]["status"] for _ in range(2)] == ["copied", "unchanged"]
    assert [request.sent for request in hub_site.hub.requests("download")] == [50_000]
    assert [request.received for request in hub_site.hub.requests("upload")] == [50_000]


def test_a_card_edited_in_the_registry_fails_the_next_publish_and_is_not_overwritten(site):
    site.publish()
    site.tamper({"README.md": b"Edited"})
    with pytest.raises(PublishError, match="belongs in the recipe"):
        site.publish()
    assert site.repository.read(site.refs.branches["fp32-cpu"], "README.md") == b"Edited"
    site.publish(rebuild=True)
    assert site.served() == 1


def test_a_release_that_lacks_a_file_is_not_tagged_until_it_is_mended(site):
    site.publish()
    site.repository.registry.delete_tag("demo", "fp32-cpu.r1")
    site.tamper({"unet/weights.pb": None})
    with pytest.raises(PublishError, match="missing: unet/weights"):
        site.publish()
    assert site.refs.tags == {}
    site.publish(rebuild=True)
    assert site.served(":fp32-cpu.r1") == 1
    assert site.refs.tags.keys() == {"fp32-cpu.r1"}


def test_a_variant_goes_up_while_the_next_is_built(hub_site, monkeypatch):
    def announcing_the_second(*arguments, **options):
        bundles = fake_builder.build_bundles(*arguments, **options)
        yield next(bundles)
        second_begun.set()
        yield from bundles

    def first_waits_for_the_builder(request):
        return 400 if request.route == "commit" and not second_begun.wait(20) else None

    second_begun = threading.Event()
    hub_site.hub.fault = first_waits_for_the_builder
    monkeypatch.setattr(building, "build_bundles", announcing_the_second)
    hub_site.publish(1, ["fp32-cpu", "fp16-cuda"])
    assert hub_site.refs.tags.keys() == {"fp32-cpu.r1", "fp16-cuda.r1"}


def test_the_overview_says_where_variants_differ_in_lineage(site):
    site.publish(1, ["a", "b", "c"]), site.publish(2, ["b"])
    card = site.repository.read(site.refs.branches["main"], "README.md").decode()
    first, second = card.partition("The variants differ")[2].split("`b`, under")
    assert "`a`, `c`, under" in first
    assert (f"{1:040x}" in first, f"{2:040x}" in first, f"{2:040x}" in second) == (True, False, True)


def test_a_licence_of_its_own_gets_a_name_and_a_link_without_a_build(site):
    site.publish()
    terms = {"license": "other", "license_name": "Fair AI 1.0", "license_link": "https://example.org/faipl"}
    assert site.publish(recipe=terms).status == "updated"
    for branch in ("main", "fp32-cpu"):
        card = site.repository.read(site.refs.branches[branch], "README.md").decode()
        assert "license: other\nlicense_name: fair-ai-1.0\nlicense_link: https://example.org/faipl\n" in card


def test_cleaning_frees_a_disk_that_has_no_byte_left(folder_site, monkeypatch):
    folder_site.publish(1), folder_site.publish(2)
    blobs, usage, write = Path("registry/demo/blobs"), shutil.disk_usage("."), FolderRegistry._writing
    capacity = sum(blob.stat().st_size for blob in blobs.iterdir())

    def disk_usage(_):
        return usage._replace(free=capacity - sum(blob.stat().st_size for blob in blobs.iterdir()))

    def write_if_there_is_room(*arguments):
        if disk_usage(None).free <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", disk_usage)
        patch.setattr(FolderRegistry, "_writing", write_if_there_is_room)
        folder_site.run("clean", "releases", "--keep", 1, "--yes")
    assert disk_usage(None).free > 50_000
    assert (folder_site.served(), list(folder_site.refs.tags)) == (2, ["fp32-cpu.r2"])


def test_a_folder_of_other_blobs_is_not_taken_for_a_registry(folder_site):
    Path("registry/demo/blobs").mkdir(parents=True)
    Path("registry/demo/blobs", "a" * 64).write_text("mine")
    with pytest.raises(PublishError, match="holds other files"):
        folder_site.publish()


def test_a_copy_between_folders_refuses_a_damaged_file_and_keeps_none_of_it(folder_site, tmp_path):
    folder_site.publish(1)
    blob = folder_site.blob(folder_site.repository.variant("fp32-cpu").files["unet/weights.pb"].sha256)
    whole = blob.read_bytes()
    blob.write_bytes(whole[::-1])
    command = ("copy", "demo:fp32-cpu", "--from", folder_site.to, "--to", "mirror")
    assert "changed: unet/weights.pb (another SHA-256)" in folder_site.run(*command, status=1).output
    assert not (tmp_path / "mirror/demo/blobs" / blob.name).exists()
    blob.write_bytes(whole)
    folder_site.run(*command)
    assert type(folder_site)("mirror").served() == 1
