"""Traces any small module, and runs its graph in onnxruntime beside the module in torch."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from publisher.checkpoint import Geometry, StoredTensor
from publisher.graph.export import export
from publisher.graph.passes.expansion import ExpansionPass
from publisher.graph.tracing.trace import Call, Input
from publisher.template import GraphSpec
from publisher.weights.evaluation import evaluate


class Function(torch.nn.Module):
    """A module that runs `forward(self, x)`, with the keywords as its layers and parameters."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def traced(module, shape, *, prepare=lambda tracer, module: None, **settings):
    """The template of `module(x)`. A name in `shape` is a size known only at run time, from 4 to 64."""
    weightless = copy.deepcopy(module).eval().requires_grad_(False)

    def inputs(spec, sizes):
        return [Input("x", [size if isinstance(size, int) else sizes.named(size, 4, 64) for size in shape])]

    settings.setdefault("io_precision", settings.get("precision", "fp32"))
    spec = GraphSpec(
        component="net", role="denoiser", class_name="", config={}, geometry=Geometry(8), **settings
    )
    names = {parameter: name for name, parameter in weightless.named_parameters()}
    return export(spec, weightless, names, Call(lambda module, x: {"y": module(x)}, inputs, prepare))


def operators(template):
    return [node.op_type for node in onnx.load_from_string(template.model).graph.node]


def session_of(template, module):
    """With the module's weights, and with each GPU operator replaced by its definition."""
    model = ir.from_proto(onnx.load_from_string(template.model))
    tensors = {
        name: StoredTensor(tuple(value.shape), value.detach().numpy().copy)
        for name, value in module.named_parameters()
    }
    for name, weight in template.weights.items():
        value = model.graph.initializers[name]
        value.const_value = ir.tensor(evaluate(weight, tensors, value.dtype.numpy()), name=name)
    if template.fused.keys() - {"MultiHeadAttention"} or model.graph.inputs[0].dtype == ir.DataType.FLOAT16:
        ExpansionPass()(model)
        ir.passes.common.NameFixPass()(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def error_of(template, module, shape, sizes, seed=0):
    """The graph's largest distance from torch's result, over the largest number of that result."""
    x = torch.randn([sizes.get(size, size) for size in shape], generator=torch.Generator().manual_seed(seed))
    x = x.half().float()
    with torch.no_grad():
        expected = module.eval()(x.clone()).float().numpy()
    (actual,) = session_of(template, module).run(None, {"x": x.numpy().astype(template.inputs[0].dtype)})
    assert actual.shape == expected.shape
    declared = [
        size if isinstance(size, int) else _evaluate(size, sizes) for size in template.outputs[0].shape
    ]
    assert declared == list(expected.shape)
    return np.abs(actual.astype(np.float32) - expected).max() / max(np.abs(expected).max(), 1e-6)


def _evaluate(name, sizes):
    return eval(name.replace("/", "//"), {}, sizes)
