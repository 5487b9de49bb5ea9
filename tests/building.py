"""Builds through the public API, and reads the results without the project's own code."""

import json
import shutil

import onnx
import onnxruntime
import yaml
from safetensors.numpy import load_file, save_file

import publisher
from publisher.targets.providers import TARGETS

# These two have the graphs of `generic` and `tensorrt`, and tests of their own on the real providers.
TARGETS_WITH_OWN_GRAPHS = [name for name in TARGETS if name not in ("windowsml", "tensorrt-rtx")]


def write_recipe(folder, source, variants, **fields):
    recipe = folder / "recipe.yaml"
    source = source if isinstance(source, dict) else {"path": str(source)}
    document = {"name": "tiny", "license": "mit", "source": source, "variants": variants}
    recipe.write_text(yaml.safe_dump(document | fields), encoding="utf-8")
    return recipe


def build(folder, source, variant=None, *, check="quick", rebuild=False, **fields):
    """One variant's artifact folder."""
    folder.mkdir(exist_ok=True)
    recipe = write_recipe(folder, source, {"v": variant or {"precision": "fp32"}}, **fields)
    return publisher.build(recipe, folder / "out", check=check, rebuild=rebuild)["v"]


def manifest_of(artifact):
    return json.loads((artifact / "manifest.json").read_text("utf-8"))


def graph_of(artifact, component):
    return onnx.load(artifact / component / "model.onnx", load_external_data=False)


def run(artifact, component, **inputs):
    session = onnxruntime.InferenceSession(
        artifact / component / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return dict(
        zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def changed_copy(source, folder, file, change):
    """A copy of a model in which `change` has edited the tensors of one file."""
    shutil.copytree(source, folder)
    tensors = {name: array.copy() for name, array in load_file(source / file).items()}
    change(tensors)
    save_file(tensors, folder / file, metadata={"format": "pt"})
    return folder
