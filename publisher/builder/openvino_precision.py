"""Gives a graph of 16 bits the form that Intel's tools expect: fp32 operators on weights stored in 16 bits.

A CPU then maps the weights and converts none. A device narrows the operators again by itself, so those that
the graph had in fp32 are marked to stay so.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from publisher.runtime.openvino_graphs import ASKS_FOR_BF16, import_openvino

_NOT_ARITHMETIC = ("Constant", "Convert", "Parameter", "Result")
# The chain that turns codes into a matrix. OpenVINO fuses it into the product, in the type that it has.
_UNPACKING = ("Convert", "Multiply", "Reshape", "Subtract")


def _stored_nodes(nodes: list[Any]) -> set[str]:
    """The names of the constants, and of the nodes that unpack weights in blocks."""
    constants = {node.get_name() for node in nodes if node.get_type_name() == "Constant"}
    unpacking: set[str] = set()
    for node in nodes:
        if node.get_name() in constants:
            sources, is_codes = set(), node.get_element_type().get_type_name() in ("u4", "u8")
        else:
            sources, is_codes = {each.get_node().get_name() for each in node.input_values()}, False
        is_step = node.get_type_name() in _UNPACKING and not (sources - constants - unpacking)
        if is_codes or (is_step and sources & unpacking):
            unpacking.add(node.get_name())
    return constants | unpacking


def widen_operators(model: Any) -> list[Any]:
    """Make all the model's arithmetic fp32. Gives the nodes that were so before, if others were not."""
    openvino = import_openvino()
    narrow, single = (openvino.Type.f16, openvino.Type.bf16), openvino.Type.f32
    nodes = model.get_ordered_ops()
    stored = _stored_nodes(nodes)
    computed = [node for node in nodes if node.get_name() not in stored]
    arithmetic = [node for node in computed if node.get_type_name() not in _NOT_ARITHMETIC]
    types = [node.get_output_element_type(0) for node in arithmetic]
    kept = [node for node, each in zip(arithmetic, types, strict=True) if each == single]
    for node in (node for node in nodes if node.get_name() in stored and node.get_element_type() in narrow):
        readers = node.output(0).get_target_inputs()
        # It drops out of the model if nothing reads it.
        widened = openvino.opset13.convert(node, single)
        for reader in (each for each in readers if each.get_node().get_name() not in stored):
            reader.replace_source_output(widened.output(0))
    conversions = [node for node in computed if node.get_type_name() == "Convert"]
    for node in (node for node in conversions if node.get_element_type() in narrow):
        node.set_destination_type(single)
    model.validate_nodes_and_infer_types()
    for node in (node for node in conversions if node.get_input_element_type(0) == node.get_element_type()):
        for reader in node.output(0).get_target_inputs():
            reader.replace_source_output(node.input_value(0))
        # An output's name may be this node's.
        node.input_value(0).add_names(node.output(0).get_names())
    if openvino.Type.bf16 in types:
        model.set_rt_info("1", list(ASKS_FOR_BF16))
    return kept if any(each in narrow for each in types) else []


def _mark(layer: Element, attribute: str) -> None:
    notes = layer.find("rt_info")
    SubElement(
        SubElement(layer, "rt_info") if notes is None else notes, "attribute", name=attribute, version="0"
    )


def mark_precisions(xml: Path, kept_in_fp32: Collection[str]) -> None:
    """Mark the layers that widen a weight, and those of these names. OpenVINO's Python API cannot do that."""
    tree = ElementTree.parse(xml)
    layers = {layer.attrib["id"]: layer for layer in tree.iterfind("layers/layer")}
    for edge in tree.iterfind("edges/edge"):
        source, reader = (layers[edge.attrib[end]] for end in ("from-layer", "to-layer"))
        is_weight = source.get("type") == "Const" and source.findall("data")[0].get("element_type") in (
            "f16",
            "bf16",
        )
        if is_weight and reader.get("type") == "Convert":
            _mark(reader, "decompression")
    for layer in layers.values():
        if layer.get("name") in kept_in_fp32:
            _mark(layer, "precise")
    tree.write(xml, "utf-8", xml_declaration=True)
