"""Each group measures publisher and its peer one after the other, and frees its disk space."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import PUBLISHER, Graph, Measure, Row, loads, measure, median, steps
from benchmarks.recipes import write_recipe
from publisher.artifact.disk import chunks_of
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
_PROMPT = "a lighthouse on a cliff at sunset"
_INTEL_PICTURE = (
    "import sys; from optimum.intel import OVDiffusionPipeline; "
    "OVDiffusionPipeline.from_pretrained(sys.argv[1])"
    "(prompt=sys.argv[2], height=512, width=512, num_inference_steps=4, guidance_scale=1.0)"
    ".images[0].save(sys.argv[3])"
)
_COPY_AND_HASH = 'cp -rL "$0" "$1" && find "$1" -type f -exec openssl sha256 {} +'
_VARIANTS = {
    "fp32-cpu": {"precision": "fp32"},
    "fp16-cuda": {"precision": "fp16", "target": "cuda"},
    "int8-cpu": {"precision": "int8"},
    "int4-cpu": {"precision": "fp32", "weights": "int4"},
}


def _in_file_cache(folder: Path) -> Path:
    """Read the folder once. Whichever rival came first would otherwise pay for the disk alone."""
    for file in filter(Path.is_file, folder.rglob("*")):
        for _ in chunks_of(file):
            pass
    return folder


@dataclass
class Suite:
    sd15: Path | None
    sdxl: Path | None
    klein: Path | None
    transformers: list[Path]
    peer: Path
    intel: Path
    work: Path
    recipes: list[Path]
    _exported: Measure | None = None
    _optimized: Measure | None = None

    def _clear(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.work / name, ignore_errors=True)

    def _recipe(self, source: Path) -> Path:
        return write_recipe(self.work, {"path": str(_in_file_cache(source))}, _VARIANTS)

    def _ours(self, *arguments: object, **environment: object) -> Measure:
        return measure(PUBLISHER, *arguments, PUBLISHER_CACHE=self.work / "cache", **environment)

    def _build(self, tag: str, check: str, source: Path | None = None, *, cold: bool = True) -> Measure:
        """Warm keeps only the templates, as for a checkpoint of a known architecture that was never seen."""
        areas = [area.name for area in self.work.glob("cache/*") if cold or area.name != "templates"]
        self._clear("ours", *(f"cache/{area}" for area in areas))
        recipe = self._recipe(source or self.sd15)
        return self._ours("build", recipe, "--variant", tag, "--check", check, "-o", self.work / "ours")

    def _export(self) -> Measure:
        self._exported = self._exported or measure(
            self.peer, "-c", _EXPORT, _in_file_cache(self.sd15), self.work / "optimum"
        )
        return self._exported

    def _optimize(self) -> Measure:
        folders = ("-i", self.work / "optimum", "-o", self.work / "optimized")
        self._optimized = self._optimized or self._export().then(
            measure(self.peer, "-m", _OPTIMIZE, *folders, "--float16")
        )
        return self._optimized

    def builds(self) -> Iterator[Row]:
        plain = "optimum without validation"
        yield Row(
            "cold fp32 build, no checks", self._build("fp32-cpu", "none"), self._export(), plain, "2.5x"
        )
        builds, copies = [], []
        for _ in range(5):
            builds.append(self._build("fp32-cpu", "none", cold=False))
            self._clear("ours")
            copies.append(measure("sh", "-c", _COPY_AND_HASH, self.sd15, self.work / "ours"))
        yield Row("known architecture, no checks", median(builds), self._export(), plain, "8x")
        floor = "`cp`, then `openssl sha256`"
        yield Row("known architecture, beside the disk", median(builds), median(copies), floor, "0.5x")
        self._clear("ours", "cache")
        api = measure(
            sys.executable,
            "-c",
            _API_BUILD,
            self._recipe(self.sd15),
            self.work / "ours",
            PUBLISHER_CACHE=self.work / "cache",
        )
        yield Row("cold fp32 build from Python, no checks", api, self._export(), plain, "2.5x")

    def checked(self) -> Iterator[Row]:
        command = (
            "export",
            "onnx",
            "-m",
            _in_file_cache(self.sd15),
            "--task",
            "text-to-image",
            self.work / "validated",
        )
        peer = measure(self.peer.with_name("optimum-cli"), *command)
        self._clear("validated")
        yield Row(
            "cold fp32 build, default checks",
            self._build("fp32-cpu", "quick"),
            peer,
            "`optimum-cli export onnx`",
            "3x",
        )

    def fp16(self) -> Iterator[Row]:
        peer, against = self._optimize(), "optimum, then `optimize_pipeline --float16`"
        yield Row("cold fp16-cuda build, no checks", self._build("fp16-cuda", "none"), peer, against, "6x")
        if self.sdxl:
            yield Row(
                "SDXL: cold fp16-cuda build, no checks",
                self._build("fp16-cuda", "none", self.sdxl),
                goal="90 s, 2 GB",
            )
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
            "2x",
        )
        folder = self.work / "registry"
        self._ours("publish", *recipe, "--to", folder)
        for command in (("--help",), ("list", "--from", folder), ("plan", *recipe, "--to", folder)):
            yield Row(f"`{command[0]}`", median([self._ours(*command) for _ in range(5)]), goal="0.4 s")
        self._clear("registry")

    def cpu(self) -> Iterator[Row]:
        self._export()
        yield Row("cold int8 build, default checks", self._build("int8-cpu", "quick"))
        quantized = (self.work / "ours/int8-cpu").rename(self.work / "int8")
        self._build("fp32-cpu", "none")
        folders, against = (self.work / "ours/fp32-cpu", self.work / "optimum"), "optimum's fp32 export"
        for component, name in (
            ("unet", "UNet"),
            ("vae_decoder", "VAE decoder"),
            ("vae_encoder", "VAE encoder"),
        ):
            pair = [Graph(folder, component) for folder in folders]
            yield Row(f"fp32 {name} on the CPU: session load", *loads(*pair), against, "1x")
            ours, peer, *int8 = steps(*pair, *([Graph(quantized, component)] if component == "unet" else []))
            yield Row(f"fp32 {name} on the CPU: step", ours, peer, against, "1x")
            if int8:
                yield Row("int8 UNet on the CPU: step", *int8, peer, against, "2x")
        self._clear("int8")

    def cuda(self) -> Iterator[Row]:
        if not shutil.which("nvidia-smi"):
            print("There is no NVIDIA GPU here, so the CUDA rows are left out.", file=sys.stderr)
            return
        self._optimize()
        self._build("fp16-cuda", "none")
        ours, peer = self.work / "ours/fp16-cuda", self.work / "optimized"
        for component, name, mode, goal in (
            ("unet", "UNet", "bound", "2x"),
            ("unet", "UNet", "captured", "1.2x"),
            ("vae_decoder", "VAE decoder", "bound", ""),
        ):
            pair = steps(Graph(ours, component, "captured"), Graph(peer, component, mode))
            against = f"`optimize_pipeline`, {'I/O binding' if mode == 'bound' else 'CUDA graph'}"
            yield Row(f"fp16 {name} on CUDA: step", *pair, against, goal)
        if self.sdxl:
            self._build("fp16-cuda", "none", self.sdxl)
            for component, name in (("unet", "UNet"), ("vae_decoder", "VAE decoder")):
                yield Row(
                    f"SDXL: fp16 {name} on CUDA: step", *steps(Graph(ours, component, "captured", 1024))
                )

    def _picture(self, artifact: Path, *arguments: object) -> Measure:
        picture = self.work / "picture.png"
        picture.unlink(missing_ok=True)
        return self._ours(
            "generate",
            _in_file_cache(artifact),
            "--prompt",
            _PROMPT,
            "--size",
            "512x512",
            "-o",
            picture,
            *arguments,
        )

    def four_bits(self) -> Iterator[Row]:
        if not self.klein:
            return
        theirs, against = self.work / "intel", "optimum-intel, int4"
        export = ("export", "openvino", "--task", "text-to-image", "--weight-format", "int4")
        peer = measure(self.intel.with_name("optimum-cli"), *export, "-m", _in_file_cache(self.klein), theirs)
        yield Row(
            "klein: cold int4 build, no checks",
            self._build("int4-cpu", "none", self.klein),
            peer,
            against,
            "3x, 3 GB",
        )
        peer = measure(
            self.intel, "-c", _INTEL_PICTURE, _in_file_cache(theirs), _PROMPT, self.work / "theirs.png"
        )
        yield Row(
            "klein: a 512x512 picture in int4",
            self._picture(self.work / "ours/int4-cpu"),
            peer,
            against,
            "2x, 6 GB",
        )
        self._clear("intel", "ours")

    def published(self) -> Iterator[Row]:
        """Each model from its source to a picture, with no more than two copies on the disk."""
        for source in self.transformers:
            name, registry = source.name, self.work / "registry"
            yield Row(
                f"{name}: cold int4 build, no checks", self._build("int4-cpu", "none", source), goal="3 GB"
            )
            self._clear("ours", "cache")
            publishing = (
                "publish",
                self._recipe(source),
                "--variant",
                "int4-cpu",
                "--to",
                registry,
                "--free-disk",
            )
            yield Row(f"{name}: cold int4 `publish`, default checks", self._ours(*publishing), goal="8 GB")
            yield Row(
                f"{name}: `pull`",
                self._ours("pull", "bench:int4-cpu", "--from", registry, "-o", self.work / "ours"),
            )
            self._clear("registry", "cache")
            yield Row(
                f"{name}: `generate`, 2 steps at 512x512", self._picture(self.work / "ours", "--steps", 2)
            )
        self._clear("ours")

    def others(self) -> Iterator[Row]:
        for recipe in self.recipes:
            self._clear("ours", "cache")
            built = self._ours("build", recipe, "--check", "none", "-o", self.work / "ours")
            yield Row(f"{recipe.stem}: cold build, no checks", built)
        self._clear("ours", "cache")


SD15_GROUPS = ("builds", "checked", "fp16", "registry", "cpu", "cuda")
GROUPS = (*SD15_GROUPS, "four_bits", "published", "others")
