import os
import shutil
import subprocess
from pathlib import Path

import pytest

from publisher.artifact.reading import read_manifest
from publisher.artifact.verification import verify_folder
from publisher.errors import PublisherError
from tests.bundles import make_bundle, read_tree, save


def test_writes_real_files_and_nothing_beside_them(tmp_path):
    bundle, out = make_bundle(folder=tmp_path / "cache"), tmp_path / "out" / "fp32-cpu"
    save(bundle, out)

    assert read_manifest(out) == bundle.manifest
    assert verify_folder(out).differences == ()
    assert list(out.parent.iterdir()) == [out]
    assert {(out / path).lstat().st_nlink for path in bundle.contents} == {1}


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_sha256sum_accepts_the_checksums(tmp_path):
    save(make_bundle(), tmp_path / "out")
    subprocess.run(["sha256sum", "--strict", "-c", "SHA256SUMS"], cwd=tmp_path / "out", check=True)


def test_replaces_its_own_folder_despite_a_file_managers_litter(tmp_path):
    save(make_bundle(1), tmp_path / "out")
    (tmp_path / "out/unet/.DS_Store").write_text("")
    save(make_bundle(2), tmp_path / "out")

    assert read_manifest(tmp_path / "out") == make_bundle(2).manifest


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "unet/mine.png", "manifest.json"])
def test_never_replaces_the_users_files(tmp_path, ours, name):
    out = tmp_path / "out"
    if ours:
        save(make_bundle(1), out)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    before = read_tree(tmp_path)

    with pytest.raises(PublisherError, match="did not put there"):
        save(make_bundle(2), out)
    assert read_tree(tmp_path) == before


def test_refuses_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PublisherError, match="Name a new folder inside it"):
        save(make_bundle(), Path())


def test_a_failure_keeps_the_old_folder_and_leaves_nothing(tmp_path):
    out = tmp_path / "out" / "tag"
    save(make_bundle(1), out)
    before, bundle = read_tree(out.parent), make_bundle(2, folder=tmp_path / "cache")
    bundle.contents["vae_decoder/weights.pb"].unlink()

    with pytest.raises(FileNotFoundError):
        save(bundle, out)
    assert read_tree(out.parent) == before
    assert list(out.parent.iterdir()) == [out]


def test_checks_the_space_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PublisherError, match=r"Not enough disk space.*150 kB needed, 1 kB free"):
        save(make_bundle(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_another_models_folder_is_refused(tmp_path):
    save(make_bundle(1), tmp_path / "out")
    before = read_tree(tmp_path)
    with pytest.raises(PublisherError, match="holds another model, demo:fp32-cpu"):
        save(make_bundle(2, name="other"), tmp_path / "out")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["README.md", "model.sig", "release.json", "SHA256SUMS", "unet/config.json", "unet/weights.pb"]
)
@pytest.mark.parametrize("size", [4, 17_000_000])
def test_an_edited_file_is_kept_beside_the_new_folder(tmp_path, name, size):
    out = tmp_path / "out"
    save(make_bundle(1), out)
    for number in (2, 3):
        (out / name).write_bytes(bytes([number]) * size)
        save(make_bundle(number), out)
    save(make_bundle(4), out)

    assert verify_folder(out).differences == ()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.edited", "out.edited-2"]
    assert read_tree(tmp_path / "out.edited")[name] == b"\2" * size
    assert read_tree(tmp_path / "out.edited-2")[name] == b"\3" * size


def test_weights_that_were_edited_along_with_their_manifest_are_kept(tmp_path):
    save(make_bundle(1), tmp_path / "out"), save(make_bundle(7), tmp_path / "mine")
    for name in ("unet/weights.pb", "manifest.json", "SHA256SUMS"):
        shutil.copy(tmp_path / "mine" / name, tmp_path / "out" / name)
    save(make_bundle(1), tmp_path / "out")
    assert read_tree(tmp_path / "out.edited")["unet/weights.pb"] == make_bundle(7).contents["unet/weights.pb"]


def test_text_added_to_the_card_sets_nothing_else_aside(tmp_path):
    save(make_bundle(1), tmp_path / "out")
    with (tmp_path / "out/README.md").open("a") as card:
        card.write("More")
    save(make_bundle(2), tmp_path / "out")
    assert list(read_tree(tmp_path / "out.edited")) == ["README.md"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")
@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_a_replaced_folder_keeps_its_mode_and_group(tmp_path, mode):
    out = tmp_path / "out"
    save(make_bundle(1), out)
    group = 4321 if os.geteuid() == 0 else max(os.getgroups())
    for folder in (out, out / "unet"):
        os.chown(folder, -1, group)
        folder.chmod(mode)
    (out / "README.md").write_text("private")
    save(make_bundle(2), out)

    for folder in (out, out / "unet", tmp_path / "out.edited"):
        assert (folder.stat().st_mode & 0o7777, folder.stat().st_gid) == (mode, group)
    assert mode == 0o700 or (out / "unet/weights.pb").stat().st_gid == group


def test_a_users_folder_with_the_name_of_the_stage_is_refused(tmp_path):
    (tmp_path / ".out.partial/notes").mkdir(parents=True)
    with pytest.raises(PublisherError, match="did not put there"):
        save(make_bundle(), tmp_path / "out")
    assert (tmp_path / ".out.partial/notes").is_dir()
