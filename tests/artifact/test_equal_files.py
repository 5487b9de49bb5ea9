"""Two paths of one artifact with the same content are sent, stored and fetched once, and both written."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from publisher import events
from publisher.artifact.card_facts import Facts
from publisher.artifact.documents import documents_of
from publisher.artifact.replacement import replacing, write_artifact
from publisher.artifact.summary import Summary
from publisher.artifact.verification import verify_folder
from publisher.errors import RegistryError, VerificationError
from publisher.registry.folder import FolderRegistry
from publisher.registry.releases import Offer, release
from tests.bundles import make_bundle, make_contents, save

SIZE = 3_000_000
UNET, CONTROLNET = "unet/weights.pb", "controlnet/weights.pb"
CONTENTS = make_contents({"unet": 0, "controlnet": 0}, SIZE)
WEIGHTS = CONTENTS[CONTROLNET] = CONTENTS[UNET]
DOWNLOAD = sum(map(len, set(CONTENTS.values())))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reflinks are made on Linux only")


def twin_bundle(folder):
    bundle = make_bundle(contents=CONTENTS, folder=folder)
    assert bundle.contents[UNET] == bundle.contents[CONTROLNET]
    return bundle


def release_twins(site):
    bundle = twin_bundle(Path("built").absolute())
    site.repository.registry.prepare(site.model, public=False)
    documents = documents_of(bundle.manifest, "card")
    release(site.repository, Offer(bundle.manifest, documents, lambda _: bundle.contents, None, {}, ""))


def assert_holds_both(folder):
    folder = Path(folder)
    assert verify_folder(folder).differences == ()
    for path in (UNET, CONTROLNET):
        assert (folder / path).read_bytes() == WEIGHTS
        assert ((folder / path).is_symlink(), (folder / path).stat().st_nlink) == (False, 1)


@pytest.fixture
def weights_served(site, monkeypatch):
    """Gives the bytes of weights that the registry has served since the last call."""
    sizes, stream = [], FolderRegistry.stream

    def counted(self, model, commit, path, offset=0):
        for chunk in stream(self, model, commit, path, offset):
            sizes.append(len(chunk) * path.endswith(".pb"))
            yield chunk

    def served():
        if site.hub:
            sizes.extend(one.sent for one in site.hub.requests("download") if one.sent > 1000)
            site.hub.log.clear()
        total = sum(sizes)
        sizes.clear()
        return total

    monkeypatch.setattr(FolderRegistry, "stream", counted)
    return served


@pytest.fixture
def reflinks(monkeypatch):
    """Stands in for a file system with reflinks. Lists the names of the clones that were made."""
    import fcntl

    made = []

    def clone(target, request, source):
        assert request == 0x40049409
        os.write(target.fileno(), os.pread(source, SIZE + 1, 0))
        made.append(Path(target.name).name)

    monkeypatch.setattr(fcntl, "ioctl", clone)
    return made


@pytest.mark.parametrize("transfer", ["lfs", "xet", "xet 2"])
def test_they_go_up_to_the_hub_once(hub_site, hub, monkeypatch, tmp_path, transfer):
    if transfer != "lfs":
        pytest.importorskip("hf_xet")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    hub.xet_v2 = hub.hides_sha256 = transfer == "xet 2"
    seen = []
    with events.listening(seen.append):
        release_twins(hub_site)

    assert SIZE <= sum(request.received for request in hub.requests("upload", "xet_xorb")) < SIZE * 1.01
    # The weights and two graphs: the second path's file is not even read.
    assert len(hub.requests("upload", "xet_token")) == 3
    progress = [event for event in seen if isinstance(event, events.Advanced)]
    assert sum(event.amount for event in progress) == progress[0].step.total < SIZE * 1.01
    assert_holds_both(hub_site.pull())


def test_a_folder_registry_stores_them_once(folder_site):
    release_twins(folder_site)
    stored = sum(path.stat().st_size for path in Path(folder_site.to).rglob("*") if path.is_file())
    assert SIZE < stored < SIZE * 1.01


def test_a_pull_fetches_and_counts_them_once(site, weights_served):
    release_twins(site)
    pull = ("pull", "demo:fp32-cpu", "--from", site.to, "-o", "out")
    assert site.json(*pull, "--dry-run")["fetched"] == DOWNLOAD
    assert site.json(*pull)["fetched"] == DOWNLOAD
    assert weights_served() == SIZE
    assert_holds_both("out")
    assert site.json("list", "--from", site.to)[0]["size"] == DOWNLOAD
    assert Summary.of(site.repository.variant("fp32-cpu").manifest).size == DOWNLOAD


def test_one_that_the_folder_lacks_is_made_from_the_other(site, weights_served, monkeypatch):
    release_twins(site)
    site.pull(components="unet")
    assert weights_served() == SIZE
    monkeypatch.setenv("PUBLISHER_CACHE", "no notes of earlier pulls")
    assert site.json("pull", "demo:fp32-cpu", "--from", site.to, "-o", "out")["fetched"] < 100
    Path("out", UNET).unlink()
    assert_holds_both(site.pull())
    assert weights_served() == 0


def test_a_copy_fetches_and_sends_them_once(site, hub, weights_served):
    release_twins(site)
    weights_served()
    site.run("copy", "demo:fp32-cpu", "--from", site.to, "--to", "hf://mirror")
    assert SIZE <= sum(request.received for request in hub.requests("upload")) < SIZE * 1.01
    assert weights_served() == SIZE
    assert (
        hub.read("mirror/demo", UNET, "fp32-cpu")
        == hub.read("mirror/demo", CONTROLNET, "fp32-cpu")
        == WEIGHTS
    )


def test_the_card_counts_them_once():
    assert Facts(make_bundle(contents=CONTENTS).manifest, None).size_of() == DOWNLOAD


def interrupt_a_pull(site):
    """Gives the staged weights of a pull whose connection broke for good."""

    def fault(request):
        if request.route == "download" and site.hub.blobs.path(request.path[-64:]).stat().st_size == SIZE:
            return 403 if "Range" in request.headers else "cut"
        return None

    site.hub.fault = fault
    with pytest.raises(RegistryError, match="403"):
        site.pull()
    site.hub.fault = None
    site.hub.log.clear()
    (staged,) = Path(".out.partial").glob("*/*/weights.pb")
    return staged


@pytest.mark.parametrize("path", [UNET, CONTROLNET])
def test_an_interrupted_download_resumes_under_either_path(hub_site, hub, path):
    release_twins(hub_site)
    staged = interrupt_a_pull(hub_site)
    held = staged.rename(staged.parents[1] / path).stat().st_size
    assert 0 < held < SIZE
    assert_holds_both(hub_site.pull())
    assert sum(one.sent for one in hub.requests("download") if one.sent > 1000) == SIZE - held


@pytest.mark.parametrize("begun", [WEIGHTS[:1000], bytes(1000)], ids=["intact", "damaged"])
def test_an_interrupted_local_copy_is_finished_with_no_download(hub_site, hub, begun):
    release_twins(hub_site)
    stage = interrupt_a_pull(hub_site).parents[1]
    (stage / UNET).write_bytes(WEIGHTS), (stage / CONTROLNET).write_bytes(begun)
    assert_holds_both(hub_site.pull())
    assert [one for one in hub.requests("download") if one.sent > 1000] == []


@on_linux
def test_the_second_is_a_reflink_where_the_file_system_can(folder_site, reflinks):
    release_twins(folder_site)
    assert_holds_both(folder_site.pull())
    assert reflinks.count("weights.pb") == 1


@on_linux
def test_a_local_copy_that_comes_out_wrong_is_refused(folder_site, monkeypatch):
    release_twins(folder_site)
    monkeypatch.setattr("fcntl.ioctl", lambda target, *_: os.write(target.fileno(), b"x"))
    with pytest.raises(VerificationError, match=r"changed: unet/weights\.pb"):
        folder_site.pull()
    assert not Path("out").exists()


@pytest.mark.parametrize("place", ["cache", "workshop"])
def test_a_build_writes_both(tmp_path, place):
    with replacing(tmp_path / "out", "demo") as stage:
        write_artifact(
            twin_bundle(stage.workshop if place == "workshop" else tmp_path / place), "card", stage
        )
    assert_holds_both(tmp_path / "out")


@on_linux
def test_a_build_moves_one_and_reflinks_the_other(tmp_path, reflinks):
    with replacing(tmp_path / "out", "demo") as stage:
        write_artifact(twin_bundle(stage.workshop), "card", stage)
    assert_holds_both(tmp_path / "out")
    assert reflinks == ["weights.pb"]


@pytest.mark.parametrize("second", ["intact", "damaged", "absent"])
def test_a_build_into_the_same_folder_keeps_what_is_intact(tmp_path, second):
    bundle, out = twin_bundle(tmp_path / "cache"), tmp_path / "out"
    save(bundle, out)
    for path in (UNET, CONTROLNET):
        os.utime(out / path, (0, 0))
    if second == "damaged":
        (out / CONTROLNET).write_bytes(bytes(SIZE))
    elif second == "absent":
        (out / CONTROLNET).unlink()

    save(replace(bundle, contents=bundle.contents | dict.fromkeys((UNET, CONTROLNET), out / UNET)), out)
    assert_holds_both(out)
    kept = [(out / path).stat().st_mtime == 0 for path in (UNET, CONTROLNET)]
    assert kept == [True, second == "intact"]
