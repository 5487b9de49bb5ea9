"""Times the UNet and the VAE decoder on CUDA through publisher's runner, beside optimize_pipeline's graphs.

python -m benchmarks.cuda OURS [--peer PEER] [--size 512]
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.inputs import inputs_for
from publisher.runtime.graphs import CudaGraph
from publisher.targets import TARGETS

WARM_UP, RUNS = 5, 50


def time_graph(model: Path, batch: int, size: int, capture: bool) -> tuple[float, np.ndarray]:
    """Median milliseconds from host arrays to host arrays, and the first output."""
    graph = CudaGraph(model, TARGETS["cuda"], capture=capture)
    if capture and not graph.capturing:
        raise SystemExit(f"{model} cannot be captured as a CUDA graph")
    inputs, times = inputs_for(graph.session, batch, size), []
    for _ in range(WARM_UP + RUNS):
        start = time.perf_counter()
        outputs = graph(inputs)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[WARM_UP:]), next(iter(outputs.values())).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="an fp16-cuda artifact")
    parser.add_argument(
        "--peer", type=Path, help="the output of optimize_pipeline --float16 for the same model"
    )
    parser.add_argument("--size", type=int, default=512)
    args = parser.parse_args()

    for component, batch in (("unet", 2), ("vae_decoder", 1)):
        first = None
        for name, folder in (("publisher", args.ours), ("peer", args.peer)):
            for capture in (False, True) if folder else ():
                milliseconds, output = time_graph(
                    folder / component / "model.onnx", batch, args.size, capture
                )
                first = output if first is None else first
                row = {
                    "component": component,
                    "graph": name,
                    "mode": "CUDA graph" if capture else "I/O binding",
                    "ms": round(milliseconds, 2),
                    "difference": float(f"{np.linalg.norm(output - first) / np.linalg.norm(first):.1e}"),
                }
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
