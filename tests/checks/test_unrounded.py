"""Faults and rounding have separate limits: one wrong tensor fails at any precision."""

import json
from dataclasses import replace

import numpy as np
import onnx
import openvino
import pytest

from publisher.builder import variant_build
from publisher.checks import gate, slices
from publisher.errors import CheckError, Fault
from publisher.weights.writer import write_graphs
from tests.building import build, manifest_of

VARIANTS = {
    "fp16": {"precision": "fp16", "target": "cuda"},
    "fp16 unfused": {"precision": "fp16", "target": "generic"},
    "fp16 of one size": {"precision": "fp16", "target": "directml", "size": "64x128", "batch": 1},
    "int8": {"precision": "int8"},
}


@pytest.fixture
def subjects(monkeypatch):
    """Each component's subject and cases, as the gate was last given them, with its files kept."""
    seen, check = {}, gate.check

    def noting(subject, cases):
        seen[subject.name] = (subject, cases)
        return check(subject, cases)

    monkeypatch.setattr(gate, "check", noting)
    return seen


def checked(tiny, tmp_path, subjects, variant, component):
    build(tmp_path, tiny("sd15"), VARIANTS[variant], components=[component], rebuild=True)
    subject, cases = subjects[component]
    return replace(subject, model=tmp_path / "out/v" / component / "model.onnx"), cases


def extents(subject):
    for tensor in onnx.load(subject.model, load_external_data=False).graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            yield tensor.name, slice(int(place["offset"]), int(place["offset"]) + int(place["length"]))


COMPONENTS = pytest.mark.parametrize(
    ("variant", "component", "every"),
    [
        pytest.param(variant, component, every, marks=marks)
        # A UNet has hundreds of tensors, and each takes half a second. An odd step meets weights and biases.
        for variant, component, slow_step in [
            ("fp16", "unet", 5),
            ("int8", "unet", 5),
            ("fp16 unfused", "text_encoder", 1),
            ("fp16 of one size", "vae_decoder", 1),
        ]
        for every, marks in [(16, ()), (slow_step, pytest.mark.slow)]
    ],
)


@COMPONENTS
def test_each_stored_tensor_zeroed_in_turn_fails(tiny, tmp_path, subjects, variant, component, every):
    subject, cases = checked(tiny, tmp_path, subjects, variant, component)
    file = subject.model.with_name("weights.pb")
    whole, places = file.read_bytes(), list(extents(subject))
    assert len(places) > 40
    for name, place in places[::every]:
        file.write_bytes(whole[: place.start] + bytes(place.stop - place.start) + whole[place.stop :])
        with pytest.raises(Fault, match=f"its weight {name} differs"):
            gate.check(subject, cases)


@COMPONENTS
def test_each_tensor_lost_on_its_way_into_the_graph_fails(
    tiny, tmp_path, subjects, variant, component, every
):
    """The file is then the true rounding of what the graph was given, so only running it can tell."""
    subject, cases = checked(tiny, tmp_path, subjects, variant, component)
    template, tensors = subject.unrounded.template, subject.unrounded.tensors
    # Softmax does not see what is added to all of a query's scores, so a key's bias has no effect.
    names = sorted({load.name for weight in template.weights.values() for load in weight.loads()})
    names = [name for name in names if not name.endswith(("k_proj.bias", "to_k.bias"))]
    for name in names[::every]:
        array = tensors[name].read() * np.float32(0 if name.endswith("bias") else 0.5)
        lost = {**tensors, name: replace(tensors[name], read=array.copy)}
        write_graphs(
            {"model.onnx": template.model}, template.weights, lost, subject.model.parent, 10**9, "Mutating"
        )
        with pytest.raises(Fault, match="with nothing rounded"):
            gate.check(replace(subject, unrounded=replace(subject.unrounded, tensors=lost)), cases)


def test_a_fault_in_int8_is_not_retried_with_fewer_layers(tiny, tmp_path, monkeypatch):
    calls = []

    def zeroing_a_bias(model, weights, tensors, *rest):
        calls.append(1)
        zero = replace(tensors["conv_out.bias"], read=lambda: np.zeros(4, np.float32))
        return write_graphs(model, weights, {**tensors, "conv_out.bias": zero}, *rest)

    monkeypatch.setattr(variant_build, "write_graphs", zeroing_a_bias)
    with pytest.raises(CheckError, match=r"conv_out\.bias"):
        build(tmp_path, tiny("sd15"), VARIANTS["int8"], components=["unet"], rebuild=True)
    assert len(calls) == 1


def test_a_bias_zeroed_in_openvinos_own_file_fails(tiny, tmp_path, monkeypatch):
    convert = variant_build.convert

    def zeroing_a_bias(graph, xml, label):
        folder, files, model = xml.parent, convert(graph, xml, label), openvino.Core().read_model(xml)
        bias = next(
            node
            for node in model.get_ops()
            if node.get_friendly_name().startswith("mid_block.resnets.0.conv1.bias")
        )
        data = (folder / "openvino_model.bin").read_bytes()
        stored = bias.data.tobytes()
        del bias, model
        (folder / "openvino_model.bin").write_bytes(data.replace(stored, bytes(len(stored))))
        return files

    monkeypatch.setattr(variant_build, "convert", zeroing_a_bias)
    variant = {"precision": "fp16", "target": "openvino", "format": "openvino"}
    with pytest.raises(Fault, match=r"mid_block\.resnets\.0\.conv1\.bias"):
        build(tmp_path, tiny("sd15"), variant, components=["unet"], rebuild=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sound_graph_is_as_near_as_fp32_in_any_number_of_slices(tiny, tmp_path, monkeypatch, variant):
    monkeypatch.setattr(slices, "SLICE_BYTES", 100_000)
    artifact = build(tmp_path, tiny("sdxl-base"), VARIANTS[variant], components=["unet"], rebuild=True)
    check = manifest_of(artifact)["components"]["unet"]["check"]
    assert check["unrounded_error"] < 1e-5 < 5e-4 < check["relative_error"], json.dumps(check)
