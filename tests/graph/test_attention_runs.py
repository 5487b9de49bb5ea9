"""A browser's buffers are small, so attention is computed for some of the queries at a time."""

import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import publisher
from tests.building import graph_of, manifest_of
from tests.drawing import SAME_IN_FP32, built, draw, psnr, torch_pipeline

# One picture of 1024x1024, with guidance.
SIZES = {"batch_size": 2, "steps": 1, "height": 128, "width": 128, "sequence_length": 77}
SIZES |= {"latent_height": 128, "latent_width": 128}


def softmax_sizes(artifact, component, batch, tmp_path):
    """The bytes that each Softmax makes in a real run."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(artifact / component / "model.onnx", options)
    sizes = SIZES | {"batch_size": batch}
    ports = manifest_of(artifact)["components"][component]["inputs"]
    session.run(
        None, {port["name"]: np.zeros([sizes.get(n, n) for n in port["shape"]], "f4") for port in ports}
    )
    nodes = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    return [
        4 * math.prod(node["output_type_shape"][0]["float"])
        for node in nodes
        if node.get("op_name") == "Softmax"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("component", "batch"), [("unet", 2), ("vae_decoder", 1)])
def test_no_scores_pass_256_mib_at_the_largest_size(tiny, component, batch, tmp_path):
    sizes = softmax_sizes(built(tiny("sd15"), target="webgpu"), component, batch, tmp_path)
    assert 2**27 < max(sizes) <= 2**28


def test_a_fixed_size_is_split_only_as_far_as_it_needs(tiny):
    def count(**variant):
        nodes = graph_of(built(tiny("vae"), **variant), "vae_decoder").graph.node
        assert all(len(node.input) <= 7 for node in nodes)
        return sum(node.op_type == "Softmax" for node in nodes)

    sides = (512, 1024, 1536)
    assert [count(target="webgpu", size=side, batch=1) for side in sides] == [1, 4, 21]
    assert (count(target="webgpu"), count(target="generic")) == (4, 1)


@pytest.mark.parametrize(("width", "height"), [(8, 8), (24, 8), (88, 72)])
def test_the_picture_is_the_same_also_with_fewer_queries_than_parts(tiny, width, height):
    ours, theirs = (
        publisher.load_pipeline(built(tiny("sd15"), target="webgpu"), device="cpu"),
        torch_pipeline(tiny("sd15")),
    )
    size = {"width": width, "height": height}
    assert psnr(draw(ours, **size)[0], draw(theirs, **size)[0]) > SAME_IN_FP32
