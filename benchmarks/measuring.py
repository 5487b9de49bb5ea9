"""Wall time and peak resident memory of a command. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass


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


def run(*command: object, **environment: object) -> tuple[Measure, str]:
    """Also gives what the command printed last."""
    # Otherwise this command would wait for the last one's writes.
    os.sync()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measure(seconds, peak / 1e9), output.strip().rpartition("\n")[2]


def measure(*command: object, **environment: object) -> Measure:
    return run(*command, **environment)[0]


def median(measures: list[Measure]) -> Measure:
    return sorted(measures, key=lambda each: each.seconds)[len(measures) // 2]
