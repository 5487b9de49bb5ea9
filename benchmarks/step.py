"""Loads anyone's export of a UNet or a VAE, then runs it for each line of input. Prints seconds.

python -m benchmarks.step FOLDER COMPONENT SIZE cpu|bound|captured
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from publisher.runtime.graphs import CudaGraph
from publisher.targets.providers import TARGETS

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
_RUNS_ON_CUDA = 50


def seeded_input(port, component: str, size: int) -> np.ndarray:
    if port.name == "timestep":
        return np.full([1] * len(port.shape), 500, _TYPES[port.type])
    image = (3, size, size) if component == "vae_encoder" else (4, size // 8, size // 8)
    rest = {4: image, 3: (77, port.shape[-1]), 2: (port.shape[-1],)}[len(port.shape)]
    batch = 2 if component == "unet" else 1
    return np.random.default_rng(0).standard_normal((batch, *rest)).astype(_TYPES[port.type])


def seconds_of(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main(artifact: str, component: str, size: str, mode: str) -> None:
    model, start = Path(artifact, component, "model.onnx"), time.perf_counter()
    if mode == "cpu":
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        run, runs = partial(session.run, None), 1
    else:
        run, runs = CudaGraph(model, TARGETS["cuda"], capture=mode == "captured"), _RUNS_ON_CUDA
        session = run.session
        if mode == "captured" and not run.capturing:
            sys.exit(f"{model} cannot be captured as a CUDA graph")
    print(time.perf_counter() - start, flush=True)
    inputs = {port.name: seeded_input(port, component, int(size)) for port in session.get_inputs()}
    for _ in sys.stdin:
        print(statistics.median(seconds_of(partial(run, inputs)) for _ in range(runs)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
