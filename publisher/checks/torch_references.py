"""What torch gives for each probe. It is cached, so that a checkpoint's variants share one torch run."""

from collections.abc import Sequence

import numpy as np

from publisher import events, memos
from publisher.arrays import Array
from publisher.cache import Staleness
from publisher.checkpoint import Checkpoint
from publisher.checks.cases import Case
from publisher.checks.lockstep import run_together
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
        return self._cases(component, [probe])[0]

    def cases(self) -> list[Case]:
        return self._cases(self.spec.component, self.probes)

    def _cases(self, component: str, probes: Sequence[Probe]) -> list[Case]:
        keys = {probe: self.case_key(component, probe) for probe in probes}
        known = {
            probe: stored
            for probe, key in keys.items()
            if not self._is_stale(key) and (stored := memos.recall("references", key, StoredArrays))
        }
        if missing := [probe for probe in keys if probe not in known]:
            for probe, stored in zip(missing, self._run(component, missing), strict=True):
                known[probe] = memos.remember("references", keys[probe], stored)
        return [Case(str(probe), **known[probe].groups()) for probe in probes]

    def _run(self, component: str, probes: Sequence[Probe]) -> list[StoredArrays]:
        role = role_of(component)
        assert role is not None
        inputs = [
            {name: _exact_in_fp16(array) for name, array in self.inputs(component, probe).items()}
            for probe in probes
        ]
        with events.step(f"Running {component} in torch ({'; '.join(map(str, probes))})"):
            results = run_together(self.network(component), role, inputs)
        return [
            StoredArrays.of({"inputs": given, "expected": got})
            for given, got in zip(inputs, results, strict=True)
        ]
