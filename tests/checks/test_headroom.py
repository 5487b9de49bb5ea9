"""fp16's range is judged for large pictures too."""

import numpy as np
import pytest

from publisher.checks.headroom import FP16_MAX, FreeSize, ShortOfHeadroom, require_projected_headroom
from publisher.checks.runs import EmulatedGraph
from publisher.networks.probes import pictures
from tests import models
from tests.building import build, changed_copy, manifest_of


def projected(peak_at):
    """`peak_at` gives a module's peak for a picture's side, in units of 128 pixels."""
    measured = []

    def inputs(side):
        return {"x": np.empty((1, 0, 16 * side, 16 * side))}

    def measure(given):
        measured.append(given)
        return {"block": peak_at(4)}

    runs = [(inputs(1), {"block": peak_at(1)})]
    return require_projected_headroom("unet", runs, FreeSize(8, lambda: inputs(4)), measure), len(measured)


def test_a_larger_picture_is_run_only_if_the_fastest_growth_would_not_fit():
    assert projected(lambda side: 100) == (1600, 0)
    assert projected(lambda side: 10_000) == (10_000, 1)
    assert projected(lambda side: 4000 * side**0.5) == (pytest.approx(16_000), 1)


@pytest.mark.parametrize(
    ("peak", "message"), [(3000, "would reach 48,000 at 2048x2048"), (5000, "reached 20,000")]
)
def test_growth_that_passes_the_limit_is_found(peak, message):
    with pytest.raises(ShortOfHeadroom, match=message):
        projected(lambda side: peak * side)


def test_a_vae_that_overflows_only_in_large_pictures_is_widened(tiny, tmp_path):
    """One group of the first norm sees nothing but the picture's corner, which padding alone makes."""
    block = "encoder.down_blocks.0.resnets.0"

    def add_a_spike(tensors):
        tensors["encoder.conv_in.weight"][:4] = 0
        tensors["encoder.conv_in.bias"][:4] = 0
        tensors[f"{block}.norm1.weight"][:4], tensors[f"{block}.norm1.bias"][:4] = 1e-3, 1
        # A constant channel gives a nonzero second difference only where two edges meet.
        tensors[f"{block}.conv1.weight"][:4] = 0
        tensors[f"{block}.conv1.weight"][0, 0, :2, :2] = [[16, -16], [-16, 16]]
        tensors[f"{block}.conv1.bias"][:4] = 0
        tensors[f"{block}.norm2.weight"][0] = 80

    source = changed_copy(tiny("vae"), tmp_path / "source", models.DIFFUSERS_WEIGHTS, add_a_spike)

    def peak_at_512(**options):
        artifact = build(
            tmp_path, source, {"precision": "fp16", "target": "cuda"}, components=["vae_encoder"], **options
        )
        graph = EmulatedGraph(artifact / "vae_encoder/model.onnx")
        graph({"sample": pictures(1, 128, 64)})
        small = max(graph.peaks.values())
        graph({"sample": pictures(1, 512, 512)})
        return small, max(graph.peaks.values()), manifest_of(artifact)["components"]["vae_encoder"]

    small, large, _ = peak_at_512(check="none")
    assert small < FP16_MAX / 4 and large > FP16_MAX
    _, large, record = peak_at_512()
    assert large < FP16_MAX / 4
    assert f"{block}.norm2" in record["safeguards"][-1] and record["check"]["projected_side"] == 2048


def test_a_norm_is_widened_only_where_the_kernel_keeps_its_variance_in_fp16(tiny, tmp_path):
    def enlarge(tensors):
        next(each for name, each in tensors.items() if "position_embedding" in name)[:, 3] = 3000

    source, kept = (
        changed_copy(tiny("sd15"), tmp_path / "source", "text_encoder/model.safetensors", enlarge),
        {},
    )
    for target in ("cuda", "directml", "webgpu"):
        artifact = build(
            tmp_path, source, {"target": target, "precision": "fp16"}, components=["text_encoder"]
        )
        kept[target] = " ".join(manifest_of(artifact)["components"]["text_encoder"]["safeguards"])
    assert "Kept in fp32" in kept["cuda"] and "layer_norm" in kept["directml"] and not kept["webgpu"]
