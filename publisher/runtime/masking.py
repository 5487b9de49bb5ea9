"""Gives a text encoder's graph an attention mask, which compel uses to weaken a word.

Published graphs have no such input, because other loaders would not fill it. It is added in memory, when a
mask is first given, and that copy runs on the CPU.
"""

from pathlib import Path
from typing import Any

from publisher.errors import PublisherError, require_extra
from publisher.networks.graph_module import ATTENTION_BIAS
from publisher.runtime.graphs import Graph, OnnxGraph
from publisher.runtime.openvino_graphs import OpenVinoGraph, import_openvino, read_ir
from publisher.targets.providers import TARGETS

_NO_ATTENTION = "This text encoder's attention cannot take a mask. Give compel DownweightMode.REMOVE."


def masked_onnx_graph(path: Path) -> Graph:
    require_extra("generate", "onnx_ir")
    import onnx_ir as ir
    from onnx_ir.passes.common import NameFixPass

    from publisher.graph.emitter import FP32, Emitter
    from publisher.graph.passes.expansion import ExpansionPass

    model = ir.load(path)
    ExpansionPass(["LayerNormalization"])(model)
    bias, emit = ir.val(ATTENTION_BIAS, FP32, [1, "masked_length"]), Emitter(model.graph)
    model.graph.inputs.append(bias)
    for node in [node for node in model.graph if node.op_type == "Softmax"]:
        scores = node.inputs[0]
        assert scores is not None
        with emit.before(node):
            like_scores = emit.cast(bias, scores.dtype or FP32)
            node.replace_input_with(0, emit.op("Add", like_scores, scores))
    if not bias.uses():
        raise PublisherError(_NO_ATTENTION)
    NameFixPass()(model)
    return OnnxGraph(path, TARGETS["cpu"], changed=ir.to_proto(model).SerializeToString())


def masked_openvino_graph(path: Path) -> Graph:
    openvino = import_openvino()
    operators: Any = openvino.opset13
    model = read_ir(path)
    bias = operators.parameter([1, -1], openvino.Type.f32, name=ATTENTION_BIAS)
    bias.output(0).set_names({ATTENTION_BIAS})
    for node in [node for node in model.get_ops() if node.get_type_name() == "Softmax"]:
        scores = node.input_value(0)
        masked = operators.add(scores, operators.convert(bias, scores.get_element_type()))
        node.input(0).replace_source_output(masked.output(0))
    if not bias.output(0).get_target_inputs():
        raise PublisherError(_NO_ATTENTION)
    model.add_parameters([bias])
    return OpenVinoGraph(path, changed=model)
