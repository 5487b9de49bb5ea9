"""Traces the graph that a spec describes."""

from publisher.graph.export import export
from publisher.networks.kinds import kind_of
from publisher.networks.skeleton import skeleton
from publisher.template import GraphSpec, Template


def trace_template(spec: GraphSpec) -> Template:
    module, names = skeleton(spec.class_name, spec.config)
    return export(spec, module, names, kind_of(spec.class_name).torch_network.calls[spec.role])
