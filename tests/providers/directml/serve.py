"""python serve.py FOLDER...: runs graphs on DirectML, under wine, with the packages in these folders.

Each request and each reply is a length and then an npz file. A request has the inputs and `.model`. A reply
has the outputs and `.on_cpu`, the operators that gave floats on the CPU, or else `.error`.
"""

import io
import json
import sys
from pathlib import Path

sys.path[:0] = sys.argv[1:]

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import wine_driver  # noqa: E402

PROVIDER = "DmlExecutionProvider"


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern, options.enable_profiling, options.log_severity_level = False, True, 4
    # Without a number, newer versions look for the device through DXCore, which wine lacks.
    session = onnxruntime.InferenceSession(
        model, options, [(PROVIDER, {"device_id": "0"})], enable_fallback=0
    )
    session.disable_fallback()
    assert PROVIDER in session.get_providers(), "DirectML did not start"
    outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))  # noqa: B905
    nodes = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    on_cpu = [node for node in nodes if node.get("provider") == "CPUExecutionProvider"]
    floats = {node["op_name"] for node in on_cpu if "float" in str(node["output_type_shape"])}
    return {**outputs, ".on_cpu": np.array(sorted(floats), str)}


def main():
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    wine_driver.adapt()
    onnxruntime.set_default_logger_severity(3)
    while length := requests.read(8):
        inputs = dict(np.load(io.BytesIO(requests.read(int.from_bytes(length, "little")))))
        try:
            outputs = run(str(inputs.pop(".model")), inputs)
        except Exception as error:
            outputs = {".error": np.array(repr(error))}
        np.savez(reply := io.BytesIO(), **outputs)
        replies.write(len(reply.getvalue()).to_bytes(8, "little") + reply.getvalue())
        replies.flush()


if __name__ == "__main__":
    main()
