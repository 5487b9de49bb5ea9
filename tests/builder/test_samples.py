import pytest
from PIL import Image

import publisher
from publisher.artifact.reading import read_manifest
from publisher.artifact.verification import verify_folder
from publisher.builder.variant_build import VariantBuild
from tests.drawing import PROMPT, SAME_IN_FP32, draw, photo, psnr, torch_pipeline, write_recipe


def opened(path):
    with Image.open(path) as picture:
        return picture.copy()


@pytest.mark.slow
def test_a_pipelines_samples_are_the_variants_and_torchs(tiny, tmp_path):
    variants = {"a": {}, "b": {"precision": "fp16", "target": "migraphx"}}
    samples = [{"prompt": PROMPT, "seed": 7, "steps": 3, "size": "72x64"}]
    folders = publisher.build(
        write_recipe(tmp_path / "r.yaml", tiny("sdxl-base"), variants, samples=samples), tmp_path
    )
    (exact,), (halved,) = (read_manifest(folder).samples for folder in folders.values())

    (expected,) = draw(torch_pipeline(tiny("sdxl-base")), width=72, height=64)
    assert psnr(opened(folders["a"] / exact.reference), expected) > SAME_IN_FP32
    assert psnr(opened(folders["a"] / exact.picture), expected) > SAME_IN_FP32
    assert 45 < halved.psnr < 90 < exact.psnr
    assert (exact.ran_on, halved.ran_on) == ("CPUExecutionProvider", "the CPU as a stand-in")
    assert f"({halved.picture}) | ![torch]({halved.reference}) | {halved.psnr} dB" in (
        folders["b"] / "README.md"
    ).read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd15-inpaint", "sdxl-refiner"])
def test_a_model_that_needs_a_picture_gets_a_test_pattern(tiny, family, tmp_path):
    recipe = write_recipe(
        tmp_path / "r.yaml", tiny(family), {"a": {}}, samples=[{"prompt": PROMPT, "steps": 3}]
    )
    (sample,) = read_manifest(publisher.build(recipe, tmp_path)["a"]).samples
    assert sample.original
    assert sample.psnr > 90


def test_a_vae_shows_a_round_trip_of_the_picture_as_it_is_now(tiny, tmp_path):
    recipe = write_recipe(tmp_path / "r.yaml", tiny("vae"), {"a": {}}, samples=[{"image": "photo.png"}])
    manifests = []
    for picture in (photo(72, 64), photo(72, 64).rotate(180)):
        picture.save(tmp_path / "photo.png")
        folder = publisher.build(recipe, tmp_path)["a"]
        manifests.append(read_manifest(folder))
        (sample,) = manifests[-1].samples
        assert opened(folder / sample.original).tobytes() == picture.tobytes()
        assert sample.psnr > 90
        assert not verify_folder(folder).differences
        assert "photo.png" not in (folder / "manifest.json").read_text("utf-8")
    assert manifests[0].digest == manifests[1].digest
    assert manifests[0].samples_key != manifests[1].samples_key


@pytest.mark.parametrize("on_fresh_machine", [False, True])
def test_new_samples_are_drawn_with_the_published_graphs(tiny, hub, tmp_path, monkeypatch, on_fresh_machine):
    def publish(samples, **options):
        recipe = write_recipe(tmp_path / "r.yaml", tiny("vae"), {"a": {}}, samples=samples)
        return publisher.publish(recipe, to="hf://acme", **options)[0]

    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "cache"))
    photo(72, 64).save(tmp_path / "photo.png")
    first = publish([{"size": "64x64"}, {"size": "32x32"}])
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / ("fresh" if on_fresh_machine else "cache")))
    monkeypatch.setattr(VariantBuild, "write", lambda *_: pytest.fail("a graph was built"))
    hub.log.clear()
    assert publish([{"image": "photo.png"}], check="none").status == "unchanged"
    assert publish([{"image": "photo.png"}], dry_run=True).detail == "samples: the samples changed"
    second = publish([{"image": "photo.png"}])
    assert (second.status, second.release, second.digest) == ("updated", 1, first.digest)
    assert bool(hub.requests("download")) == on_fresh_machine

    folder = publisher.pull("acme/tiny:a", output=tmp_path / "pulled")
    (sample,) = read_manifest(folder).samples
    assert opened(folder / sample.original).tobytes() == photo(72, 64).tobytes() and sample.psnr > 90
    assert f"/resolve/a/{sample.picture})" in hub.read("acme/tiny", "README.md", "main").decode()
    assert "samples/2-picture.png" not in hub.repos["acme/tiny"].at("main").files
    assert publish([{"image": "photo.png"}]).status == "unchanged"
    assert publish([], free_disk=True).status == "updated"
    assert not read_manifest(publisher.pull("acme/tiny:a", output=folder)).samples
