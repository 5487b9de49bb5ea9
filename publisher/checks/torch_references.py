"""What torch gives for each probe. Cached, so that a checkpoint's variants share one torch run."""

import os
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher import events
from publisher.cache import Staleness, cache_area, write_entry
from publisher.checkpoint import Checkpoint
from publisher.checks.probes import Case, Probe
from publisher.checks.references import References
from publisher.families.components import NETWORK_OF
from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec, Template


def _exact_in_fp16(array: NDArray[Any]) -> NDArray[Any]:
    """So that torch and a graph with fp16 inputs are given the very same numbers."""
    if array.dtype != np.float32 or np.abs(array).max() > np.finfo(np.float16).max:
        return array
    return array.astype(np.float16).astype(np.float32)


class TorchReferences(References):
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: GraphSpec,
        template: Template,
        level: CheckLevel,
        is_stale: Staleness,
    ) -> None:
        super().__init__(checkpoint, spec, template, level)
        self._is_stale = is_stale

    def case(self, component: str, probe: Probe) -> Case:
        path = cache_area("references") / f"{self.case_key(component, probe)}.npz"
        if self._is_stale(path.name):
            path.unlink(missing_ok=True)
        try:
            with np.load(path) as stored:
                inputs, expected = (
                    {name[1:]: stored[name] for name in stored if name[0] == side} for side in "io"
                )
            os.utime(path)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            from publisher.checks.torch_runs import run_in_torch

            inputs = {name: _exact_in_fp16(array) for name, array in self.inputs(component, probe).items()}
            with events.step(f"Running {component} in torch ({probe})"):
                expected = run_in_torch(component, self.checkpoint.networks[NETWORK_OF[component]], inputs)
            both: dict[str, Any] = {f"i{name}": array for name, array in inputs.items()}
            both |= {f"o{name}": array for name, array in expected.items()}
            with write_entry(path) as file:
                np.savez(file, **both)
        return Case(str(probe), inputs, expected)
