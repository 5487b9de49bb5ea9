"""Loads anyone's export of a UNet or a VAE, then runs it for each line of input. Prints seconds.

python -m benchmarks.step FOLDER COMPONENT SIZE cpu|bound|captured|ir|intel [RESULT.npy]

`ir` runs OpenVINO IR as publisher does, and `intel` with OpenVINO's default settings.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from publisher.runtime.graphs import CudaGraph
from publisher.runtime.openvino_graphs import OpenVinoGraph, openvino_core
from publisher.targets.providers import TARGETS

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
_RUNS_ON_CUDA = 50


def seeded_input(name: str, dtype, shape, component: str, size: int) -> np.ndarray:
    if name == "timestep":
        return np.full([1] * len(shape), 500, dtype)
    image = (3, size, size) if component == "vae_encoder" else (4, size // 8, size // 8)
    rest = {4: image, 3: (77, shape[-1]), 2: (shape[-1],)}[len(shape)]
    batch = 2 if component == "unet" else 1
    return np.random.default_rng(0).standard_normal((batch, *rest)).astype(dtype)


def seconds_of(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def load_ir(model: Path, mode: str):
    """A function that runs it, and the name, type and shape of each input."""
    if mode == "ir":
        run = OpenVinoGraph(model)
        compiled = run.request.get_compiled_model()
    else:
        run = compiled = openvino_core().compile_model(model, "CPU")
    return lambda inputs: list(run(inputs).values()), [
        (port.any_name, port.element_type.to_dtype(), [size.get_max_length() for size in port.partial_shape])
        for port in compiled.inputs
    ]


def load_onnx(model: Path, mode: str):
    if mode == "cpu":
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        run = partial(session.run, None)
    else:
        run = CudaGraph(model, TARGETS["cuda"], capture=mode == "captured")
        session = run.session
        if mode == "captured" and not run.capturing:
            sys.exit(f"{model} cannot be captured as a CUDA graph")
    return run, [(port.name, _TYPES[port.type], port.shape) for port in session.get_inputs()]


def main(artifact: str, component: str, size: str, mode: str, result: str | None = None) -> None:
    load, file = (load_ir, "openvino_model.xml") if mode in ("ir", "intel") else (load_onnx, "model.onnx")
    start = time.perf_counter()
    run, ports = load(Path(artifact, component, file), mode)
    print(time.perf_counter() - start, flush=True)
    inputs = {port[0]: seeded_input(*port, component, int(size)) for port in ports}
    runs, outputs = _RUNS_ON_CUDA if mode in ("bound", "captured") else 1, []

    def step() -> None:
        outputs[:] = run(inputs)

    for _ in sys.stdin:
        print(statistics.median(seconds_of(step) for _ in range(runs)), flush=True)
    if result:
        np.save(result, outputs[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
