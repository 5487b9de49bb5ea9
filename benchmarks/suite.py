"""Each group measures publisher and its peer one after the other, and frees its disk space."""

import json
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import Measure, Row, measure, median, run
from tests.hub import Hub

_EXPORT = (
    "import sys; from optimum.exporters.onnx import main_export; "
    "main_export(*sys.argv[1:], task='text-to-image', do_validation=False)"
)
_OPTIMIZE = "onnxruntime.transformers.models.stable_diffusion.optimize_pipeline"
_API_BUILD = "import sys, publisher; publisher.build(*sys.argv[1:], variants=['fp32-cpu'], check='none')"
_SNAPSHOT = (
    "import sys; from huggingface_hub import snapshot_download; "
    "snapshot_download('acme/bench', revision='fp32-cpu', local_dir=sys.argv[1])"
)
_COPY_AND_HASH = 'cp -rL "$0" "$1" && find "$1" -type f -exec openssl sha256 {} +'
_VARIANTS = {
    "fp32-cpu": {"precision": "fp32"},
    "fp16-cuda": {"precision": "fp16", "target": "cuda"},
    "int8-cpu": {"precision": "int8"},
}
PUBLISHER = Path(sys.executable).with_name("publisher")


@dataclass
class Suite:
    sd15: Path
    sdxl: Path | None
    peer: Path
    work: Path
    recipes: list[Path]
    _exported: Measure | None = None

    def _clear(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.work / name, ignore_errors=True)

    def _recipe(self, source: Path) -> Path:
        recipe = {"name": "bench", "license": "mit", "source": {"path": str(source)}, "variants": _VARIANTS}
        (self.work / "recipe.yaml").write_text(json.dumps(recipe))
        return self.work / "recipe.yaml"

    def _ours(self, *arguments: object, **environment: object) -> Measure:
        return measure(PUBLISHER, *arguments, PUBLISHER_CACHE=self.work / "cache", **environment)

    def _build(self, tag: str, check: str, source: Path | None = None, *, cold: bool = True) -> Measure:
        """Warm keeps only the templates, as for a checkpoint of a known architecture that was never seen."""
        areas = [area.name for area in self.work.glob("cache/*") if cold or area.name != "templates"]
        self._clear("ours", *(f"cache/{area}" for area in areas))
        recipe = self._recipe(source or self.sd15)
        return self._ours("build", recipe, "--variant", tag, "--check", check, "-o", self.work / "ours")

    def _export(self) -> Measure:
        self._exported = self._exported or measure(self.peer, "-c", _EXPORT, self.sd15, self.work / "optimum")
        return self._exported

    def builds(self) -> Iterator[Row]:
        plain = "optimum without validation"
        yield Row("cold fp32 build, no checks", self._build("fp32-cpu", "none"), self._export(), plain)
        warm = median([self._build("fp32-cpu", "none", cold=False) for _ in range(3)])
        yield Row("known architecture, no checks", warm, self._export(), plain)
        self._clear("ours", "cache")
        floor = measure("sh", "-c", _COPY_AND_HASH, self.sd15, self.work / "ours")
        yield Row("known architecture, beside the disk", warm, floor, "`cp`, then `openssl sha256`")
        self._clear("ours")
        api = measure(
            sys.executable,
            "-c",
            _API_BUILD,
            self._recipe(self.sd15),
            self.work / "ours",
            PUBLISHER_CACHE=self.work / "cache",
        )
        yield Row("cold fp32 build from Python, no checks", api, self._export(), plain)

    def checked(self) -> Iterator[Row]:
        command = ("export", "onnx", "-m", self.sd15, "--task", "text-to-image", self.work / "validated")
        peer = measure(self.peer.with_name("optimum-cli"), *command)
        self._clear("validated")
        yield Row(
            "cold fp32 build, default checks",
            self._build("fp32-cpu", "quick"),
            peer,
            "`optimum-cli export onnx`",
        )

    def fp16(self) -> Iterator[Row]:
        folders = ("-i", self.work / "optimum", "-o", self.work / "optimized")
        peer = self._export().then(measure(self.peer, "-m", _OPTIMIZE, *folders, "--float16"))
        self._clear("optimized")
        against = "optimum, then `optimize_pipeline --float16`"
        yield Row("cold fp16-cuda build, no checks", self._build("fp16-cuda", "none"), peer, against)
        if self.sdxl:
            yield Row("SDXL: cold fp16-cuda build, no checks", self._build("fp16-cuda", "none", self.sdxl))
            for command in ("inspect", "verify"):
                yield Row(f"SDXL: `{command}`", self._ours(command, self.work / "ours/fp16-cuda"))

    def registry(self) -> Iterator[Row]:
        self._clear("ours", "cache")
        recipe = (self._recipe(self.sd15), "--variant", "fp32-cpu", "--check", "none")
        (self.work / "hub").mkdir()
        with Hub(self.work / "hub", 0) as hub:
            self._ours("publish", *recipe, "--to", "hf://acme", **hub.environment)
            pulls, snapshots, folder = [], [], self.work / "ours"
            for _ in range(3):
                self._clear("ours")
                pulls.append(self._ours("pull", "acme/bench:fp32-cpu", "-o", folder, **hub.environment))
                self._clear("ours")
                download = measure(sys.executable, "-c", _SNAPSHOT, folder, **hub.environment)
                snapshots.append(
                    download.then(measure("sh", "-c", 'cd "$0" && sha256sum -c SHA256SUMS', folder))
                )
        self._clear("hub", "ours")
        yield Row(
            "verified pull over loopback",
            median(pulls),
            median(snapshots),
            "`snapshot_download`, then `sha256sum -c`",
        )
        folder = self.work / "registry"
        self._ours("publish", *recipe, "--to", folder)
        for command in (("--help",), ("list", "--from", folder), ("plan", *recipe, "--to", folder)):
            yield Row(f"`{command[0]}`", median([self._ours(*command) for _ in range(5)]))
        self._clear("registry")

    def _step(self, model: Path, batch: int) -> list[Measure]:
        whole, printed = run(sys.executable, "-m", "benchmarks.step", model, batch, ORT_DISABLE_TELEMETRY=1)
        return [Measure(seconds, whole.gigabytes) for seconds in json.loads(printed)]

    def steps(self) -> Iterator[Row]:
        self._export()
        self._build("fp32-cpu", "none")
        against, peers = "optimum's fp32 export", {}
        for component, name, batch in (("unet", "UNet", 2), ("vae_decoder", "VAE decoder", 1)):
            ours = self._step(self.work / "ours/fp32-cpu" / component / "model.onnx", batch)
            peers[component] = self._step(self.work / "optimum" / component / "model.onnx", batch)
            for what, pair in zip(
                ("session load", "step"), zip(ours, peers[component], strict=True), strict=True
            ):
                yield Row(f"fp32 {name} on the CPU: {what}", *pair, against)
        yield Row("cold int8 build, default checks", self._build("int8-cpu", "quick"))
        quantized = self._step(self.work / "ours/int8-cpu/unet/model.onnx", 2)
        yield Row("int8 UNet on the CPU: step", quantized[1], peers["unet"][1], against)

    def others(self) -> Iterator[Row]:
        for recipe in self.recipes:
            self._clear("ours", "cache")
            built = self._ours("build", recipe, "--check", "none", "-o", self.work / "ours")
            yield Row(f"{recipe.stem}: cold build, no checks", built)


GROUPS = ("builds", "checked", "fp16", "registry", "steps", "others")
