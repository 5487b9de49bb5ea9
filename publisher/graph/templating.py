"""Makes the template of a finished graph, whether it was traced here or exported elsewhere."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from publisher.graph.emitter import is_fused, port_of, unrounded_constants
from publisher.graph.expansions import features_of
from publisher.targets.target import Target
from publisher.template import Template, Weight


def make_template(
    model: ir.Model,
    target: Target,
    *,
    weights: Mapping[str, Weight],
    parameters: Iterable[str],
    config: dict[str, Any],
    safeguards: Iterable[str],
) -> Template:
    """The keywords are the template's fields of the same names."""
    graph, opset = model.graph, model.opset_imports[""]
    # The oldest, which the most runtimes load.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    fused = [node for node in graph if is_fused(node)]
    features = set().union(*map(features_of, fused)) & set(target.fused)
    return Template(
        model=ir.to_proto(model).SerializeToString(deterministic=True),
        weights=dict(weights),
        config=config,
        inputs=tuple(map(port_of, graph.inputs)),
        outputs=tuple(map(port_of, graph.outputs)),
        fused=dict(sorted(Counter(node.op_type for node in fused).items())),
        minimum_onnxruntime=target.minimum_onnxruntime(opset, features),
        parameters=tuple(parameters),
        unrounded_constants=unrounded_constants(graph),
        safeguards=tuple(safeguards),
    )
