"""Converting a weight at a time writes what OpenVINO's own conversion would."""

import openvino

from publisher.builder import openvino_ir
from publisher.builder.openvino_precision import widen_operators
from tests.building import build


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
