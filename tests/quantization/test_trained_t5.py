"""Weights in blocks on flan-t5-base, whose outliers random weights lack. Run with -s for the figures."""

# ruff: noqa: T201

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, T5EncoderModel

from publisher.template import BlockGrid
from publisher.weights.block_grid import dequantized, round_to_blocks
from tests.building import build, manifest_of, run
from tests.round_to_nearest import rounded_by_onnxruntime

pytestmark = pytest.mark.slow

# None of these was used to choose the search's candidates.
PROMPTS = (
    "a watercolour of fishing boats in a small harbour, soft morning haze",
    "A chef in a white hat tosses a pancake while three cats stare at it.",
    "brutalist concrete library at night, lit windows, long exposure, wet pavement",
    "the word WELCOME spelled in autumn leaves on a wooden porch",
    "close-up of a hummingbird drinking from a purple flower, wings blurred",
    "A medieval map of an island with sea monsters and a compass rose",
    "an elderly couple dancing in a kitchen, candid film photograph, 1970s",
    "a glass chess set on a marble table, caustics, studio lighting",
    "Snowy mountain village under the northern lights, in the style of a woodblock print",
    "a robot watering tomato plants in a greenhouse, children's book illustration",
    "aerial view of rice terraces at dawn with farmers and water buffalo",
    "a red bicycle leaning against a yellow wall, with a basket of lemons",
)


@pytest.fixture(scope="module")
def encoder(flan_t5):
    """The library's own encoder, the prompts' tokens, and a function that gives a result's error."""
    model = T5EncoderModel.from_pretrained(flan_t5 / "text_encoder_2").eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(flan_t5 / "tokenizer_2")
    tokens = tokenizer(list(PROMPTS), padding="max_length", max_length=32, return_tensors="pt").input_ids
    exact = model(tokens)[0].numpy()
    return model, tokens, lambda result: float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def error_with(encoder, rounded, shift=0):
    """Of the encoder's output, with every linear layer rounded in blocks that start `shift` columns early."""
    model, tokens, error_of = encoder
    weights = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            result = rounded(layer.weight.roll(shift, 1).numpy()).reshape(layer.weight.shape)
            weights[f"{name}.weight"] = torch.from_numpy(result).roll(-shift, 1)
    return error_of(torch.func.functional_call(model, weights, tokens)[0].numpy())


@pytest.mark.parametrize(("bits", "size"), [(4, 128), (4, 32), (8, 128), (8, 32)])
def test_our_scales_beat_onnxruntimes_at_equal_size(encoder, bits, size):
    """Where the blocks happen to start moves the output's error by a tenth, so it is a mean over starts."""
    grid, shifts = BlockGrid(bits=bits, size=size), [size * at // 6 for at in range(6)]
    in_layers = {"ours": [], "onnxruntime's": []}

    def noting(name, rounded):
        def round_and_note(matrix):
            result = rounded(matrix).reshape(matrix.shape)
            in_layers[name].append(np.linalg.norm(result - matrix) / np.linalg.norm(matrix))
            return result

        outputs = [error_with(encoder, round_and_note, shift) for shift in shifts]
        print(f"{bits} bits in {size}, {name}: {np.mean(in_layers[name]):.5f} in a layer, and in the output")
        print(f"  {np.mean(outputs):.4f}, the mean of {np.round(outputs, 4)}")
        return np.mean(outputs)

    ours = noting("ours", lambda matrix: dequantized(round_to_blocks(matrix, grid), grid))
    theirs = noting("onnxruntime's", lambda matrix: rounded_by_onnxruntime(matrix, bits, size))
    assert np.less(*in_layers.values()).all()
    assert ours < theirs


@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.03), ("int4", 0.25)])
def test_the_built_encoder_passes_its_checks_and_stays_near_the_source(
    encoder, flan_t5, tmp_path, weights, limit
):
    _, tokens, error_of = encoder
    artifact = build(
        tmp_path, flan_t5, {"weights": {"text_encoder_2": weights}}, components=["text_encoder_2"]
    )
    error = error_of(run(artifact, "text_encoder_2", input_ids=tokens.numpy())["last_hidden_state"])
    record = manifest_of(artifact)["components"]["text_encoder_2"]
    print(f"{weights}: {error:.4f}; the card's loss is {record['check']['loss']}; {record['safeguards']}")
    assert error < limit
    assert "Kept in floats: layers outside the repeated blocks (shared" in str(record["safeguards"])
