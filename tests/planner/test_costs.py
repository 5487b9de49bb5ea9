"""What `plan` and `--dry-run` foresee, held against what a real publish then does."""

import hashlib
import itertools
import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from click.testing import CliRunner

import publisher
from publisher.cli.main import main
from publisher.families.known import FAMILIES
from publisher.planner.costs import FREE_PRIVATE_STORAGE, weights_key
from publisher.planner.selection import load_selection
from publisher.recipe.loader import load_recipe
from publisher.targets.providers import TARGETS
from tests.building import manifest_of, write_recipe
from tests.drawing import photo
from tests.sources.support import original_checkpoint, save

ROOT = Path(__file__).parents[2]
HALF = {"precision": "fp16", "target": "generic"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf"))


def plan(*arguments):
    result = CliRunner().invoke(main, ["plan", *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "kind", ["sd15", "sdxl-refiner", "flux1-dev", "z-image-turbo", "vae", "file", "zip", "ir"]
)
def test_a_dry_run_lists_every_file_that_is_then_sent(tiny, hub, kind):
    source, fields, variant = {"path": str(tiny(kind if kind in (*FAMILIES, "vae") else "sd15"))}, {}, {}
    if kind == "vae":
        photo().save("me.png")
        source = {"path": str(shutil.copytree(tiny("vae"), "vae"))}
        Path("vae/LICENSE").write_text("terms")
        fields = {"samples": [{"image": "me.png"}], "shard_size": "300kB"}
    elif kind == "file":
        file = save(original_checkpoint(tiny("sdxl-base")), Path("a.safetensors"))
        source, fields = {"path": str(file), "config": str(tiny("sdxl-base"))}, {"sampling": {"steps": 9}}
    elif kind == "zip":
        source, fields = {"path": shutil.make_archive("a", "zip", tiny("sd15"))}, {"safety_checker": False}
    elif kind == "ir":
        variant, fields = {"target": "openvino", "format": "openvino"}, {"components": ["text_encoder"]}
    recipe = write_recipe(Path(), source, {"a": variant}, **fields)
    options = {"to": "hf://acme", "check": "quick" if kind == "vae" else "none"}
    listed = [file for one in publisher.publish(recipe, dry_run=True, **options) for file in one.files]
    # What main takes from the variant is listed as a whole. It must hide none of the variant's own.
    listed.remove(next(one for one in listed if one.startswith("* ")))
    assert hub.repos == {}

    publisher.publish(recipe, **options)
    sent = {path for request in hub.requests("commit") for path in request.paths}
    assert [path for path in sent if not any(fnmatchcase(path, one.split()[0]) for one in listed)] == []
    certain = [one.split()[0] for one in listed if "(if" not in one]
    assert [one for one in certain if not any(fnmatchcase(path, one) for path in sent)] == []


def test_the_bytes_are_known_with_no_download(tiny, hub):
    commit = hub.seed("upstream/model", tiny("sd15"))
    variants = {"a": {}, "b": HALF, "c": HALF | {"opset": 15}}
    recipe = write_recipe(Path(), {"repo": "upstream/model", "revision": commit}, variants)
    entries = plan(recipe, "--to", "hf://acme")
    assert hub.requests("resolve", "download") == []

    publisher.publish(recipe, to="hf://acme", check="none")
    fetched = sum(
        request.sent
        for request in hub.requests("resolve", "download")
        if "upstream" in request.path or request.route == "download"
    )
    assert entries[0]["cost"]["download"] == pytest.approx(fetched, rel=0.01)
    repo = hub.repos["acme/tiny"]
    weights = {file for tag in variants for path, file in repo.at(tag).files.items() if path.endswith(".pb")}
    first, second, third = (entry["cost"]["upload"] for entry in entries)
    # A tiny network's tensors are a tenth to a half padding, which a real one's are not.
    assert 0.6 < (first + second) / sum(file.size for file in weights) < 1
    assert (second, third) == (pytest.approx(first / 2, abs=1), 0)

    variants["d"] = HALF | {"target": "webgpu"}
    write_recipe(Path(), {"repo": "upstream/model", "revision": commit}, variants)
    added = plan(recipe, "--to", "hf://acme", "--check", "none")[-1]
    assert (added["cost"]["download"], added["cost"]["upload"]) == (0, 0)
    assert added["model_stored"] == hub.stored_size(repo)


def test_a_link_gives_its_size_and_one_byte(hub):
    data = bytes(100_000)
    hub.seed("acme/files", {"a.safetensors": data})
    source = {
        "url": f"{hub.url}/acme/files/resolve/main/a.safetensors",
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    (entry,) = plan(write_recipe(Path(), source, {"a": {}}))
    assert (entry["cost"]["download"], [one.status for one in hub.requests("download")]) == (100_000, [206])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_variants_that_are_expected_to_share_weights_do(tiny, precision):
    variants = {name: {"precision": precision, "target": name} for name in TARGETS}
    variants |= {f"old{n}": variants["directml"] | {"opset": n} for n in (14, 15)}
    variants |= {
        f"fixed-{name}": variants[name] | {"size": "64x64", "batch": 1} for name in ("cuda", "directml")
    }
    recipe = write_recipe(Path(), tiny("sd15"), variants)
    manifests = {tag: manifest_of(one) for tag, one in publisher.build(recipe, "out", check="none").items()}
    resolved = load_recipe(recipe).variants

    def weights(tag, name):
        return manifests[tag]["files"][f"{name}/weights.pb"]

    for name, pair in itertools.product(manifests["cpu"]["components"], itertools.combinations(variants, 2)):
        if len({weights_key(tag, resolved[tag], name) for tag in pair}) == 1:
            assert weights(pair[0], name) == weights(pair[1], name), (name, pair)
    assert weights("old14", "unet") == weights("generic", "unet")
    assert weights("cuda", "safety_checker") == weights("cpu", "safety_checker")


def test_the_default_catalogue_fits_a_free_account_twice(monkeypatch):
    from publisher.planner import costs
    from publisher.sources import estimate

    def of_the_real_model(recipe, lineage):
        family = next((one.name for one in FAMILIES.values() if one.repo == recipe.source.repo), None)
        networks = estimate._by_million(FAMILIES[family].architecture.networks if family else estimate._VAE)
        networks |= {"safety_checker": 304e6} if (family or "").startswith("sd1") else {}
        return estimate.SourceEstimate(estimate._by_component(networks), 0, ())

    monkeypatch.setattr(costs, "estimate", of_the_real_model)
    builds = [entry["cost"] for entry in plan(ROOT / "registry.yaml", "--to", "hf://acme")]
    assert 20e9 < sum(cost["upload"] for cost in builds) < FREE_PRIVATE_STORAGE / 2
    assert len(load_selection(ROOT / "registry-full.yaml").models) == 22


def test_a_source_that_cannot_be_listed_is_not_counted_as_free():
    recipe = write_recipe(Path(), {"repo": "upstream/gone", "revision": "a" * 40}, {"a": {}})
    assert "That leaves out tiny" in CliRunner().invoke(main, ["plan", str(recipe)]).stdout


@pytest.mark.parametrize(
    ("variant", "samples", "fits"),
    [
        ({"precision": "fp32"}, [], True),
        ({"precision": "fp16", "target": "openvino", "format": "openvino"}, [], True),
        ({"precision": "fp16", "target": "directml", "size": "1024x1024"}, [], False),
        ({"precision": "fp16", "target": "cuda"}, [{"prompt": "a cat", "size": "256x256"}], True),
        ({"precision": "fp32"}, [{"prompt": "a cat", "size": "256x256"}], False),
    ],
)
def test_sdxl_fits_a_small_runner_unless_a_graph_runs_whole_or_large(
    tiny, monkeypatch, variant, samples, fits
):
    from publisher.planner import costs
    from publisher.sources.estimate import SourceEstimate

    monkeypatch.setattr(costs, "estimate", lambda *arguments: SourceEstimate({"unet": 2567.5e6}, 0, ()))
    recipe = write_recipe(Path(), tiny("sdxl-base"), {"a": variant}, samples=samples)
    (entry,) = plan(recipe, "--to", "hf://acme")
    assert (entry["cost"]["memory"] < 6e9) == fits
