from collections import Counter
from functools import partial

import numpy as np
import pytest

from publisher.checkpoint import Network, StoredTensor
from publisher.checks import lockstep, torch_runs
from publisher.errors import SourceError


@pytest.fixture
def run(monkeypatch):
    """Runs that each add up the tensors that their inputs name. Gives their sums and the reads."""
    reads = Counter()

    def read(name):
        reads[name] += 1
        if name == "bad":
            raise SourceError("damaged")
        return np.array(len(name))

    def add_up(network, role, inputs):
        return sum(network.tensors[name].read() for name in inputs)

    monkeypatch.setattr(lockstep, "LEAST_VALUES", 0)
    monkeypatch.setattr(torch_runs, "run_in_torch", add_up)
    network = Network(
        "", {}, {name: StoredTensor((), partial(read, name)) for name in ("a", "bb", "bad")}, ""
    )
    return lambda *cases: (lockstep.run_together(network, "denoiser", cases), reads)


def test_runs_share_each_read_and_need_not_end_together(run):
    assert run(["a", "bb"], ["a", "bb", "a"], ["a"]) == ([3, 4, 1], {"a": 2, "bb": 1})


def test_a_failure_in_one_run_ends_them_all(run):
    with pytest.raises(SourceError, match="damaged"):
        run(["a", "bad"], ["a", "bb", "a"])
