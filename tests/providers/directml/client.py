"""Runs graphs on the real DirectML provider, in the sandbox that install.sh makes."""

import io
import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
SANDBOX = HERE.parents[2] / ".venv-directml"
# Under wine, each session of a newer onnxruntime keeps a gigabyte for good.
RUNS_IN_A_PROCESS = 6


def _in_windows(path):
    return f"Z:/host{path.resolve()}"


class DirectMl:
    """One version of onnxruntime, such as 1.16. `on_cpu` gathers the operators that DirectML left."""

    def __init__(self, version):
        (package,) = SANDBOX.glob(f"python*/{version}.*/onnxruntime")
        home, self.on_cpu = f"Z:/{package.parents[1].name}", set()
        folders = [f"{home}/{package.parent.name}", f"{home}/1.26.4"]
        self._python = ["wine64", f"{home}/python.exe", "-B", _in_windows(HERE / "serve.py"), *folders]
        self._server, self._runs = None, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._server:
            self._server.kill()
            self._server.communicate()

    def __call__(self, model, inputs):
        if self._runs % RUNS_IN_A_PROCESS == 0 or self._server.poll() is not None:
            self.__exit__()
            command = ["bash", HERE / "sandbox.sh", SANDBOX, *self._python]
            self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._runs += 1
        np.savez(request := io.BytesIO(), **inputs, **{".model": _in_windows(model)})
        self._server.stdin.write(len(request.getvalue()).to_bytes(8, "little") + request.getvalue())
        self._server.stdin.flush()
        length = int.from_bytes(self._server.stdout.read(8), "little")
        assert length, f"onnxruntime crashed on {model}"
        outputs = dict(np.load(io.BytesIO(self._server.stdout.read(length))))
        assert ".error" not in outputs, f"{model}: {outputs['.error']}"
        self.on_cpu.update(outputs.pop(".on_cpu").tolist())
        return outputs
