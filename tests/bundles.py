"""Small made-up bundles, for tests in which a real build is not the point."""

import random

from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.manifest import ComponentRecord, Lineage, Manifest, Origin
from publisher.artifact.replacement import replacing, write_artifact
from publisher.recipe.spec import Variant

COMPONENTS = ("text_encoder", "unet", "vae_decoder")
WEIGHTS_SIZE = 50_000


def field(number, data):
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


def graph_reading(location, name="weight"):
    """The smallest ONNX file with a tensor in external data."""
    entry = field(1, b"location") + field(2, location.encode())
    return field(7, field(5, field(8, name.encode()) + field(13, entry)))


def make_contents(seeds, size=WEIGHTS_SIZE):
    """A component's files depend on its name and its seed alone."""
    contents = {"model_index.json": b'{"_class_name": "StableDiffusionPipeline"}', "tokenizer/empty.txt": b""}
    for component, seed in seeds.items():
        contents[f"{component}/model.onnx"] = graph_reading("weights.pb", component)
        contents[f"{component}/weights.pb"] = random.Random(f"{component} {seed}").randbytes(size)
        contents[f"{component}/config.json"] = b"{}"
    return contents


def make_bundle(seed=0, *, contents=None, folder=None, **fields):
    """`seed` changes the UNet's weights. With `folder`, weights are files in it, as in a real build."""
    contents = dict(contents or make_contents(dict.fromkeys(COMPONENTS, 0) | {"unet": seed}))
    files = {path: entry_of(data) for path, data in contents.items()}
    graphs = [path.split("/")[0] for path in contents if path.endswith("/model.onnx")]
    for path in contents if folder else ():
        if path.endswith(".pb"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / files[path].xxh3).write_bytes(contents[path])
            contents[path] = folder / files[path].xxh3
    defaults = {
        "name": "demo",
        "tag": "fp32-cpu",
        "license": "mit",
        "digest": digest_of(files),
        "build_key": f"key-{seed}",
        "family": "sd15",
        "pipeline": "StableDiffusionPipeline",
        "variant": Variant(),
        "lineage": Lineage(source=Origin(kind="path", name="demo", fingerprint="0")),
        "tools": {"publisher": "0.1.0"},
        "check": "none",
        "minimum_onnxruntime": "1.16",
        "components": {name: ComponentRecord(precision="fp32", inputs=(), outputs=()) for name in graphs},
        "files": files,
    }
    return Bundle(Manifest(**defaults | fields), contents)


def save(bundle, folder):
    with replacing(folder, bundle.manifest.name) as stage:
        write_artifact(bundle, "card", stage)


def read_tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
