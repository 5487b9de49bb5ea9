"""From a weightless module to its template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from publisher.graph.emitter import weight_of
from publisher.graph.passes.order import passes_for
from publisher.graph.templating import make_template
from publisher.graph.tracing.trace import Call, trace
from publisher.template import GraphSpec, Template


def export(spec: GraphSpec, module: Any, names: Mapping[Any, str], call: Call) -> Template:
    """Trace the call and optimize its graph. `names` has the name of each parameter in a checkpoint."""
    tensors = list(names.values())
    tracer = trace(spec, module, names, call)
    model = ir.Model(tracer.graph, ir_version=onnx.IR_VERSION, producer_name="publisher")
    ir.passes.Sequential(*passes_for(tracer, tensors))(model)
    config = getattr(module, "config", {})
    return make_template(
        model,
        replace(tracer.target, first_onnxruntime=tracer.first_onnxruntime),
        weights={
            name: weight for name, value in model.graph.initializers.items() if (weight := weight_of(value))
        },
        parameters=tensors,
        config=config.to_dict() if hasattr(config, "to_dict") else dict(config),
        safeguards=sorted(tracer.safeguards),
    )
