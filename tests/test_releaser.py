"""From a recipe to onnxruntime, through the real builder."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import publisher
from publisher import publish, pull
from publisher.artifact.reading import read_manifest
from publisher.artifact.verification import verify_folder
from tests.building import build
from tests.processes import KILLED, Command


@pytest.fixture(params=["folder", "hub"])
def to(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "registry" if request.param == "folder" else request.getfixturevalue("hub") and "hf://acme"


@pytest.fixture
def recipe(tiny, tmp_path):
    (tmp_path / "vae.yaml").write_text(f"name: vae\nlicense: mit\nsource: {{path: '{tiny('vae')}'}}")
    return tmp_path / "vae.yaml"


def test_a_published_model_comes_back_and_runs(recipe, to):
    (outcome,) = publish(recipe, to=to)
    folder = pull(outcome.reference, source=to, output="out")

    session = onnxruntime.InferenceSession(folder / "vae_decoder/model.onnx")
    (picture,) = session.run(None, {"latent_sample": np.ones((3, 4, 9, 11), np.float32)})
    assert picture.shape[:2] == (3, 3)
    assert np.isfinite(picture).all()
    assert read_manifest(folder).components["vae_decoder"].check.relative_error < 1e-4
    assert publish(recipe, to=to)[0].detail == "r1 is up to date"


def test_a_damaged_cache_entry_is_rebuilt_and_a_rebuild_does_not_drift(recipe, to, empty_cache):
    (first,) = publish(recipe, to="elsewhere", check="none")
    damaged = [*empty_cache.glob("components/*/weights.pb"), *empty_cache.glob("templates/*")]
    assert len(damaged) >= 4
    for path in damaged:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    assert publish(recipe, to=to, check="none")[0].digest == first.digest
    (again,) = publish(recipe, to=to, check="none", rebuild=True, free_disk=True)
    assert (again.status, again.drift) == ("unchanged", ())
    assert list(empty_cache.glob("components/*")) == []
    pull("vae", source=to)


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_build(recipe, empty_cache, tmp_path):
    (expected,) = publish(recipe, to=tmp_path / "reference", check="none")
    for step in itertools.count(1):
        # With its templates kept a build needs no torch, so most steps are taken that way.
        for area in ("components", *(["templates"] if step <= 4 else [])):
            shutil.rmtree(empty_cache / area)
        to = tmp_path / f"registry-{step}"
        status = Command(
            "publish", recipe, "--to", to, "--check", "none", fake=False, die_at=(step, empty_cache)
        ).wait()
        assert status in (0, KILLED)

        assert publish(recipe, to=to, check="none")[0].digest == expected.digest
        pull("vae", source=to, output=tmp_path / "out")
        assert [len(list(Path(empty_cache, area).iterdir())) for area in ("components", "templates")] == [
            2,
            2,
        ]
        if status == 0:
            break
    assert step > 6


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_build_that_keeps_one_component_of_its_output(tiny, tmp_path):
    out, source = tmp_path / "out", tiny("vae")
    old = build(tmp_path / "old", source, check="none", components=["vae_encoder"])
    new = read_manifest(build(tmp_path / "new", source, check="none")).digest
    recipe = tmp_path / "new/recipe.yaml"
    for step in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out / "v")
        status = Command("build", recipe, "-o", out, "--check", "none", fake=False, die_at=(step, out)).wait()
        assert status in (0, KILLED)
        assert not (out / "v").exists() or verify_folder(out / "v").differences == ()

        report = verify_folder(publisher.build(recipe, out, check="none")["v"])
        assert (report.manifest.digest, report.differences) == (new, ())
        assert list(out.iterdir()) == [out / "v"]
        if status == 0:
            break
    assert step > 10
