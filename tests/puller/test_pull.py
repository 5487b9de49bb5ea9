import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from publisher import pull
from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.documents import documents_of
from publisher.artifact.reading import read_manifest
from publisher.errors import PublisherError, RegistryError, VerificationError
from publisher.puller import delivery
from publisher.registry.releases import Offer, release
from tests.bundles import graph_reading, make_bundle, make_contents, read_tree


def downloaded(hub):
    total = sum(request.sent for request in hub.requests("download") if request.sent > 1000)
    hub.log.clear()
    return total


def test_gives_real_files_with_the_users_umask(any_site):
    any_site.publish()
    folder = any_site.pull(output=None)
    Path("plain").touch()

    assert any_site.revision_in(folder) == 1
    assert folder.is_relative_to(Path("cache").resolve())
    files = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    assert {(one.st_nlink, one.st_mode) for one in files} == {(1, Path("plain").stat().st_mode)}


def test_fetches_only_what_this_machine_lacks(hub_site, hub):
    hub_site.publish(1, ["fp32-cpu", "fp16-cuda"])
    hub_site.pull()
    assert downloaded(hub) == 150_000
    identity = Path("out").stat().st_ino
    hub_site.pull()
    assert (downloaded(hub), Path("out").stat().st_ino) == (0, identity)

    hub_site.pull(":fp16-cuda", "other")
    assert downloaded(hub) == 50_000
    hub_site.publish(2)
    assert hub_site.json("pull", "acme/demo:fp32-cpu", "-o", "out", "--dry-run")["fetched"] == 50_000
    assert (downloaded(hub), hub_site.revision_in("out")) == (0, 1)
    assert (hub_site.revision_in(hub_site.pull()), downloaded(hub)) == (2, 50_000)


def test_damaged_copies_are_neither_kept_nor_spread(site, notices):
    site.publish()
    site.pull()
    Path("out/unet/weights.pb").write_bytes(bytes(50_000))
    Path("out/vae_decoder/model.onnx").unlink()
    os.link("out/text_encoder/weights.pb", "linked")

    assert site.revision_in(site.pull(output="other")) == 1
    assert site.revision_in(site.pull()) == 1
    assert Path("out/text_encoder/weights.pb").stat().st_nlink == 1
    assert any("unet/weights.pb" in text for text in notices)


def test_never_replaces_the_users_files(site):
    site.publish(1), site.pull(), site.publish(2)
    Path("out/picture.png").write_text("mine")
    before = read_tree(Path("out"))
    with pytest.raises(PublisherError, match=r"did not put there: picture.png"):
        site.pull()
    assert read_tree(Path("out")) == before


def test_an_unknown_name_lists_the_near_ones(site):
    site.publish(1, ["fp32-cpu", "fp16-cuda"])
    with pytest.raises(
        RegistryError, match=r"no variant fp16-cdua. Did you mean fp16-cuda\? Choose from: fp16-cuda, fp32"
    ):
        site.pull(":fp16-cdua")
    with pytest.raises(RegistryError, match="no default variant"):
        site.pull("")
    with pytest.raises(RegistryError, match=r"Did you mean demo|is not on the Hub"):
        pull("dmeo:fp32-cpu", source=site.to)
    assert read_manifest(site.pull(":FP16-CUDA")).tag == "fp16-cuda"


def test_components_are_pulled_alone_and_add_up(site):
    site.publish()

    def held():
        return {path.parent.name for path in Path("out").glob("*/weights.pb")}

    site.pull(components="unet")
    assert held() == {"unet"}
    assert "unet only" in site.run("verify", "out").stdout
    site.pull(components=["vae"])
    assert held() == {"unet", "vae_decoder"}
    assert site.revision_in(site.pull()) == 1
    assert not Path("out/PARTIAL").exists()
    with pytest.raises(PublisherError, match="Did you mean unet"):
        site.pull(components="unte")


def test_offline_uses_a_verified_copy_and_says_so(site, notices):
    digest = site.publish(1).digest
    with pytest.raises(PublisherError, match="no copy"):
        site.pull(offline=True)
    cached = site.pull("", output=None)
    site.publish(2)
    if site.hub:
        site.hub.fault = lambda _: 503
    else:
        shutil.rmtree(site.to)

    for name in ("", ":fp32-cpu", ":fp32-cpu.r1", f"@{digest}"):
        assert site.pull(name, output=None, offline=True) == cached
    assert "Offline: using" in notices[-1]
    assert site.revision_in(site.pull(offline=True)) == 1
    with pytest.raises(PublisherError, match="no copy"):
        site.pull(":fp32-cpu.r2", offline=True)
    (cached / "unet/weights.pb").write_bytes(bytes(50_000))
    with pytest.raises(VerificationError, match=r"changed: unet/weights.pb"):
        site.pull(output=None, offline=True)
    (cached / "unet/weights.pb").unlink()
    with pytest.raises(VerificationError, match=r"missing: unet/weights.pb"):
        site.pull(output=None, offline=True)


def test_offline_takes_no_other_registrys_copy_and_no_pinned_release_for_the_tag(hub_site):
    hub_site.publish(1), hub_site.publish(2), hub_site.pull(":fp32-cpu.r1")
    for ref in ("acme/demo:fp32-cpu", "other/demo:fp32-cpu.r1"):
        with pytest.raises(PublisherError, match="no copy"):
            pull(ref, offline=True)


def plant(site, bundle):
    """Release a bundle as it is."""
    repository = site.repository
    repository.registry.prepare(site.model, public=False)
    documents = documents_of(bundle.manifest, "")
    release(repository, Offer(bundle.manifest, documents, lambda _: bundle.contents, None, {}, ""))


@pytest.mark.parametrize("location", ["../../secret", "/etc/passwd", "unlisted.pb"])
def test_external_data_outside_the_artifact_is_refused(site, location):
    plant(
        site, make_bundle(contents=make_contents({"unet": 0}) | {"unet/model.onnx": graph_reading(location)})
    )
    for arguments in (("pull", "-o", "out"), ("verify",), ("copy", "--to", "mirror")):
        output = site.run(*arguments, "demo:fp32-cpu", "--from", site.to, status=1).output
        assert "unsafe: unet/model.onnx" in output
    assert not list(Path().glob("*out*"))


def test_a_path_that_leaves_the_folder_is_refused(site):
    site.publish()
    files = {"../escaped": entry_of(b"")}
    manifest = make_bundle().manifest.model_copy(update={"files": files, "digest": digest_of(files)})
    documents, head = documents_of(manifest, ""), site.repository.head("fp32-cpu")
    ledger = head.ledger.model_copy(
        update={"documents": {name: entry_of(data) for name, data in documents.items()}}
    )
    site.tamper(documents | {"release.json": ledger.model_dump_json().encode()})

    with pytest.raises(VerificationError, match="not a plain path inside the folder"):
        site.pull()
    assert site.publish().release == 1
    assert site.served() == 1


def test_files_changed_in_the_registry_are_refused_and_all_reported(site):
    site.publish()
    site.tamper(
        {"run.py": b"", "unet/config.json": None, "vae_decoder/config.json": b"[]", "README.md": b"Edited"}
    )
    with pytest.raises(VerificationError, match=r"extra: run.py"):
        site.pull()

    report = site.json("verify", "demo:fp32-cpu", "--from", site.to, status=1)
    assert {one["path"]: one["kind"] for one in report["differences"]} == {
        "README.md": "changed",
        "run.py": "extra",
        "unet/config.json": "missing",
        "vae_decoder/config.json": "changed",
    }
    site.publish(rebuild=True)
    assert site.json("verify", "demo:fp32-cpu", "--from", site.to)["ok"]


def test_a_release_tag_that_was_moved_is_refused(site):
    site.publish(1), site.publish(2)
    registry = site.repository.registry
    registry.delete_tag("demo", "fp32-cpu.r1")
    registry.create_tag("demo", "fp32-cpu.r1", site.refs.branches["fp32-cpu"])
    with pytest.raises(VerificationError, match="moved to other files"):
        site.pull(":fp32-cpu.r1")


def test_the_base_install_pulls_and_verifies(folder_site):
    folder_site.publish()
    script = """
import sys
sys.modules |= dict.fromkeys(["torch", "numpy", "onnx", "onnxruntime", "model_signing"])
from publisher.cli.main import main
main(["pull", "demo", "-o", "out"], standalone_mode=False)
main(["verify", "out"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "pip install onnxruntime" in done.stderr
    assert "OK: demo:fp32-cpu@sha256:" in done.stdout


def test_edits_outlive_a_pull_and_another_model_is_not_replaced(site):
    site.publish(1), site.pull(), site.publish(2)
    edits = {"README.md": b"Mine", "unet/config.json": b"[]"}
    for name, data in edits.items():
        Path("out", name).write_bytes(data)
    assert site.revision_in(site.pull()) == 2
    assert read_tree(Path("out.edited")) == edits

    site.publish(3, recipe={"name": "other"})
    assert "another model" in site.run("pull", "other", "--from", site.to, "-o", "out", status=1).output
    assert site.revision_in("out") == 2


def test_a_read_only_cache_is_verified_and_not_written_to(folder_site, monkeypatch):
    folder_site.publish()
    folder = folder_site.pull(output=None)
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).is_relative_to(folder.parents[1]))
    monkeypatch.setattr("filelock.FileLock", None)
    assert folder_site.pull(output=None, offline=True) == folder
    (folder / "unet/weights.pb").write_bytes(b"damaged")
    with pytest.raises(PublisherError, match="read-only"):
        folder_site.pull(output=None, offline=True)


def test_a_pull_that_races_a_clean_says_that_the_release_was_removed(folder_site, monkeypatch):
    folder_site.publish(1), folder_site.publish(2)
    fetch = delivery.fetch

    def after_a_clean(*arguments):
        folder_site.run("clean", "releases", "--keep", 1, "--yes")
        fetch(*arguments)

    monkeypatch.setattr(delivery, "fetch", after_a_clean)
    with pytest.raises(PublisherError, match=r"r1 was removed\. The releases are: r2"):
        folder_site.pull(":fp32-cpu.r1")
