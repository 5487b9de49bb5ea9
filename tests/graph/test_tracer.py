"""What the tracer refuses, and the cases in which a careless one goes wrong in silence."""

import inspect

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from publisher.errors import BuildError
from publisher.graph.ops.table import OPERATIONS
from publisher.networks import rotary_positions
from tests.graph.tracing import Function, error_of, operators, session_of, traced

SHAPE = ("batch", 8, "height", "width")
SIZES = {"batch": 4, "height": 5, "width": 7}


def inside(function, **members):
    return nn.Sequential(nn.Identity(), Function(lambda self, x: function(x), **members))


def written_through_a_view(x):
    x = x + 1
    x[:, :2].mul_(2)
    return x


def written_through_dropout(x):
    x = x + 1
    F.dropout(x, training=False).type_as(x).mul_(2)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.cumsum, r"Function \(cumsum"),
        (lambda x: x.cumsum(1), "the operation aten.cumsum"),
        (lambda x: x + torch.randn(7), "the operation aten.randn"),
        (lambda x: x + torch.empty(1), "the operation aten.empty"),
        (lambda x: torch.add(x, x, alpha=2), "the argument `alpha` of aten.add"),
        (lambda x: x[:, ::2], "the argument `step` of aten.slice"),
        (lambda x: x.div(2, rounding_mode="floor"), "the operation aten.div.Tensor_mode"),
        (lambda x: F.normalize(x, p=1), "the argument `ord` of aten.linalg_vector_norm"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "the argument `dropout_p`"),
        (
            lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
            "the operation aten.upsample_bilinear2d",
        ),
        (lambda x: F.interpolate(x, scale_factor=1.5), r"upsampling by \[1.5, 1.5\]"),
        (lambda x: F.pad(x, (1, 1, 1, 1), mode="circular"), "circular padding"),
        (lambda x: F.dropout(x, 0.5), "dropout in training mode"),
        (lambda x: x.double(), "float64 at run time"),
        (lambda x: x.to(torch.complex64), "the type torch.complex64"),
        (lambda x: torch.einsum("bchw->bc", x), "the einsum bchw->bc"),
        (lambda x: torch.nn.functional.rms_norm(x.transpose(1, 3), [8]), "an RMS norm whose epsilon"),
        (
            lambda x: x * 2 if x.shape[2] % 2 else x,
            "the value of a size known only at run time, in `.*height",
        ),
        (lambda x: x * len(x), "the value of a size known only at run time, in `batch`"),
        (lambda x: x * 2 if x.sum(1).flatten()[0] > 0 else x, "the operation aten.(is_nonzero|item)"),
        (lambda x: x + x.transpose(2, 3), "the sizes height and width together"),
        (lambda x: x[:, :, :10], "a slice that may pass the end"),
        (lambda x: x.reshape(-1, 3), "a reshape to"),
        (lambda x: x[x > 0], "this kind of indexing"),
        (written_through_a_view, "a tensor that was changed in place through another view"),
        (written_through_dropout, "a tensor that was changed in place through another view"),
    ],
)
def test_what_it_does_not_know_is_an_error(function, message):
    with pytest.raises(BuildError, match=rf"^net(\.1)? uses {message}.*, which publisher cannot export"):
        traced(inside(function), SHAPE)


def test_an_error_names_the_innermost_module():
    module = nn.Sequential(nn.SiLU(), nn.Sequential(nn.SiLU(), nn.Conv2d(8, 8, 3, padding="same")))
    with pytest.raises(BuildError, match=r"^net\.1\.1 uses the operation aten\.conv2d\.padding"):
        traced(module, SHAPE)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_table_names_real_operations_and_their_real_arguments(name):
    """An argument under a wrong name would keep its default, and the real one would be refused."""
    packet, _, overload = name.partition(".")
    space = rotary_positions.torch.ops.publisher if name == "rotate" else torch.ops.aten
    schema = getattr(getattr(space, packet), overload or "default")._schema
    _, _, *taken = inspect.signature(OPERATIONS[name]).parameters.values()
    required = {each.name for each in taken if each.default is each.empty}
    assert required <= {argument.name for argument in schema.arguments}
    for argument in schema.arguments:
        ours = next((each.default for each in taken if each.name == argument.name), inspect.Parameter.empty)
        if (
            argument.has_default_value()
            and ours is not inspect.Parameter.empty
            and argument.name != "memory_format"
        ):
            assert set(np.ravel([ours])) == set(np.ravel([argument.default_value])), argument.name


def test_a_module_sees_that_it_runs_in_fp16():
    """T5 and FLUX clamp their activations only then."""
    module = inside(lambda x: x.clamp(-1, 1) if x.dtype == torch.float16 else x * 2)
    assert operators(traced(module, SHAPE, precision="fp16")) == ["Clip"]
    assert operators(traced(module, SHAPE)) == ["Mul"]


def test_what_a_module_widens_stays_wide_until_a_product():
    def root_mean_square(x):
        return (x * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)

    module = nn.Sequential(inside(lambda x: root_mean_square(x * 1000)), nn.Linear(8, 4))
    template = traced(module, ("batch", 8), precision="fp16")
    graph = onnx.load_from_string(template.model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    computed = {
        node.op_type: types[node.output[0]] for node in graph.node if node.op_type in ("Pow", "MatMul")
    }
    assert computed == {"Pow": onnx.TensorProto.FLOAT, "MatMul": onnx.TensorProto.FLOAT16}
    assert error_of(template, module, ("batch", 8), SIZES) < 5e-3


def test_a_number_outside_fp16_widens_its_operation():
    module = inside(lambda x: x * 1e-9 * 1e9)
    assert error_of(traced(module, SHAPE, precision="fp16"), module, SHAPE, SIZES) < 1e-3


def test_a_branch_on_a_size_goes_the_way_that_the_network_says():
    def uneven(tracer, module):
        tracer.branches = {"Function": True}

    module = inside(lambda x: x.tanh() if x.shape[2] % 2 != 0 else x.sin())
    assert operators(traced(module, SHAPE, prepare=uneven)) == ["Tanh"]


def test_constants_are_computed_in_double_precision():
    module = inside(lambda x: x * (torch.arange(8, dtype=torch.float32) * -9.21 / 8).exp())
    (result,) = session_of(traced(module, (1, 8)), module).run(None, {"x": np.ones((1, 8), np.float32)})
    assert result[0].tolist() == np.exp(np.arange(8) * -9.21 / 8).astype(np.float32).tolist()


def marked_rows_cleared(x):
    x = x.clone()
    x[(x > 1).any(1)] = 0.0
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        marked_rows_cleared,
        lambda x: x[torch.arange(x.shape[0]), x.argmax(-1)],
        lambda x: x.t()[(x[:, 0] > 0).long()].mm(x).squeeze(1),
        lambda x: (x == x[:1]).int().type_as(x),
        lambda x: F.embedding(x.argmax(0, keepdim=True), x.detach()),
    ],
)
@pytest.mark.parametrize("rows", ["batch", 4])
def test_indexing_by_results(function, rows):
    module, shape = inside(function), (rows, 8)
    assert error_of(traced(module, shape), module, shape, SIZES) < 1e-6


@pytest.mark.parametrize("rotated", [False, True])
def test_a_head_size_that_cuda_gets_wrong_never_reaches_its_kernel(rotated):
    def attend(self, x):
        query, key, value = (layer(x).unflatten(-1, (2, 136)).transpose(1, 2) for layer in self.projections)
        attended = F.scaled_dot_product_attention(query.flip(-1) if rotated else query, key, value)
        return self.out(attended.transpose(1, 2).flatten(2))

    module = Function(
        attend, projections=nn.ModuleList(nn.Linear(8, 272) for _ in range(3)), out=nn.Linear(272, 8)
    )
    shape = ("batch", "height", 8)
    template = traced(module, shape, target="cuda", precision="fp16")
    widths = {weight.shape[-1] for weight in template.weights.values()}
    assert (template.fused.get("MultiHeadAttention"), widths) == (
        (None, {272, 8}) if rotated else (1, {384, 8})
    )
    assert error_of(template, module, shape, SIZES) < 5e-3
