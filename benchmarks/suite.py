"""Each group measures publisher and its peer one after the other, and frees its disk space."""

import shutil
import sys
from collections.abc import Iterator

from benchmarks.bench import COPY_AND_HASH, FLOOR, in_file_cache
from benchmarks.measuring import Graph, Measure, Row, loads, measure, median, steps
from benchmarks.pictures import PictureGroups
from benchmarks.transfers import TransferGroups

_EXPORT = (
    "import sys; from optimum.exporters.onnx import main_export; "
    "main_export(*sys.argv[1:], task='text-to-image', do_validation=False)"
)
_OPTIMIZE = "onnxruntime.transformers.models.stable_diffusion.optimize_pipeline"
_API_BUILD = "import sys, publisher; publisher.build(*sys.argv[1:], variants=['fp32-cpu'], check='none')"


class Suite(PictureGroups, TransferGroups):
    _exported: Measure | None = None
    _optimized: Measure | None = None

    def _export(self) -> Measure:
        self._exported = self._exported or measure(
            self.peer, "-c", _EXPORT, in_file_cache(self.sd15), self.work / "optimum"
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
            copies.append(measure("sh", "-c", COPY_AND_HASH, self.sd15, self.work / "ours"))
        yield Row("known architecture, no checks", median(builds), self._export(), plain, "8x")
        yield Row("known architecture, beside the disk", median(builds), median(copies), FLOOR, "0.5x")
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
            in_file_cache(self.sd15),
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

    def cpu(self) -> Iterator[Row]:
        self._export()
        self._build("int8-cpu", "none")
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

    def others(self) -> Iterator[Row]:
        for recipe in self.recipes:
            self._clear("ours", "cache")
            built = self._ours("build", recipe, "--check", "none", "-o", self.work / "ours")
            yield Row(f"{recipe.stem}: cold build, no checks", built)
        self._clear("ours", "cache")


SD15_GROUPS = ("builds", "checked", "fp16", "registry", "transfers", "cpu", "pictures", "cuda")
GROUPS = (*SD15_GROUPS, "four_bits", "published", "others")
