"""Exports whose weights cannot be read back."""

import contextlib
import hashlib
import json
import random
import shutil

import diffusers
import onnx
import onnxruntime
import pytest
import torch
import yaml

import publisher
from publisher.artifact.reading import read_manifest
from publisher.builder.repacking import repacking_build
from publisher.checks.gate import relative_error
from publisher.errors import BuildError, CheckError, PublisherError, SourceError
from tests import building
from tests.builder.exports import in_optimum, resave, truncate, zero_second_half
from tests.drawing import built
from tests.sources.support import edit_json

HALF = {"precision": "fp16", "target": "generic"}
DECODER = "vae_decoder/model.onnx"


def misdescribe(vae_config):
    """With other widths than the graphs have, the pipeline can only be repacked."""
    edit_json(vae_config, block_out_channels=[16, 16, 32, 64])


@pytest.fixture(scope="module")
def wrong_config(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("sd15"), tmp_path_factory.mktemp("config") / "sd15")
    misdescribe(folder / "vae/config.json")
    return folder


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "export")


@pytest.fixture
def build(wrong_config, tmp_path):
    def build_from(source, variant=None, check="quick", **fields):
        source = source if isinstance(source, dict) else {"path": str(source)}
        recipe = {"name": "model", "license": "mit", "source": source | {"config": str(wrong_config)}}
        file = tmp_path / "recipe.yaml"
        file.write_text(yaml.safe_dump(recipe | {"variants": {"v": variant or {"target": "cpu"}}} | fields))
        folder = publisher.build(file, tmp_path / "out", check=check)["v"]
        assert read_manifest(folder).repacked
        return folder

    return build_from


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())


def test_an_old_export_becomes_an_fp16_artifact_that_draws_the_sources_picture(tiny, exported, build):
    folder = build(exported, HALF)
    manifest = read_manifest(folder)
    assert (manifest.pipeline, manifest.family) == ("StableDiffusionPipeline", "sd15")
    assert manifest.variant.opset == 14
    assert all(record.check.peak_activation for record in manifest.components.values())
    assert all("9x11" not in case for case in manifest.components["unet"].check.cases)
    weights = sum(tensor.ByteSize() for tensor in onnx.load(folder / "unet/model.onnx").graph.initializer)
    assert weights < 0.55 * (tiny("sd15") / "unet/diffusion_pytorch_model.safetensors").stat().st_size

    def draw(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline("the cat", num_inference_steps=2, generator=generator, output_type="np").images

    expected = draw(diffusers.DiffusionPipeline.from_pretrained(tiny("sd15")))
    assert relative_error(draw(publisher.load_pipeline(folder)), expected) < 2e-2


def test_the_encoder_gives_the_mean_and_draws_no_random_numbers(tiny, exported, build):
    model = build(exported, components=["vae_encoder"]) / "vae_encoder/model.onnx"
    assert not any(node.op_type.startswith("Random") for node in onnx.load(model).graph.node)
    image = torch.rand(2, 3, 72, 88)
    expected = diffusers.AutoencoderKL.from_pretrained(tiny("sd15") / "vae").encode(image).latent_dist
    mean, parameters = onnxruntime.InferenceSession(model).run(None, {"sample": image.numpy()})
    assert relative_error(mean, expected.mean.detach().numpy()) < 1e-4
    assert relative_error(parameters, expected.parameters.detach().numpy()) < 1e-4


def as_typed_fields(model):
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel()))


def with_stack_traces(model):
    model.doc_string = model.graph.node[0].doc_string = "/home/ada/export.py(12)"
    for holder in (model, model.graph.node[1], model.graph.initializer[0], model.graph.input[0]):
        holder.metadata_props.add(key="trace", value="/home/ada/export.py(12)")


def linked(path):
    """As in the Hub client's cache."""
    resave(path, location="weights.pb")
    for file in list(path.parent.iterdir()):
        file.symlink_to(file.rename(path.parents[2] / f"blob-{file.name}"))


SAVED = {
    "one file": lambda path: resave(path, location="model.onnx_data"),
    "a file for each tensor": lambda path: resave(
        path, all_tensors_to_one_file=False, size_threshold=0, convert_attribute=True
    ),
    "renamed data": lambda path: (resave(path, location="weights.pb"), relocate(path, "model.onnx.data")),
    "an absolute path": lambda path: (
        resave(path, location="w.bin"),
        relocate(path, "C:\\Users\\ada\\w.bin"),
    ),
    "typed fields": lambda path: resave(path, as_typed_fields),
    "stack traces": lambda path: resave(path, with_stack_traces),
    "links": linked,
}


@pytest.mark.parametrize("how", SAVED)
def test_however_the_graph_was_saved_the_artifact_is_the_same(exported, copy, build, how):
    expected = read_manifest(build(exported, components=["vae_decoder"])).digest
    SAVED[how](copy / DECODER)
    assert read_manifest(build(copy, components=["vae_decoder"])).digest == expected


def test_a_zipped_folder_is_taken_from_a_link(exported, build, hub, tmp_path):
    expected = read_manifest(build(exported, components=["vae_decoder"])).digest
    archive = tmp_path / "shared.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", exported.parent, exported.name)
    hub.seed("acme/files", {"download": archive})
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    source = {"url": f"{hub.url}/acme/files/resolve/main/download", "sha256": sha256}
    assert read_manifest(build(source, components=["vae_decoder"])).digest == expected


def amplified(model):
    """The residual stream then peaks far outside fp16, as in SDXL's VAE."""
    first = next(node for node in model.graph.node if "conv_in" in node.name)
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == first.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 5e4, weight.name))


def test_what_would_overflow_stays_in_fp32(copy, build):
    resave(copy / DECODER, amplified)
    record = read_manifest(build(copy, HALF, components=["vae_decoder"])).components["vae_decoder"]
    assert "Kept in fp32 because activations reached" in record.safeguards[-1]
    unchecked = read_manifest(build(copy, HALF, "none", components=["vae_decoder"])).components["vae_decoder"]
    assert (unchecked.precision, unchecked.inputs[0].dtype) == ("fp32", "float16")


def test_a_repacking_fault_fails_the_check(copy, build, monkeypatch, empty_cache):
    def swapping(graph, read=repacking_build.read_foreign_graph):
        foreign = read(graph)
        first, second = [name for name, tensor in foreign.tensors.items() if tensor.shape == (32, 32, 3, 3)][
            :2
        ]
        foreign.tensors[first], foreign.tensors[second] = foreign.tensors[second], foreign.tensors[first]
        return foreign

    monkeypatch.setattr(repacking_build, "read_foreign_graph", swapping)
    with pytest.raises(CheckError, match="differs from the source"):
        build(copy, components=["vae_decoder"])


def test_an_fp16_export_is_repacked_as_it_is(exported, copy, build):
    first = build(exported, HALF, components=["vae_decoder"])
    assert "as the original export allows" in (first / "README.md").read_text("utf-8")
    shutil.copytree(first / "vae_decoder", copy / "vae_decoder", dirs_exist_ok=True)
    before, after = (
        onnx.load(first / DECODER),
        onnx.load(build(copy, HALF, components=["vae_decoder"]) / DECODER),
    )
    assert [t.raw_data for t in after.graph.initializer] == [t.raw_data for t in before.graph.initializer]
    assert [node.op_type for node in after.graph.node] == [node.op_type for node in before.graph.node]
    with pytest.raises(BuildError, match="is fp16 and cannot become fp32"):
        build(copy, components=["vae_decoder"])


def test_what_the_export_lacks_is_left_out(copy, build):
    for name in ("safety_checker", "vae_encoder"):
        shutil.rmtree(copy / name)
    folder = build(copy, check="none")
    assert "safety_checker" in read_manifest(folder).left_out
    assert "multiples of 8" not in (folder / "README.md").read_text(encoding="utf-8")
    assert json.loads((folder / "model_index.json").read_text())["safety_checker"] == [None, None]


SMALL_DECODER = """
<ir_version: 7, opset_import: ["": 14]>
main (float[batch, 4, h, w] latent_sample) => (float[batch, 3, height, width] sample) {
    scales = Constant<value = float[4] {1, 1, 8, 8}>()
    mixed = Conv(latent_sample, kernel)
    sample = Resize(mixed, , scales)
}"""


def small_decoder():
    model = onnx.parser.parse_model(SMALL_DECODER)
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(3, 4, 1, 1).numpy(), "kernel"))
    return model.SerializeToString()


@pytest.mark.parametrize("seed", range(24))
def test_a_damaged_graph_gives_an_error_or_a_checked_artifact(copy, build, seed):
    choices, content = random.Random(seed), bytearray(small_decoder())
    for _ in range(min(seed, 2)):
        content[choices.randrange(len(content))] ^= 1 << choices.randrange(8)
    (copy / DECODER).write_bytes(content)
    try:
        manifest = read_manifest(build(copy, HALF, components=["vae_decoder"]))
    except PublisherError:
        assert seed, "the first graph is whole"
    else:
        assert manifest.components["vae_decoder"].check.relative_error < 2e-2


def move_data_out(folder):
    (folder / "a.pb").rename(folder.parent / "a.pb")
    relocate(folder / "model.onnx", "../a.pb")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: zero_second_half(folder / "a.pb"), "stretch of zeros"),
        (lambda folder: (folder / "a.pb").unlink(), "keeps weights in a.pb, which is missing"),
        (lambda folder: truncate(folder / "a.pb"), "truncated"),
        (lambda folder: truncate(folder / "model.onnx"), "not a whole ONNX model"),
        (move_data_out, "missing from its folder"),
        (lambda folder: shutil.copy(folder.parent / "unet/model.onnx", folder), "takes sample, timestep"),
    ],
)
def test_a_broken_export_names_the_cause(copy, build, damage, message):
    resave(copy / DECODER, location="a.pb")
    damage(copy / "vae_decoder")
    with pytest.raises(SourceError, match=message):
        build(copy, components=["vae_decoder"])


@pytest.mark.parametrize(("family", "last_is_read"), [("sd15", True), ("sdxl-base", False)])
def test_only_a_layer_that_nothing_reads_may_be_zero(tiny, tmp_path, family, last_is_read):
    def repack_with_zeros_in(position):
        folder = shutil.copytree(built(tiny(family)), tmp_path / f"export{position}")

        def blank(model):
            tensors = {tensor.name: tensor for tensor in model.graph.initializer}
            products = [node for node in model.graph.node if node.op_type == "MatMul"]
            tensor = [tensors[node.input[1]] for node in products if node.input[1] in tensors][position]
            tensor.raw_data = bytes(len(tensor.raw_data))

        resave(folder / "text_encoder/model.onnx", blank)
        building.build(tmp_path / "work", folder, components=["text_encoder"], check="none")

    with pytest.raises(SourceError, match="stretch of zeros"):
        repack_with_zeros_in(0)
    with pytest.raises(SourceError, match="stretch of zeros") if last_is_read else contextlib.nullcontext():
        repack_with_zeros_in(-1)


@pytest.mark.parametrize(
    ("variant", "fields", "message"),
    [
        ({"opset": 15}, {}, "has opset 14, and this variant needs 15"),
        ({"size": "512x512"}, {}, "keeps its shapes"),
        ({"precision": "int8"}, {}, "cannot become int8"),
        (HALF | {"keep_fp32": ["vae_decoder.nothing"]}, {}, "no module 'nothing'"),
        (None, {"clip_skip": 2}, "`clip_skip` needs its weights"),
    ],
)
def test_what_needs_the_checkpoint_is_refused(exported, build, variant, fields, message):
    with pytest.raises((BuildError, SourceError), match=message) as refusal:
        build(exported, variant, components=["vae_decoder"], **fields)
    assert "keep_fp32" in str(variant) or "and its config says [64, 4, 3, 3]" in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd21", "sdxl-base"])
def test_optimums_export_is_halved_and_still_loads_in_optimum(exported_by_optimum, build, tmp_path, family):
    export = shutil.copytree(exported_by_optimum(family), tmp_path / "optimum")
    misdescribe(export / "vae_decoder/config.json")
    folder = build(export, HALF)
    unet = read_manifest(folder).components["unet"]
    assert unet.inputs[1].shape == ("steps",)
    assert any("upcast_attention" in sentence for sentence in unet.safeguards) == (family == "sd21")
    in_optimum(
        "from optimum.onnxruntime import ORTDiffusionPipeline\n"
        "pipeline = ORTDiffusionPipeline.from_pretrained(sys.argv[1])\n"
        "assert pipeline('the cat', num_inference_steps=2, output_type='np').images.std() > 0.05",
        folder,
    )
