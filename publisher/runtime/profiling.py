"""Where a run's time went: by component, and by operator."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from publisher.runtime.engines import CompiledGraph
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.graphs import OnnxGraph
from publisher.runtime.openvino_graphs import OpenVinoGraph


@dataclass(frozen=True)
class ComponentTime:
    component: str
    load_seconds: float
    runs: int
    seconds: float


@dataclass(frozen=True)
class OperatorTime:
    component: str
    operator: str
    device: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    components: list[ComponentTime]
    operators: list[OperatorTime]


def _kernels(component: GraphRunner) -> Iterator[tuple[str, str, float]]:
    graph = component.graph.opened if isinstance(component.graph, CompiledGraph) else component.graph
    if isinstance(graph, OnnxGraph):
        for event in json.loads(Path(graph.session.end_profiling()).read_bytes()):
            if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                yield event["args"]["op_name"], event["args"]["provider"], event["dur"] / 1e6
    elif isinstance(graph, OpenVinoGraph):
        # OpenVINO keeps the time of one run for each node.
        for node in graph.request.profiling_info:
            yield node.node_type, graph.device, node.real_time.total_seconds() * len(component.seconds)


def add_to_profile(profile: Profile, component: GraphRunner, prefix: str = "") -> None:
    """Takes the times of a graph that was opened with `profile`, and is about to be closed."""
    name, runs = prefix + component.name, component.seconds
    if not runs:
        return
    profile.components.append(ComponentTime(name, component.load_seconds, len(runs), sum(runs)))
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for operator, device, seconds in _kernels(component):
        totals[operator, device] += seconds
    profile.operators.extend(OperatorTime(name, *key, seconds) for key, seconds in totals.items())
    profile.operators.sort(key=lambda operator: -operator.seconds)
    runs.clear()
