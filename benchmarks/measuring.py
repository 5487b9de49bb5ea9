"""Wall time and peak resident memory of commands and of graphs. Needs Linux or macOS."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PUBLISHER = Path(sys.executable).with_name("publisher")
_ROUNDS = 5


@dataclass(frozen=True)
class Measure:
    seconds: float
    gigabytes: float

    def then(self, other: "Measure") -> "Measure":
        return Measure(self.seconds + other.seconds, max(self.gigabytes, other.gigabytes))


@dataclass(frozen=True)
class Row:
    work: str
    ours: Measure
    peer: Measure | None = None
    against: str = ""
    goal: str = ""


def _peak_gigabytes(process: subprocess.Popen) -> float:
    """Waits for the process's end."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(*command: object, **environment: object) -> Measure:
    # Otherwise this command would wait for the last one's writes.
    os.sync()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)
        gigabytes = _peak_gigabytes(process)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-3000:]}")
    return Measure(seconds, gigabytes)


def median(measures: list[Measure]) -> Measure:
    return sorted(measures, key=lambda each: each.seconds)[len(measures) // 2]


@dataclass(frozen=True)
class Graph:
    """`mode` is one of `benchmarks.step`'s. Its last step's output is saved as `result`."""

    artifact: Path
    component: str
    mode: str = "cpu"
    size: int = 512
    result: Path | None = None

    def start(self) -> tuple[subprocess.Popen, float]:
        """A process that has loaded it, and the seconds that this took."""
        os.sync()
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "benchmarks.step",
                self.artifact,
                self.component,
                str(self.size),
                self.mode,
                *([self.result] if self.result else []),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"},
        )
        return process, float(process.stdout.readline())


def _stop(process: subprocess.Popen) -> float:
    process.stdin.close()
    return _peak_gigabytes(process)


def _step(process: subprocess.Popen) -> float:
    process.stdin.write(b"\n")
    return float(process.stdout.readline())


def loads(*graphs: Graph) -> list[Measure]:
    def load(graph: Graph) -> Measure:
        process, seconds = graph.start()
        return Measure(seconds, _stop(process))

    rounds = [list(map(load, graphs)) for _ in range(_ROUNDS)]
    return [median(list(measures)) for measures in zip(*rounds, strict=True)]


def steps(*graphs: Graph, count: int = _ROUNDS) -> list[Measure]:
    """The graphs take turns, so that a slow spell of the machine meets them all. The first turn warms up."""
    processes = [graph.start()[0] for graph in graphs]
    _, *rounds = (list(map(_step, processes)) for _ in range(1 + count))
    times = map(statistics.median, zip(*rounds, strict=True))
    return list(map(Measure, times, map(_stop, processes)))
