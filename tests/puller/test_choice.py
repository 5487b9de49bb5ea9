import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from publisher.artifact.reading import read_manifest
from publisher.artifact.summary import Summary
from publisher.errors import PublisherError
from publisher.puller import choice
from publisher.recipe.spec import Variant
from publisher.runtime.sessions import is_available
from publisher.targets.providers import TARGETS
from tests.bundles import make_bundle

VARIANTS = {
    "generic": Variant(target="generic"),
    "fp32-cpu": Variant(),
    "int8-cpu": Variant(precision="int8"),
    "fp32-cuda": Variant(target="cuda"),
    "fp16-cuda-512": Variant(precision="fp16", target="cuda", size=(512, 512)),
    "fp16-cuda": Variant(precision="fp16", target="cuda"),
    "fp16-directml-15": Variant(precision="fp16", target="directml", opset=15),
    "fp16-directml": Variant(precision="fp16", target="directml"),
}


def summaries_of(variants):
    return {tag: Summary.of(make_bundle(tag=tag, variant=each).manifest) for tag, each in variants.items()}


without_directml = pytest.mark.skipif(is_available(TARGETS["directml"]), reason="DirectML works here")


@pytest.mark.parametrize(
    ("working", "expected"),
    [
        ({"cpu", "generic"}, "fp32-cpu"),
        ({"cpu", "cuda"}, "fp16-cuda"),
        ({"cpu", "directml"}, "fp16-directml"),
    ],
)
def test_prefers_a_device_its_precision_and_any_size(monkeypatch, working, expected):
    monkeypatch.setattr(choice, "obstacle", lambda target: None if target.name in working else "absent")
    assert choice.best(summaries_of(VARIANTS), "demo")[0] == expected


def test_weights_in_blocks_are_chosen_only_where_wider_ones_do_not_fit(monkeypatch):
    weights = {"fp32": None, "int8": "int8", "int4": {"unet": "int4"}, "int3": "int3"}
    summaries = summaries_of({tag: Variant(weights=each) for tag, each in weights.items()})
    for tag, size in (("fp32", 32), ("int8", 9), ("int4", 6), ("int3", 1)):
        summaries[tag] = summaries[tag].model_copy(update={"size": size})
    for memory, expected in ((64, "fp32"), (16, "int8"), (8, "int4"), (4, "int4")):
        monkeypatch.setattr(choice, "_physical_memory", lambda memory=memory: memory)
        tag, why = choice.best(summaries, "demo")
        assert tag == expected and "only a newer publisher can judge int3" in why
        assert ("may not fit" in why) == (memory < 32)


def test_an_old_onnxruntime_and_an_unknown_target_are_obstacles():
    assert choice.obstacle_to(make_bundle(minimum_onnxruntime="1.9").manifest) is None
    assert "pip install --upgrade onnxruntime" in choice.obstacle_to(
        make_bundle(minimum_onnxruntime="1.100").manifest
    )
    assert "upgrade publisher" in choice.obstacle_to(make_bundle(variant=Variant(target="npu9")).manifest)


@without_directml
def test_auto_picks_what_runs_here_and_says_why(site, notices):
    site.publish(1, {"fp16-directml": {"precision": "fp16", "target": "directml"}})
    with pytest.raises(PublisherError, match=r"fp16-directml: .*pip install onnxruntime-directml"):
        site.pull("", auto=True)

    site.publish()
    for offline in (False, True):
        assert read_manifest(site.pull("", auto=True, offline=offline)).tag == "fp32-cpu"
    assert "Chose fp32-cpu: CPUExecutionProvider works here; fp16-directml cannot run here." in notices


@without_directml
def test_a_variant_for_another_machine_is_explained_before_the_download(hub_site):
    hub_site.publish(1, {"dml": {"precision": "fp16", "target": "directml"}})
    with pytest.raises(PublisherError, match="pip install onnxruntime-directml"):
        hub_site.pull(":dml", runnable=True)
    assert (hub_site.hub.requests("download"), Path("out").exists()) == ([], False)

    said = hub_site.run("pull", "acme/demo:dml", "-o", "out").stderr
    assert said.index("pip install onnxruntime-directml") < said.index("Fetching")
    assert hub_site.revision_in("out") == 1


def test_what_an_older_publisher_claimed_too_low_is_not_believed(monkeypatch):
    monkeypatch.setattr(choice, "obstacle", lambda target: None)
    monkeypatch.setattr(choice, "import_onnxruntime", lambda: SimpleNamespace(__version__="1.27.1"))
    variants = {
        "cpu": Variant(),
        "apple": Variant(precision="fp16", target="coreml", size=(512, 512), batch=1),
    }
    summaries = summaries_of(variants)
    assert "It needs onnxruntime 1.28, and this is 1.27.1" in choice.obstacle_to(summaries["apple"])
    assert choice.best(summaries, "demo")[0] == "cpu"
    assert [TARGETS["directml"].minimum_onnxruntime(opset, ()) for opset in (17, 18)] == ["1.14", "1.18"]


@pytest.mark.parametrize(
    ("target", "expected"),
    [("cpu", "fp32-cpu"), ("cuda", "fp16-cuda"), ("directml", "fp16-directml"), ("webgpu", "generic")],
)
def test_the_best_for_another_machine(target, expected):
    assert choice.best_for(target, summaries_of(VARIANTS), "demo")[0] == expected


def test_a_pull_for_another_machine_needs_no_onnxruntime(site, notices, monkeypatch):
    site.publish(1, {"fp32-cpu": {}, "windows": {"precision": "fp16", "target": "directml"}})
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(choice, "obstacle", pytest.fail)
    notices.clear()
    assert read_manifest(site.pull("", target="DmlExecutionProvider")).tag == "windows"
    assert notices == ["Chose windows: it is made for directml."]
    assert read_manifest(site.pull("", target="dml", offline=True)).tag == "windows"
    for ref, options, message in [
        ("", {"target": "cuda"}, r"no variant for cuda .* windows \(directml\)"),
        ("", {"target": "cudda"}, "Did you mean cuda"),
        ("", {"target": ""}, "The target"),
        ("", {"target": "cpu", "auto": True}, "Give one of them"),
        (":windows", {"target": "cpu"}, "--target picks the variant"),
    ]:
        with pytest.raises(PublisherError, match=message):
            site.pull(ref, **options)


def test_ctrl_c_during_a_probe_stops_the_command(monkeypatch):
    from publisher.runtime import sessions
    from publisher.targets.providers import TARGETS

    def start_as_native_code_does(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(sessions, "_start", start_as_native_code_does)
    monkeypatch.setattr(sessions, "_obstacles", {})
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sessions.obstacle(TARGETS["cpu"])
    signal.signal(signal.SIGINT, earlier)


def test_a_variant_that_lacks_components_is_chosen_last_and_one_without_the_checker_in_a_tie():
    variants = {"a": Variant(components=("unet",)), "b": Variant(safety_checker=False), "c": Variant()}
    variants["d"] = Variant(precision="int8")
    for expected in "cbda":
        assert choice.best_for("cpu", summaries_of(variants), "demo")[0] == expected
        del variants[expected]


@pytest.mark.parametrize(("version", "expected"), [("1.17.0", "any"), ("1.17.1", "fixed")])
def test_one_release_of_directml_cannot_load_fixed_shapes(monkeypatch, version, expected):
    monkeypatch.setattr(choice, "obstacle", lambda target: None)
    monkeypatch.setattr(choice, "import_onnxruntime", lambda: SimpleNamespace(__version__=version))
    variants = {"any": Variant(), "fixed": Variant(target="directml", size=(512, 512), batch=1)}
    assert choice.best(summaries_of(variants), "demo")[0] == expected
