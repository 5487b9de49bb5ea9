"""Draws with optimum, optimum-intel or diffusers 0.39, in their own environment.

Its argument is a JSON list of jobs.
"""

import json
import sys

import numpy as np
import torch


def with_optimum(model, revision, latents, **arguments):
    from optimum.onnxruntime import ORTDiffusionPipeline

    pipeline = ORTDiffusionPipeline.from_pretrained(model, revision=revision, export=False)
    return pipeline(latents=torch.from_numpy(latents), **arguments)


def with_optimum_bound(model, revision, latents, **arguments):
    """I/O binding, its default on a GPU, sizes outputs from the names of their dimensions."""
    from optimum.onnxruntime import ORTDiffusionPipeline

    pipeline = ORTDiffusionPipeline.from_pretrained(model, revision=revision, use_io_binding=True)
    return pipeline(latents=torch.from_numpy(latents), **arguments)


def with_intel(model, revision, latents, **arguments):
    from optimum.intel import OVDiffusionPipeline

    # Left alone, recent CPUs compute in bf16.
    exact = {"INFERENCE_PRECISION_HINT": "f32"}
    pipeline = OVDiffusionPipeline.from_pretrained(model, revision=revision, ov_config=exact)
    return pipeline(latents=torch.from_numpy(latents), **arguments)


def with_diffusers(model, revision, latents, **arguments):
    from diffusers import OnnxStableDiffusionPipeline

    pipeline = OnnxStableDiffusionPipeline.from_pretrained(model, revision=revision)
    return pipeline(latents=latents, **arguments)


for job in json.loads(sys.argv[1]):
    consumer, output = job.pop("consumer"), job.pop("output")
    job["latents"] = np.load(job["latents"])
    globals()[f"with_{consumer}"](**job).images[0].save(output)
