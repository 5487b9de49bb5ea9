"""fp16 holds the activations that trained transformers have, with no module widened for it.

Random weights give small activations. Here a few channels are raised, as training raises them.
"""

import numpy as np
import pytest
import torch
import transformers

from publisher.checks.headroom import FP16_MAX
from publisher.checks.runs import EmulatedGraph
from tests.building import build, changed_copy, manifest_of
from tests.drawing import draw, torch_pipeline
from tests.models import DIFFUSERS_WEIGHTS

CUDA = {"precision": "fp16", "target": "cuda"}
# For a family's network: the layers to raise, each with its factor and the least that it must then give.
RAISED = {
    ("flux2-klein-4b", "transformer"): {"transformer_blocks.1.ff_context.linear_out": (4e4, FP16_MAX)},
    ("flux1-dev", "transformer"): {
        "transformer_blocks.1.ff_context.net.2": (1e5, FP16_MAX),
        "single_transformer_blocks.0.proj_out": (3e4, FP16_MAX),
    },
    ("sd35-large", "transformer"): {"transformer_blocks.0.ff.net.2": (4e4, FP16_MAX)},
    ("z-image-turbo", "transformer"): {
        "layers.1.feed_forward.w3": (2e4, FP16_MAX / 2),
        "layers.1.feed_forward.w2": (4e2, 4e6),
        "layers.0.attention.to_out.0": (6e5, 5e5),
    },
    ("z-image-turbo", "text_encoder"): {"model.layers.1.mlp.down_proj": (5e4, FP16_MAX)},
    ("flux1-dev", "text_encoder_2"): {"encoder.block.0.layer.1.DenseReluDense.wo": (6e5, 4e5)},
}


def peaks_in_diffusers(source, network, layers):
    pipeline, peaks = torch_pipeline(source), dict.fromkeys(layers, 0)
    for name in layers:
        layer = getattr(pipeline, network).get_submodule(name.removeprefix("model."))
        layer.register_forward_hook(
            lambda _, inputs, result, name=name: peaks.update({name: max(peaks[name], result.abs().max())})
        )
    draw(pipeline, num_inference_steps=1, width=64, height=64)
    return peaks


def raised_copy(source, folder, network, layers):
    def change(tensors):
        for name, (factor, _) in layers.items():
            tensors[f"{name}.weight"][:3] *= factor

    file = DIFFUSERS_WEIGHTS if network == "transformer" else "model.safetensors"
    return changed_copy(source, folder, f"{network}/{file}", change)


@pytest.mark.parametrize(("family", "network"), RAISED)
def test_raised_activations_fit(tiny, tmp_path, family, network):
    layers = RAISED[family, network]
    source = raised_copy(tiny(family), tmp_path / "source", network, layers)
    peaks = peaks_in_diffusers(source, network, layers)
    assert all(peaks[name] > least for name, (_, least) in layers.items()), peaks

    record = manifest_of(build(tmp_path, source, CUDA, components=[network]))["components"][network]
    assert not any("Kept in fp32" in sentence for sentence in record["safeguards"])
    assert record["check"]["relative_error"] < 5e-3


def test_the_checks_widen_what_passes_even_the_divided_range(tiny, tmp_path):
    layers = {"transformer_blocks.0.ff.net.2": (1e6, 0)}
    source = raised_copy(tiny("sd35-large"), tmp_path / "source", "transformer", layers)
    record = manifest_of(build(tmp_path, source, CUDA, components=["transformer"]))["components"][
        "transformer"
    ]
    assert "Kept in fp32" in record["safeguards"][-1]
    assert record["check"]["relative_error"] < 5e-3


@pytest.mark.slow
def test_the_real_t5_fits_with_no_checks(flan_t5, tmp_path):
    """transformers' own fp16 keeps T5's `wo` in fp32, because these activations pass the end of fp16."""
    encoder = transformers.T5EncoderModel.from_pretrained(flan_t5 / "text_encoder_2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(flan_t5 / "tokenizer_2")
    prompts = ['A lighthouse on a cliff at sunset, with a sign that reads "open".', ""]
    ids = tokenizer(prompts, padding="max_length", max_length=256, return_tensors="pt").input_ids
    with torch.no_grad():
        result = encoder(ids, output_hidden_states=True)
    assert max(state.abs().max() for state in result.hidden_states) > FP16_MAX

    artifact = build(tmp_path, flan_t5, CUDA, check="none", components=["text_encoder_2"])
    graph = EmulatedGraph(artifact / "text_encoder_2" / "model.onnx")
    actual, expected = (
        graph({"input_ids": ids.numpy()})["last_hidden_state"],
        result.last_hidden_state.numpy(),
    )
    assert max(graph.peaks.values()) < FP16_MAX / 4
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 5e-3
