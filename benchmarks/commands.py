"""Every command and Python entry point on one model, in the order of a model's life."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import PUBLISHER, Measure, measure
from benchmarks.recipes import write_recipe

_REFERENCE = "bench:v"


def time_commands(source: Path, work: Path) -> Iterator[tuple[str, Measure]]:
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        yield from _time_commands(source, Path(temporary))


def _time_commands(source: Path, work: Path) -> Iterator[tuple[str, Measure]]:
    location, registry, out = {"path": str(source)}, work / "registry", work / "out"

    def command(name: str, *arguments: object, label: str = "") -> tuple[str, Measure]:
        result = measure(PUBLISHER, *name.split(), *arguments, PUBLISHER_CACHE=work / "cache")
        return f"`{name}`{label}", result

    def call(name: str, argument: object, label: str = "", **options: object) -> tuple[str, Measure]:
        texts = {option: str(value) for option, value in options.items()}
        script = f"import publisher; publisher.{name}({str(argument)!r}, **{texts})"
        return f"`publisher.{name}`{label}", measure(
            sys.executable, "-c", script, PUBLISHER_CACHE=work / "cache"
        )

    yield command("init", source, "-o", "-")
    recipe = write_recipe(work, location, {"v": {"precision": "fp32"}})
    yield command("publish", recipe, "--to", registry, label=", cold")
    yield command("publish", recipe, "--to", registry, label=", unchanged")
    write_recipe(work, location, {"v": {"precision": "fp32", "opset": 18}})
    yield call("publish", recipe, ", another opset", to=registry)
    yield command("clean cache", "--yes")
    yield command("plan", recipe, "--to", registry)
    yield command("overview", recipe, "--to", registry)
    yield command("list", "--from", registry)
    for name in ("show", "diff", "rollback", "verify"):
        yield command(name, _REFERENCE, "--from", registry)
    yield command("copy", _REFERENCE, "--from", registry, "--to", work / "mirror")
    shutil.rmtree(work / "mirror")
    yield command("pull", _REFERENCE, "--from", registry, "-o", out)
    yield call("pull", _REFERENCE, ", up to date", source=registry, output=out)
    yield command("inspect", out)
    if (out / "unet").exists():
        yield call("load_pipeline", out)
        picture = ("--prompt", "a fox", "--size", "256x256", "--steps", 2, "-o", work / "fox.png")
        yield command("generate", out, *picture, label=", 2 steps at 256x256")
    yield command("clean releases", "--from", registry, "--keep", 1, "--yes")
