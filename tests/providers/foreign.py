"""Draws with graphs that run outside this process, and holds the result against diffusers' own."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import diffusers
import numpy as np
import torch
import transformers

from publisher.artifact.reading import read_manifest
from publisher.checks.gate import relative_error
from publisher.checks.runs import EmulatedGraph
from publisher.runtime.drawing import Request
from publisher.runtime.generation import generate
from publisher.runtime.models import Model
from tests.drawing import PROMPT, draw, psnr, torch_pipeline

WIDTH, HEIGHT = 48, 32


@dataclass(frozen=True)
class ForeignModel(Model):
    """`run` takes a graph's file and its inputs. With `only`, the other components are emulated here."""

    run: Callable | None = None
    only: Collection[str] | None = None

    def adds_fractions(self, name):
        return False

    def open_graph(self, name, traces):
        if self.only is None or name in self.only:
            return functools.partial(self.run, self.graph_file(name))
        return EmulatedGraph(self.graph_file(name), measuring=False)


def draw_on(run, artifact, only=None, **request):
    """One step's picture, with no guidance unless the variant's batch has room for it."""
    manifest = read_manifest(artifact)
    model = ForeignModel(artifact, manifest, (*manifest.components,), "tiny", None, run, only)
    return generate(model, Request(PROMPT, (7,), size=(WIDTH, HEIGHT), steps=1, **request))[0].image


def draw_in_torch(pipeline, **arguments):
    return draw(pipeline, **{"width": WIDTH, "height": HEIGHT, "num_inference_steps": 1} | arguments)[0]


def psnr_from_text(run, source, artifact, only=None):
    guidance, manifest = 0 if source.name == "z-image-turbo" else 1, read_manifest(artifact)
    is_short = "transformer" in manifest.components and not manifest.variant.batch
    length = {"max_sequence_length": 32} if is_short else {}
    picture = draw_on(run, artifact, only, guidance=guidance, prompt_length=32 if length else None)
    return psnr(picture, draw_in_torch(torch_pipeline(source), guidance_scale=guidance, **length))


def unet_inputs(artifact):
    """Noise, for one picture and 8 of all else that is free."""
    random, inputs = np.random.default_rng(0), {}
    for port in read_manifest(artifact).components["unet"].inputs:
        shape = [1, *(each if isinstance(each, int) else 8 for each in port.shape[1:])]
        inputs[port.name] = random.standard_normal(shape).astype(port.dtype)
    return inputs


def error_of(run, source, artifact, component, inputs=None):
    """Of the UNet or the text encoder, against the library's own."""
    if component == "unet":
        inputs, output = inputs or unet_inputs(artifact), "out_sample"
        module = diffusers.UNet2DConditionModel.from_pretrained(source / component)
    else:
        inputs, output = {"input_ids": np.arange(9, dtype=np.int32)[None]}, "last_hidden_state"
        module = transformers.CLIPTextModel.from_pretrained(source / component)
    tensors = {name: torch.from_numpy(each) for name, each in inputs.items()}
    with torch.no_grad():
        expected = module(
            **{name: each.float() if component == "unet" else each for name, each in tensors.items()}
        )[0]
    return relative_error(run(artifact / component / "model.onnx", inputs)[output], expected.numpy())
