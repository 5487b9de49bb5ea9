"""What torch gives for each probe. It is cached, so that a checkpoint's variants share one torch run."""

import numpy as np

from publisher import events, memos
from publisher.arrays import Array
from publisher.cache import Staleness
from publisher.checkpoint import Checkpoint
from publisher.checks.cases import Case
from publisher.checks.references import References
from publisher.checks.stored_arrays import StoredArrays
from publisher.families.components import role_of
from publisher.networks.probes import Probe
from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec, Template


def _exact_in_fp16(array: Array) -> Array:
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
        def run() -> StoredArrays:
            from publisher.checks.torch_runs import run_in_torch

            role = role_of(component)
            assert role is not None
            inputs = {name: _exact_in_fp16(array) for name, array in self.inputs(component, probe).items()}
            with events.step(f"Running {component} in torch ({probe})"):
                return StoredArrays.of(
                    {"inputs": inputs, "expected": run_in_torch(self.network(component), role, inputs)}
                )

        stored = memos.memoized(
            "references", self.case_key(component, probe), StoredArrays, run, self._is_stale
        )
        return Case(str(probe), **stored.groups())
