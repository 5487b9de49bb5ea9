"""Prints the seconds to load a graph and of the fastest of three runs on the CPU, in a default session."""

import json
import sys
import time

import onnxruntime

from benchmarks.inputs import inputs_for

model, batch = sys.argv[1], int(sys.argv[2])
start = time.perf_counter()
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
loaded = time.perf_counter() - start
inputs, times = inputs_for(session, batch, 512), []
for _ in range(3):
    start = time.perf_counter()
    session.run(None, inputs)
    times.append(time.perf_counter() - start)
print(json.dumps([loaded, min(times)]))
