"""Every command and Python entry point on one model, in the order of a model's life."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml
from PIL import Image

from benchmarks.measuring import PUBLISHER, Measure, measure
from benchmarks.recipes import write_recipe

_REFERENCE = "bench:v"


def time_commands(model: Path, work: Path, check: str) -> Iterator[tuple[str, Measure]]:
    """`model` is a folder, which is built in fp32, or a recipe with absolute paths and a variant `v`."""
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        yield from _time_commands(model, Path(temporary), check)


def _time_commands(model: Path, work: Path, check: str) -> Iterator[tuple[str, Measure]]:
    plain = {"source": {"path": str(model)}, "variants": {"v": {"precision": "fp32"}}}
    fields = plain if model.is_dir() else yaml.safe_load(model.read_bytes())
    registry, out, checks = work / "registry", work / "out", ("--check", check)

    def command(name: str, *arguments: object, label: str = "") -> tuple[str, Measure]:
        result = measure(PUBLISHER, *name.split(), *arguments, PUBLISHER_CACHE=work / "cache")
        return f"`{name}`{label}", result

    def call(name: str, argument: object, label: str = "", **options: object) -> tuple[str, Measure]:
        texts = {option: str(value) for option, value in options.items()}
        script = f"import publisher; publisher.{name}({str(argument)!r}, **{texts})"
        return f"`publisher.{name}`{label}", measure(
            sys.executable, "-c", script, PUBLISHER_CACHE=work / "cache"
        )

    yield command("init", fields["source"]["path"], "-o", "-")
    recipe = write_recipe(work, **fields)
    yield command("publish", recipe, "--to", registry, *checks, label=", cold")
    yield command("publish", recipe, "--to", registry, *checks, label=", unchanged")
    fields["variants"]["v"]["opset"] = 18
    yield call("publish", write_recipe(work, **fields), ", another opset", to=registry, check=check)
    yield command(
        "publish",
        write_recipe(work, **fields, card={"text": "New."}),
        "--to",
        registry,
        *checks,
        label=", new text",
    )
    yield command("clean cache", "--yes")
    yield command("plan", recipe, "--to", registry, *checks)
    yield command("overview", recipe, "--to", registry)
    yield command("list", "--from", registry)
    for name in ("show", "diff", "rollback", "verify"):
        yield command(name, _REFERENCE, "--from", registry)
    yield command("copy", _REFERENCE, "--from", registry, "--to", work / "mirror")
    shutil.rmtree(work / "mirror")
    yield command("pull", _REFERENCE, "--from", registry, "-o", out)
    yield call("pull", _REFERENCE, ", up to date", source=registry, output=out)
    yield command("inspect", out)
    if (out / "model_index.json").exists():
        yield call("load_pipeline", out)
        Image.new("RGB", (256, 256)).save(work / "edges.png")
        picture = ["--prompt", "a fox", "--size", "256x256", "--steps", 2, "-o", work / "fox.png"]
        picture += [f"--control={name}={work / 'edges.png'}" for name in fields.get("controlnets", ())]
        yield command("generate", out, *picture, label=", 2 steps at 256x256")
    yield command("clean releases", "--from", registry, "--keep", 1, "--yes")
    yield command("retire", _REFERENCE, "--from", registry, "--yes")
