"""The groups that draw pictures on the CPU."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench, in_file_cache
from benchmarks.measuring import Graph, Measure, Row, loads, measure, steps

_ERROR = (
    "import sys, numpy; from publisher.checks.gate import relative_error; "
    "print(relative_error(*map(numpy.load, sys.argv[1:])))"
)
_PROMPT = "a lighthouse on a cliff at sunset"
_INTEL_PICTURE = (
    "import sys; from optimum.intel import OVDiffusionPipeline; "
    "folder, prompt, steps, guidance, file = sys.argv[1:]; "
    "OVDiffusionPipeline.from_pretrained(folder)(prompt=prompt, height=512, width=512, "
    "num_inference_steps=int(steps), guidance_scale=float(guidance)).images[0].save(file)"
)


def _relative_error(actual: Path, expected: Path) -> float:
    """In a process of its own: each command's peak memory starts from this one's size."""
    output = subprocess.run([sys.executable, "-c", _ERROR, actual, expected], capture_output=True, check=True)
    return float(output.stdout)


class PictureGroups(Bench):
    def _picture(self, artifact: Path, *arguments: object) -> Measure:
        picture = self.work / "picture.png"
        picture.unlink(missing_ok=True)
        return self._ours(
            "generate",
            in_file_cache(artifact),
            "--prompt",
            _PROMPT,
            "--size",
            "512x512",
            "-o",
            picture,
            *arguments,
        )

    def _intel_picture(self, folder: Path, count: int, guidance: float) -> Measure:
        settings = (_PROMPT, count, guidance, self.work / "theirs.png")
        return measure(self.intel, "-c", _INTEL_PICTURE, in_file_cache(folder), *settings)

    def pictures(self) -> Iterator[Row]:
        """Beside what people with a CPU would otherwise use: optimum-intel, and NNCF for int8."""
        theirs, quantized = self.work / "intel", self.work / "nncf"
        command = ("export", "openvino", "--task", "text-to-image", "--weight-format", "fp16", "-m")
        export = measure(self.intel.with_name("optimum-cli"), *command, in_file_cache(self.sd15), theirs)
        nncf = export.then(measure(self.intel, Path(__file__).with_name("nncf_unet.py"), theirs, quantized))
        peers = {"none": (export, "optimum-intel"), "quick": (nncf, "optimum-intel, then NNCF; unchecked")}
        ours = {}
        for tag, check in (("fp16-ir", "none"), ("int8-cpu", "quick"), ("int8-ir", "quick")):
            checks = "no checks" if check == "none" else "default checks"
            yield Row(f"cold {tag} build, {checks}", self._build(tag, check), *peers[check])
            ours[tag] = (self.work / "ours" / tag).rename(self.work / tag)

        against = "optimum-intel's fp16 IR"
        pair = Graph(ours["fp16-ir"], "unet", "intel"), Graph(theirs, "unet", "intel")
        yield Row("fp16-ir UNet: load", *loads(*pair), against, "1x")
        exact = self.work / "exact.npy"
        yield Row(
            "fp16-ir UNet: step", *steps(replace(pair[0], mode="ir", result=exact), pair[1], count=3), against
        )
        rivals = {"int8-cpu": "cpu", "int8-ir": "ir", "nncf": "intel"}
        graphs = [
            Graph(self.work / name, "unet", mode, result=self.work / f"{name}.npy")
            for name, mode in rivals.items()
        ]
        *times, peer = steps(*graphs, count=3)
        *errors, peer_error = (_relative_error(graph.result, exact) for graph in graphs)
        for tag, time, error in zip(rivals, times, errors, strict=False):
            yield Row(
                f"{tag} UNet: step, error {error:.1e}", time, peer, f"NNCF, error {peer_error:.1e}", "1.15x"
            )

        peer = self._intel_picture(theirs, 20, 7.5)
        for tag in ("int8-cpu", "int8-ir"):
            picture = self._picture(ours[tag], "--steps", 20, "--guidance", 7.5)
            yield Row(f"{tag}: a 512x512 picture in 20 steps", picture, peer, against, "2x")
        self._clear("intel", "nncf", *ours)

    def four_bits(self) -> Iterator[Row]:
        if not self.klein:
            return
        theirs, against = self.work / "intel", "optimum-intel, int4"
        export = ("export", "openvino", "--task", "text-to-image", "--weight-format", "int4")
        peer = measure(self.intel.with_name("optimum-cli"), *export, "-m", in_file_cache(self.klein), theirs)
        yield Row(
            "klein: cold int4 build, no checks",
            self._build("int4-cpu", "none", self.klein),
            peer,
            against,
            "3x, 3 GB",
        )
        peer = self._intel_picture(theirs, 4, 1)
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
