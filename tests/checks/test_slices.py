"""A graph gives the same results in slices as whole, and a slice holds only its own weights."""

import numpy as np
import onnx
import pytest

from publisher.builder import variant_build
from publisher.checks import gate, runs, slices
from publisher.checks.onnx_slices import sliced_onnx
from publisher.checks.openvino_slices import OpenVinoLayers
from publisher.checks.slices import Operation, RunError, cut
from publisher.errors import CheckError
from publisher.runtime.graphs import OnnxGraph
from publisher.runtime.sessions import ProviderError
from publisher.targets.providers import TARGETS
from tests.building import build, manifest_of

SMALL_SLICE = 200_000
IR = {"target": "openvino", "format": "openvino"}
# With the most that slices may change a result. In fp16, what passes between two slices is rounded.
NATIVE = {
    "fp32": ({"precision": "fp32"}, 1e-5),
    "fp16": ({"precision": "fp16", "target": "cpu"}, 3e-3),
    "fp16 unfused": ({"precision": "fp16", "target": "generic"}, 3e-3),
    "int8": ({"precision": "int8"}, 1e-5),
    "fp32 IR": ({"precision": "fp32", **IR}, 1e-5),
    "fp16 IR": ({"precision": "fp16", **IR}, 3e-3),
}


def layer(number, elements, *reads):
    """The weight and the node of a layer that makes `x<number>`."""
    reads = [f"x{number - 1}", f"w{number}", *reads]
    return [Operation("", [], [f"w{number}"], elements), Operation(f"m{number}/Op", reads, [f"x{number}"])]


def test_slices_are_filled_in_order_and_a_larger_layer_gets_its_own(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 400)
    operations = [*layer(1, 50), *layer(2, 50), *layer(3, 500), *layer(4, 10, "x1")]
    assert [(each.modules, each.inputs, each.outputs) for each in cut(operations, ["x4"])] == [
        ("m1 to m2", ["x0"], ["x1", "x2"]),
        ("m3", ["x2"], ["x3"]),
        ("m4", ["x3", "x1"], ["x4"]),
    ]


def test_each_slice_makes_its_own_sizes(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 400)
    sizes = [Operation("m1/Shape", ["x0"], ["shape"], 0, True), Operation("m1/Gather", ["shape"], ["size"])]
    first, second = cut([*sizes, *layer(1, 100, "size"), *layer(2, 100, "size")], ["x2"])
    assert (first.positions, first.outputs) == ([0, 1, 2, 3], ["x1"])
    assert (second.positions, second.inputs, second.modules) == ([0, 1, 4, 5], ["x0", "x1"], "m2")


@pytest.fixture
def branching(tmp_path, monkeypatch):
    """A graph with a weight in each of two slices, whose branch reads values of the first."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 8)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[N] x, float[M] y, bool choice) => (float[N] last, float[N] early, int64[1] size)
        <float[2] v = {1, 2}, float[2] w = {10, 20}> {
            ["down/Shape"] size = Shape(x)
            ["down/Mul"] early = Mul(x, v)
            ["down/Neg"] skip = Neg(early)
            ["up.0/Mul"] scaled = Mul(y, w)
            ["up.1/If"] last = If(choice) <
                then_branch = a () => (float[N] sum) { twice = Add(skip, skip) sum = Add(scaled, twice) },
                else_branch = b () => (float[N] same) { same = Identity(scaled) }>
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def given(choice, y=(1, 1)):
    return {"x": np.float64([3, 4]), "y": np.float64(y), "choice": np.array(choice)}


def test_a_slice_is_opened_once_for_all_cases_with_its_own_weights_alone(branching):
    opened = []

    def open_model(part):
        opened.append([tensor.name for tensor in part.graph.initializer])
        return runs.cpu_session(branching, part, optimized=True)

    results = sliced_onnx(onnx.load(branching), open_model).run_all([given(True), given(False)])
    assert opened == [["v"], ["w"]]
    assert [[(name, array.tolist()) for name, array in each.items()] for each in results] == [
        [("last", last), ("early", [3, 8]), ("size", [2])] for last in ([4, 4], [10, 20])
    ]


def test_a_failure_names_its_case_and_its_modules(branching):
    with pytest.raises(RunError, match=r"(?s)in its slice of up\.0 to up\.1: .*up\.0/Mul") as failure:
        runs.native_graph(branching, TARGETS["cpu"]).run_all([given(True), given(True, (1, 1, 1))])
    assert failure.value.case == 1


def test_a_file_whose_slices_load_must_also_load_whole(branching):
    model = onnx.load(branching)
    model.graph.node.append(onnx.helper.make_node("Unknown", ["v"], ["unused"]))
    onnx.save(model, branching)
    assert runs.unoptimized_graph(branching)(given(True))["last"].tolist() == [4, 4]
    with pytest.raises(ProviderError, match="Unknown"):
        runs.native_graph(branching, TARGETS["cpu"])


def test_a_gpus_provider_gets_the_whole_file(branching, monkeypatch):
    opened = []

    def opening(path, target, **options):
        opened.append((path, target.name, options["changed"]))
        return OnnxGraph(path, TARGETS["cpu"])

    monkeypatch.setattr(runs, "OnnxGraph", opening)
    runs.native_graph(branching, TARGETS["cuda"])(given(True))
    assert opened == [(branching, "cuda", None)]


def assert_alike(sliced, whole, limit):
    for ours, theirs in zip(sliced, whole, strict=True):
        assert list(ours) == list(theirs)
        assert all(gate.relative_error(ours[name], theirs[name]) <= limit for name in theirs)


@pytest.mark.parametrize("kind", NATIVE)
def test_slices_agree_with_the_whole_graph_on_its_provider(tiny, tmp_path, monkeypatch, kind):
    (variant, limit), check, counts = NATIVE[kind], gate.check, {}

    def comparing(subject, cases):
        def run():
            if subject.converted:
                graph = runs.converted_graph(subject.model, subject.converted)
            else:
                graph = runs.native_graph(subject.model, subject.target, cases[0].expected)
            return graph.run_all([case.inputs for case in cases]), len(graph.slices)

        whole, count = run()
        with monkeypatch.context() as patch:
            patch.setattr(slices, "SLICE_BYTES", SMALL_SLICE if subject.name == "unet" else 20_000)
            sliced, counts[subject.name] = run()
        assert count == 1
        assert_alike(sliced, whole, limit)
        return check(subject, cases)

    monkeypatch.setattr(gate, "check", comparing)
    components = ["text_encoder", "unet", "safety_checker"]
    build(tmp_path, tiny("sd15"), variant, components=components, rebuild=True)
    assert counts.keys() == set(components) and min(counts.values()) > 2


def test_emulation_gives_the_same_results_and_peaks_in_slices(tiny, tmp_path, monkeypatch):
    variant = {"precision": "fp16", "target": "cuda"}
    path = build(tmp_path, tiny("vae"), variant, check="none") / "vae_decoder/model.onnx"
    cases = [{"latent_sample": np.random.default_rng(side).random((1, 4, side, 5))} for side in (3, 4)]
    whole, peaks = zip(*runs.EmulatedGraph(path).measure_all(cases), strict=True)
    monkeypatch.setattr(slices, "SLICE_BYTES", 20_000)
    sliced, sliced_peaks = zip(*runs.EmulatedGraph(path).measure_all(cases), strict=True)
    assert_alike(sliced, whole, 0)
    assert sliced_peaks == peaks and peaks[0] != peaks[1]


@pytest.mark.parametrize(
    "variant",
    [{"precision": "fp32"}, {"precision": "fp16", "target": "cuda"}, {"precision": "fp16", **IR}],
    ids=str,
)
def test_a_variant_passes_every_check_and_draws_in_slices(tiny, tmp_path, monkeypatch, variant):
    counts, run_all = [], slices.SlicedGraph.run_all

    def counting(graph, cases):
        counts.append(len(graph.slices))
        return run_all(graph, cases)

    monkeypatch.setattr(slices, "SLICE_BYTES", SMALL_SLICE)
    monkeypatch.setattr(slices.SlicedGraph, "run_all", counting)
    drawing = manifest_of(build(tmp_path, tiny("sdxl-base"), variant, rebuild=True))["drawing"]
    assert drawing["psnr"] > drawing["least_psnr"] + 10
    # The last runs are the drawing's: the UNet's two steps, and the decoder.
    assert min(counts[-3:-1]) > 2


@pytest.mark.parametrize(
    ("variant", "file"), [({}, "weights.pb"), (IR, "openvino_model.bin")], ids=["onnx", "IR"]
)
def test_slices_run_on_the_weights_that_ship(tiny, tmp_path, monkeypatch, variant, file):
    write = variant_build.VariantBuild.write

    def damaging(build, specs):
        written = write(build, specs)
        path, _ = written[0].files[file]
        data = path.read_bytes()
        middle = len(data) // 2 // 4 * 4
        path.chmod(0o644)
        path.write_bytes(data[:middle] + bytes(50_000) + data[middle + 50_000 :])
        return written

    monkeypatch.setattr(slices, "SLICE_BYTES", SMALL_SLICE)
    monkeypatch.setattr(variant_build.VariantBuild, "write", damaging)
    with pytest.raises(CheckError, match="differs from the source"):
        build(tmp_path, tiny("sd15"), {"precision": "fp32", **variant}, components=["unet"], rebuild=True)


def test_an_output_of_ir_may_also_feed_later_slices(tiny, tmp_path, monkeypatch):
    """SDXL's text encoders give the state after each layer."""
    artifact = build(
        tmp_path, tiny("sdxl-base"), {"precision": "fp32", **IR}, check="none", components=["text_encoder_2"]
    )
    layers = OpenVinoLayers(artifact / "text_encoder_2/openvino_model.xml")
    inputs, types = {"input_ids": np.arange(14).reshape(2, 7)}, {"input_ids": np.dtype("int32")}
    whole = layers.sliced(types)(inputs)
    monkeypatch.setattr(slices, "SLICE_BYTES", 4000)
    assert len(whole) > 3
    assert_alike([layers.sliced(types)(inputs)], [whole], 1e-5)
