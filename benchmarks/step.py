"""Prints the seconds to load a graph and to run it on the CPU, in a default session."""

import json
import statistics
import sys
import time

import onnxruntime

from benchmarks.inputs import inputs_for

model, batch = sys.argv[1], int(sys.argv[2])
start = time.perf_counter()
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
loaded = time.perf_counter() - start
inputs, times = inputs_for(session, batch, 512), []
for _ in range(4):
    start = time.perf_counter()
    session.run(None, inputs)
    times.append(time.perf_counter() - start)
print(json.dumps([loaded, statistics.median(times[1:])]))
