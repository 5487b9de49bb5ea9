"""Lets a graph that takes its timestep as int64 be given fractions, which most schedulers have.

Our graphs turn the timestep into fp32 before all else. So it is enough to declare the input as fp32, in a
copy of the graph in memory.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from publisher.runtime.openvino_graphs import import_openvino, read_ir

if TYPE_CHECKING:
    import onnx

TIMESTEP = "timestep"


def onnx_with_fractions(path: Path) -> "onnx.ModelProto":
    """Its weights stay in their files."""
    # Most variants never need it.
    import onnx

    model = onnx.load(path, "protobuf", load_external_data=False)
    for value in model.graph.input:
        if value.name == TIMESTEP:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def ir_with_fractions(path: Path) -> Any:
    """An `openvino.Model`."""
    model = read_ir(path)
    model.input(TIMESTEP).get_node().set_element_type(import_openvino().Type.f32)
    model.validate_nodes_and_infer_types()
    return model
