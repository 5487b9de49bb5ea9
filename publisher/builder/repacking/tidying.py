"""The passes that make someone else's graph fit to convert and to publish."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx.shape_inference import infer_shapes
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from publisher.sources.formats.onnx_export.foreign_graph import module_of


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from (*graph.inputs, *graph.initializers.values())
    for node in graph.all_nodes():
        yield from node.outputs


class TraceRemovalPass(ir.passes.InPlacePass):
    """Removes all metadata, where exporters record stack traces that hold local paths."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ClearMetadataAndDocStringPass()(model)
        holders: list[ir.Model | ir.Value] = [model, *_values(model.graph)]
        for holder in holders:
            holder.doc_string = None
            holder.metadata_props.clear()
        model.graph.name = "main"
        return ir.passes.PassResult(model, modified=True)


class ModuleNamingPass(ir.passes.InPlacePass):
    """Names nodes as in our own graphs: `/a/b.0/Conv` becomes `a.b.0/Conv_7`.

    A node from an exporter that names no modules counts as a module of its own.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for number, node in enumerate(model.graph.all_nodes()):
            own = f"{node.op_type}_{number}"
            node.name = f"{module_of(node) or own}/{own}"
        return ir.passes.PassResult(model, modified=True)


class TypeInferencePass(ir.passes.InPlacePass):
    """Gives values their types, and no shapes, whose invented names a runtime may take as promises."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        inferred = infer_shapes(ir.to_proto(model))
        types = {info.name: info.type.tensor_type.elem_type for info in inferred.graph.value_info}
        for value in _values(model.graph):
            if value.type is None and (element := types.get(value.name or "")):
                value.dtype = ir.DataType(element)
        return ir.passes.PassResult(model, modified=True)
