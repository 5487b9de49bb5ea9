"""On the CPU, the halves of a guided batch share the attention that comes before the prompt is read."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from diffusers import UNet2DConditionModel

from tests.building import graph_of
from tests.drawing import built


@pytest.mark.parametrize(
    ("images", "timesteps", "distinct"),
    [
        ([0, 0], [5], 1),
        ([0, 1, 0, 1], [5, 9, 5, 9], 2),
        ([0, 0, 0], [5], 2),
        ([0, 0], [5, 9], 2),
        ([0, 0, 1, 1], [5], 4),
        ([0], [5], 1),
    ],
)
def test_only_equal_halves_share_it_and_the_result_is_torchs(tiny, tmp_path, images, timesteps, distinct):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(built(tiny("sd15")) / "unet/model.onnx", options)
    module, random = UNet2DConditionModel.from_pretrained(tiny("sd15") / "unet"), np.random.default_rng(0)
    inputs = {
        "sample": random.standard_normal((2, 4, 8, 8), np.float32)[images],
        "timestep": np.float32(timesteps),
        "encoder_hidden_states": random.standard_normal(
            (len(images), 7, module.config.cross_attention_dim), "f4"
        ),
    }
    (actual,) = session.run(None, inputs)
    expected = module(**{name: torch.from_numpy(array) for name, array in inputs.items()}).sample
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    nodes = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    attentions = [node for node in nodes if node.get("op_name") == "MultiHeadAttention"]
    rows = [node["output_type_shape"][0]["float"][0] for node in attentions]
    assert rows == [distinct, *[len(images)] * (len(rows) - 1)]


def test_other_graphs_have_no_size_that_depends_on_their_inputs_numbers(tiny):
    for family, variant in (("sd15", {"batch": 1}), ("sd15", {"target": "generic"}), ("sdxl-base", {})):
        assert "Mod" not in {
            node.op_type for node in graph_of(built(tiny(family), **variant), "unet").graph.node
        }
