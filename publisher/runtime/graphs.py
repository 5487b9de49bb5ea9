"""One ONNX graph as a function from arrays to arrays. Nothing here needs torch."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher.arrays import Arrays
from publisher.runtime.sessions import CUDA_PROVIDER, ProviderError, import_onnxruntime, open_session
from publisher.targets.target import Target

# Takes inputs of the graph's own types and returns new arrays, in the graph's order.
Graph = Callable[[Mapping[str, NDArray[Any]]], Arrays]

# Each captured shape keeps its buffers for good, so a server that sees many shapes must stop capturing.
MAX_CAPTURED_SHAPES = 8
_NO_CAPTURE = -1


class OnnxGraph:
    """A session that takes and returns host memory. `profile` is the prefix of a trace file to write.

    `changed` is a serialized graph to run in place of the file's, over the same external data.
    """

    def __init__(
        self,
        model: Path,
        target: Target,
        *,
        profile: Path | None = None,
        provider_options: Mapping[str, str] | None = None,
        options: Any = None,
        changed: bytes | None = None,
    ) -> None:
        options = options or import_onnxruntime(target.package).SessionOptions()
        if changed:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(model.parent)
            )
        # Failures come back as exceptions, which onnxruntime would log as well.
        options.log_severity_level = 4
        if profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile)
        self.model = model
        self.session = open_session(changed or model, target, options, provider_options)
        self.output_names = [output.name for output in self.session.get_outputs()]
        # DirectML allows one run at a time, and bound buffers are shared between calls.
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        try:
            with self._lock:
                return dict(zip(self.output_names, self._run(inputs), strict=True))
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise ProviderError(f"{self.model} failed to run: {error}") from error

    def _run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self.session.run(None, dict(inputs)))


@dataclass(frozen=True)
class _Bound:
    """Device buffers at fixed addresses, for one set of input shapes."""

    binding: Any
    inputs: dict[str, Any]
    outputs: list[Any]
    options: Any


class CudaGraph(OnnxGraph):
    """I/O binding on the GPU, with one CUDA graph for each set of input shapes that comes a second time.

    A graph that is called once, such as the VAE's, is not worth the warm-up runs of a capture.
    `capturing` is false where the graph has nodes on the CPU, which rule CUDA graphs out.
    """

    def __init__(
        self,
        model: Path,
        target: Target,
        *,
        profile: Path | None = None,
        capture: bool = True,
        changed: bytes | None = None,
    ) -> None:
        # A replay has no operators to time.
        self.capturing = capture and profile is None
        try:
            settings = {"enable_cuda_graph": str(int(self.capturing))}
            super().__init__(model, target, profile=profile, provider_options=settings, changed=changed)
        except ProviderError as error:
            if "graph capture" not in str(error).lower():
                raise
            self.capturing = False
            super().__init__(model, target, profile=profile, changed=changed)
        self._onnxruntime = import_onnxruntime()
        self._device = int(self.session.get_provider_options()[CUDA_PROVIDER].get("device_id", 0))
        self._bound: dict[tuple[Any, ...], _Bound] = {}

    def _run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        shapes = tuple((name, inputs[name].shape, inputs[name].dtype) for name in sorted(inputs))
        bound = self._bound.get(shapes)
        if bound is None:
            outputs = list(self.session.run(None, dict(inputs), self._options(_NO_CAPTURE)))
            if len(self._bound) < MAX_CAPTURED_SHAPES:
                self._bound[shapes] = self._bind(inputs, outputs)
            return outputs
        for name, buffer in bound.inputs.items():
            buffer.update_inplace(np.ascontiguousarray(inputs[name]))
        bound.binding.synchronize_inputs()
        self.session.run_with_iobinding(bound.binding, bound.options)
        bound.binding.synchronize_outputs()
        return list(bound.binding.copy_outputs_to_cpu())

    def _bind(self, inputs: Mapping[str, NDArray[Any]], outputs: list[NDArray[Any]]) -> _Bound:
        # Not from the session's arena, whose free blocks an earlier capture still uses as scratch space.
        def buffer_like(array: NDArray[Any]) -> Any:
            allocate = self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
            return allocate(list(array.shape), array.dtype.type, "cuda", self._device)

        bound = _Bound(
            self.session.io_binding(),
            {name: buffer_like(array) for name, array in inputs.items()},
            [buffer_like(array) for array in outputs],
            self._options(len(self._bound) + 1),
        )
        for name, buffer in bound.inputs.items():
            bound.binding.bind_ortvalue_input(name, buffer)
        for name, buffer in zip(self.output_names, bound.outputs, strict=True):
            bound.binding.bind_ortvalue_output(name, buffer)
        return bound

    def _options(self, graph_id: int) -> Any:
        options = self._onnxruntime.RunOptions()
        if self.capturing:
            options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return options


def open_onnx_graph(
    model: Path, target: Target, *, profile: Path | None = None, changed: bytes | None = None
) -> OnnxGraph:
    kind = CudaGraph if target.provider == CUDA_PROVIDER else OnnxGraph
    return kind(model, target, profile=profile, changed=changed)
