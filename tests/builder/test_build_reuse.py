"""A build gives the same bytes each time, and does no work twice."""

import getpass
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import publisher
from publisher import events
from publisher.artifact import checksums
from publisher.artifact.verification import verify_folder
from publisher.errors import CheckError
from publisher.precisions import PRECISIONS
from publisher.sources.formats.tensors import Extent
from tests.building import (
    build,
    changed_copy,
    manifest_of,
    write_recipe,
)
from tests.bundles import read_tree
from tests.models import UNET_FILE


def steps_during(action):
    seen = []
    with events.listening(seen.append):
        action()
    return [event.step.label for event in seen if isinstance(event, events.Started)]


def test_equal_inputs_give_equal_bytes_that_name_no_place(tiny, tmp_path, empty_cache, monkeypatch):
    variant = {"target": "cuda", "precision": "fp16"}
    first = build(tmp_path / "a", tiny("sd15"), variant, check="none")
    copy = changed_copy(tiny("sd15"), tmp_path / "elsewhere", UNET_FILE, lambda tensors: None)
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    recipe = write_recipe(tmp_path, copy, {"v": variant})
    subprocess.run(
        [sys.executable, "-m", "publisher", "build", recipe, "-o", tmp_path / "b", "--check", "none"],
        check=True,
    )
    assert (first / "SHA256SUMS").read_text() == (tmp_path / "b/v/SHA256SUMS").read_text()
    private = [
        tmp_path.parent.name,
        "site-packages",
        str(Path(publisher.__file__).parent),
        f"/{getpass.getuser()}/",
    ]
    for path in filter(Path.is_file, first.rglob("*")):
        assert not [text for text in private if text.encode() in path.read_bytes()], path


def test_a_fine_tune_traces_nothing_imports_no_torch_and_is_not_served_stale(tiny, tmp_path):
    first = build(tmp_path / "a", tiny("sd21"), check="none")
    tuned = changed_copy(
        tiny("sd21"), tmp_path / "tuned", UNET_FILE, lambda tensors: tensors["conv_out.bias"].fill(3)
    )
    recipe = write_recipe(tmp_path, tuned, {"v": {"precision": "fp32"}})
    script = "import publisher, sys; publisher.build(*sys.argv[1:], check='none')"
    script += "; sys.exit(bool({'torch', 'onnx_ir'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", script, recipe, tmp_path / "b"], check=True)
    before, after = (manifest_of(artifact)["files"] for artifact in (first, tmp_path / "b/v"))
    assert [path for path in before if before[path] != after[path]] == ["unet/weights.pb"]


def test_finished_components_are_reused_unless_damaged(tiny, tmp_path, empty_cache):
    def work():
        labels = steps_during(lambda: build(tmp_path, tiny("vae"), components=["vae_encoder"]))
        return [label.split()[0] for label in labels if not label.startswith(("Writing", "Hashing"))]

    assert work() == ["Tracing", "Building", "Running", "Checking"]
    digest = manifest_of(tmp_path / "out/v")["digest"]
    assert work() == []
    weights, (template,) = tmp_path / "out/v/vae_encoder/weights.pb", empty_cache.glob("templates/*")
    for path, redone in [(weights, ["Building"]), (template, ["Tracing"])]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        assert work() == redone
        assert manifest_of(tmp_path / "out/v")["digest"] == digest
        assert verify_folder(tmp_path / "out/v").differences == ()
    (tmp_path / "link").hardlink_to(weights)
    assert work() == ["Building"] and weights.stat().st_nlink == 1


def test_a_finished_component_that_cannot_be_read_is_built_again(tiny, tmp_path, monkeypatch):
    def fail(path):
        raise PermissionError(path)

    digest = manifest_of(build(tmp_path, tiny("vae"), check="none"))["digest"]
    monkeypatch.setattr(checksums, "chunks_of", fail)
    assert manifest_of(build(tmp_path, tiny("vae"), check="none"))["digest"] == digest


def test_a_build_leaves_one_copy_of_the_weights_and_no_lock(tiny, tmp_path, empty_cache):
    artifact = build(tmp_path, tiny("vae"), check="none")
    assert not [*empty_cache.rglob("*.pb"), *empty_cache.rglob("*.lock")]
    assert list(artifact.parent.iterdir()) == [artifact]
    assert verify_folder(artifact).differences == () and not list(artifact.glob(".*"))


def test_a_failed_check_of_files_that_are_already_in_the_output_loses_none(tiny, tmp_path, monkeypatch):
    artifact = build(tmp_path, tiny("vae"), check="none")
    before = read_tree(artifact.parent)
    monkeypatch.setitem(PRECISIONS, "fp32", replace(PRECISIONS["fp32"], tolerance=0))
    with pytest.raises(CheckError):
        build(tmp_path, tiny("vae"))
    assert read_tree(artifact.parent) == before


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_variant_reads_each_tensor_once(tiny, tmp_path, monkeypatch, precision):
    # The first build leaves int8's calibration in the cache.
    build(tmp_path / "a", tiny("sd15"), {"precision": precision}, check="none", components=["unet"])
    reads, read = Counter(), Extent.read
    monkeypatch.setattr(Extent, "read", lambda extent: reads.update([extent.name]) or read(extent))
    build(tmp_path / "b", tiny("sd15"), {"precision": precision}, check="none", components=["unet"])
    assert set(reads.values()) == {1}
