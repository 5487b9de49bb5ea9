"""What all the groups have: the sources, the peers, a folder to work in, and our own builds."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import PUBLISHER, Measure, measure
from benchmarks.recipes import write_recipe
from publisher.artifact.disk import chunks_of

COPY_AND_HASH = 'cp -rL "$0" "$1" && find "$1" -type f -exec openssl sha256 {} +'
FLOOR = "`cp`, then `openssl sha256`"
_VARIANTS = {
    "fp32-cpu": {"precision": "fp32"},
    "fp16-cuda": {"precision": "fp16", "target": "cuda"},
    "int8-cpu": {"precision": "int8"},
    "int8-ir": {"precision": "int8", "target": "openvino", "format": "openvino"},
    "fp16-ir": {"precision": "fp16", "target": "openvino", "format": "openvino"},
    "int4-cpu": {"precision": "fp32", "weights": "int4"},
}


def in_file_cache(folder: Path) -> Path:
    """Read the folder once. Whichever rival came first would otherwise pay for the disk alone."""
    for file in filter(Path.is_file, folder.rglob("*")):
        for _ in chunks_of(file):
            pass
    return folder


@dataclass
class Bench:
    sd15: Path | None
    sdxl: Path | None
    klein: Path | None
    transformers: list[Path]
    peer: Path
    intel: Path
    work: Path
    recipes: list[Path]

    def _clear(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.work / name, ignore_errors=True)

    def _recipe(self, source: Path) -> Path:
        return write_recipe(self.work, {"path": str(in_file_cache(source))}, _VARIANTS)

    def _ours(self, *arguments: object, **environment: object) -> Measure:
        return measure(PUBLISHER, *arguments, PUBLISHER_CACHE=self.work / "cache", **environment)

    def _build(self, tag: str, check: str, source: Path | None = None, *, cold: bool = True) -> Measure:
        """Warm keeps only the templates, as for a checkpoint of a known architecture that was never seen."""
        areas = [area.name for area in self.work.glob("cache/*") if cold or area.name != "templates"]
        self._clear("ours", *(f"cache/{area}" for area in areas))
        recipe = self._recipe(source or self.sd15)
        return self._ours("build", recipe, "--variant", tag, "--check", check, "-o", self.work / "ours")
