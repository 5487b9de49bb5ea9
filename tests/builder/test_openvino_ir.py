"""The conversion to OpenVINO IR."""

import openvino

from publisher.builder import openvino_ir
from publisher.builder.openvino_precision import widen_operators
from tests.building import (
    build,
    manifest_of,
)
from tests.models import UNET_FILE


def test_postponed_weights_are_saved_as_they_are(tiny, tmp_path, monkeypatch):
    variant = {"precision": "fp16", "target": "openvino", "fp32_io": True}
    folder = build(tmp_path, tiny("sd15"), variant, check="none", components=["unet"]) / "unet"
    read, read_weight = [], openvino_ir._read_weight

    def noting(folder, tensor, element):
        read.append(tensor.name)
        return read_weight(folder, tensor, element)

    monkeypatch.setattr(openvino_ir, "_read_weight", noting)
    openvino_ir.convert(folder / "model.onnx", folder / "openvino_model.xml", "Converting")
    plain = openvino.Core().read_model(folder / "model.onnx")
    widen_operators(plain)
    openvino.save_model(plain, tmp_path / "plain.xml", compress_to_fp16=False)
    assert len(read) > 10
    assert (folder / "openvino_model.bin").read_bytes() == (tmp_path / "plain.bin").read_bytes()


def test_openvino_ir_is_half_the_size_and_checked_on_openvino(tiny, tmp_path):
    variant = {"target": "openvino", "format": "openvino", "precision": "fp16"}
    artifact = build(tmp_path, tiny("sd15"), variant)
    assert {path.name for path in (artifact / "unet").iterdir()} == {
        "openvino_model.xml",
        "openvino_model.bin",
        "config.json",
    }
    assert (artifact / "unet/openvino_model.bin").stat().st_size < 0.55 * (
        tiny("sd15") / UNET_FILE
    ).stat().st_size
    assert {each["check"]["provider"] for each in manifest_of(artifact)["components"].values()} == {
        "OpenVINO CPU"
    }


def test_ir_has_the_same_bytes_whatever_was_converted_before(tiny, tmp_path):
    variant = {"precision": "fp16", "target": "openvino", "format": "openvino"}
    folders = [build(tmp_path / name, tiny("sd15"), variant, check="none", rebuild=True) for name in "ab"]
    assert manifest_of(folders[0])["files"] == manifest_of(folders[1])["files"]
