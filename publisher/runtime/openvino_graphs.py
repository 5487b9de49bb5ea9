"""One graph of OpenVINO IR as a function from arrays to arrays."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from publisher.arrays import Arrays
from publisher.errors import require_extra
from publisher.runtime.sessions import ProviderError

# The place in an IR's `rt_info` that marks a graph which was checked for arithmetic in bf16.
ASKS_FOR_BF16 = ("publisher", "bf16")


def import_openvino() -> Any:
    require_extra("openvino", "openvino")
    import openvino

    return openvino


@functools.cache
def openvino_core() -> Any:
    """One for the whole process.

    A core's CPU plugin gives its thread a stack for signals. Collected in another thread, it frees that stack
    while it is still set, and the next Ctrl-C is a segmentation fault.
    """
    return import_openvino().Core()


def cpu_has_bf16() -> bool:
    return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def usual_device(devices: Sequence[str]) -> str:
    """A GPU if there is one. An NPU is used only when asked for: it computes all in fp16."""
    return next((name for name in devices if name.startswith("GPU")), "CPU")


def read_ir(xml: Path, weights: Path | None = None) -> Any:
    """An `openvino.Model`, whose weights are mapped."""
    weights = weights or xml.with_suffix(".bin")
    try:
        return openvino_core().read_model(xml, weights)
    except RuntimeError as error:
        raise ProviderError(f"OpenVINO cannot read {weights.with_suffix('.xml')}: {error}") from error


class OpenVinoGraph:
    """OpenVINO IR on `device`.

    `changed` is an `openvino.Model` to run in place of the file's. A GPU computes in fp16, unless `in_fp32`.
    `shapes` fixes those of the inputs, and `engines` is a folder in which to keep what is compiled.
    """

    def __init__(
        self,
        model: Path,
        *,
        device: str = "CPU",
        profile: bool = False,
        changed: Any = None,
        in_fp32: bool = False,
        shapes: Mapping[str, Sequence[int]] | None = None,
        engines: Path | None = None,
    ) -> None:
        self.model, self.device = model, device
        config: dict[str, Any] = {"PERF_COUNT": profile} | ({"CACHE_DIR": str(engines)} if engines else {})
        read = read_ir(model) if changed is None else changed
        # Left alone, recent CPUs compute every graph in bf16, which changes the picture.
        if device == "CPU" or (in_fp32 and device.startswith("GPU")):
            in_bf16 = device == "CPU" and read.has_rt_info(list(ASKS_FOR_BF16)) and cpu_has_bf16()
            config["INFERENCE_PRECISION_HINT"] = "bf16" if in_bf16 else "f32"
        try:
            if shapes:
                read.reshape({name: list(shape) for name, shape in shapes.items()})
            compiled = openvino_core().compile_model(read, device, config)
        except RuntimeError as error:
            raise ProviderError(f"OpenVINO cannot load {model} on {device}: {error}") from error
        self.request = compiled.create_infer_request()
        self._output_names = [output.get_names() for output in compiled.outputs]
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        """An output that has several names comes under each of them."""
        try:
            with self._lock:
                arrays = self.request.infer(dict(inputs)).to_tuple()
        except RuntimeError as error:
            raise ProviderError(f"{self.model} failed to run: {error}") from error
        return {
            name: array for names, array in zip(self._output_names, arrays, strict=True) for name in names
        }
