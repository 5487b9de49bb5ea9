"""Runs a graph on the CPU in consecutive slices, so that only one slice's weights are in memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import onnx

from publisher.arrays import Arrays
from publisher.checks.runs import lean_options
from publisher.runtime.sessions import ProviderError, open_session
from publisher.targets.providers import TARGETS

SLICE_BYTES = 2**28


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Also by the nodes of its branches, which may read the values around them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _cut(nodes: Iterable[onnx.NodeProto], sizes: Mapping[str, int]) -> list[list[onnx.NodeProto]]:
    slices: list[list[onnx.NodeProto]] = [[]]
    size = 0
    for node in nodes:
        more = sum(sizes.get(name, 0) for name in _names_read(node))
        if more and size and size + more > SLICE_BYTES:
            slices.append([])
            size = 0
        slices[-1].append(node)
        size += more
    return slices


def _run(model: onnx.ModelProto, nodes: list[onnx.NodeProto], feed: Arrays, outputs: list[str]) -> Arrays:
    read = {name for node in nodes for name in _names_read(node)}
    graph = onnx.helper.make_graph(
        nodes,
        "slice",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in read and tensor.name not in feed],
    )
    options = lean_options(optimized=False)
    options.log_severity_level = 4
    part = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    session = open_session(part.SerializeToString(), TARGETS["cpu"], options)
    try:
        return dict(zip(outputs, session.run(outputs, feed), strict=True))
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise ProviderError(f"the graph failed to run: {error}") from error


def run_in_slices(
    model: onnx.ModelProto,
    inputs: Arrays,
    sizes: Mapping[str, int],
    read_weights: Callable[[Collection[str]], Arrays],
) -> Arrays:
    """The graph's outputs. `sizes` has the bytes of each initializer that `read_weights` supplies."""
    slices = _cut(model.graph.node, sizes)
    wanted = [output.name for output in model.graph.output]
    last_read = {name: at for at, nodes in enumerate(slices) for node in nodes for name in _names_read(node)}
    last_read |= dict.fromkeys(wanted, len(slices))
    known = dict(inputs)
    for at, nodes in enumerate(slices):
        read = dict.fromkeys(name for node in nodes for name in _names_read(node))
        given = {name: known[name] for name in read if name in known}
        outputs = [name for node in nodes for name in node.output if last_read.get(name, 0) > at]
        known |= _run(model, nodes, given | read_weights([name for name in read if name in sizes]), outputs)
        known = {name: array for name, array in known.items() if last_read.get(name, 0) > at}
    return {name: known[name] for name in wanted}
