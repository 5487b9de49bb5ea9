"""Makes and edits ONNX exports of the tiny models, laid out as diffusers' old exports were."""

import json
import shutil
import subprocess
import warnings

import diffusers
import onnx
import torch

from tests.consumers.test_consumers import PYTHON, ROOT
from tests.models import write_json


class _Calling(torch.nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs):
        return self.call(self.module, *inputs)


def export_graph(folder, module, call, inputs, outputs, **options):
    """`inputs` has an example for each name. Every axis is declared dynamic but the width of text states."""
    folder.mkdir(parents=True)
    axes = {
        name: {
            axis: f"{name}_{axis}" if axis else "batch"
            for axis in range(example.ndim)
            if (example.ndim, axis) != (3, 2)
        }
        for name, example in inputs.items()
    }
    torch.onnx.export(
        _Calling(module, call),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=outputs,
        **{"dynamic_axes": axes, "opset_version": 14, "dynamo": False} | options,
    )


def export_pipeline(source, folder):
    """No component configs, a scalar timestep, sampling inside the encoder, and sizes frozen by the trace."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(source)
    pipeline.text_encoder.set_attn_implementation("eager")
    latents, pixels = torch.randn(1, 4, 8, 8), torch.randn(1, 3, 64, 64)
    graphs = {
        "text_encoder": (
            pipeline.text_encoder,
            lambda module, ids: module(ids).to_tuple(),
            {"input_ids": torch.ones(1, 77, dtype=torch.int64)},
            ["last_hidden_state", "pooler_output"],
        ),
        "unet": (
            pipeline.unet,
            lambda module, *inputs: module(*inputs).sample,
            {
                "sample": latents,
                "timestep": torch.tensor(1.0),
                "encoder_hidden_states": torch.randn(1, 77, 32),
            },
            ["out_sample"],
        ),
        "vae_encoder": (
            pipeline.vae,
            lambda module, image: module.encode(image).latent_dist.sample(),
            {"sample": pixels},
            ["latent_sample"],
        ),
        "vae_decoder": (
            pipeline.vae,
            lambda module, latents: module.decode(latents).sample,
            {"latent_sample": latents},
            ["sample"],
        ),
        "safety_checker": (
            pipeline.safety_checker,
            lambda module, *inputs: module.forward_onnx(*inputs),
            {"clip_input": torch.randn(1, 3, 32, 32), "images": pixels.permute(0, 2, 3, 1)},
            ["out_images", "has_nsfw_concepts"],
        ),
    }
    with warnings.catch_warnings(action="ignore"):
        for name, graph in graphs.items():
            export_graph(folder / name, *graph)
    for name in ("scheduler", "tokenizer", "feature_extractor"):
        shutil.copytree(source / name, folder / name)
    index = json.loads((source / "model_index.json").read_text())
    del index["vae"]
    index |= {name: ["diffusers", "OnnxRuntimeModel"] for name in graphs}
    write_json(folder / "model_index.json", index | {"_class_name": "OnnxStableDiffusionPipeline"})
    return folder


def resave(path, change=lambda model: None, **options):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path, save_as_external_data=bool(options), **options)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def in_optimum(script, *arguments):
    """Run the script in the consumers' environment."""
    subprocess.run([ROOT / ".venv-consumers" / PYTHON, "-c", f"import sys\n{script}", *arguments], check=True)
