"""Makes OpenVINO IR of each slice of an IR, over the same weights file. Layers are copied as they are.

This works on the XML. An `openvino.Model` maps all its weights as one, and what any slice of it had touched
would stay resident.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from numpy.typing import NDArray

from publisher.arrays import Arrays
from publisher.checks.slices import Operation, Slice, SlicedGraph, cut, elements_for_codes
from publisher.runtime.graphs import Graph
from publisher.runtime.openvino_graphs import OpenVinoGraph, import_openvino, read_ir
from publisher.weights.moving import BF16


def _names(text: str) -> list[str]:
    """The names in an attribute that lists them, where a comma inside a name is escaped."""
    return [name.replace("\0", ",") for name in text.replace("\\,", "\0").split(",") if name]


def _data(layer: Element) -> dict[str, str]:
    return layer.findall("data")[0].attrib


def _elements(constant: Element) -> int:
    return math.prod(int(size) for size in _names(_data(constant)["shape"]))


class OpenVinoLayers:
    """The layers of an IR that OpenVINO can read. A value is named `layer:port`, after what makes it."""

    def __init__(self, path: Path) -> None:
        self._path, self._weights = path, path.with_suffix(".bin")
        read_ir(path, self._weights)
        self._net = ElementTree.parse(path).getroot()
        self._layers = {layer.attrib["id"]: layer for layer in self._net.iterfind("layers/layer")}
        self._ports = {
            f"{number}:{port.attrib['id']}": port
            for number, layer in self._layers.items()
            for port in layer.iterfind("output/port")
        }
        self._edges: dict[str, list[Element]] = {number: [] for number in self._layers}
        for edge in self._net.iterfind("edges/edge"):
            self._edges[edge.attrib["to-layer"]].append(edge)

    def _reads(self, layer: Element) -> list[str]:
        return [
            f"{edge.get('from-layer')}:{edge.get('from-port')}" for edge in self._edges[layer.attrib["id"]]
        ]

    def _writes(self, layer: Element) -> list[str]:
        return [f"{layer.get('id')}:{port.get('id')}" for port in layer.iterfind("output/port")]

    def _source(self, layer: Element) -> Element:
        """The layer that makes this one's only input."""
        return self._layers[self._edges[layer.attrib["id"]][0].attrib["from-layer"]]

    def _in_order(self) -> list[Element]:
        """All layers but the Parameters, with each Result right after its source.

        In a later slice a Result would read a Parameter, whose name OpenVINO then drops.
        """
        positions = {layer: position for position, layer in enumerate(self._layers.values())}
        return sorted(
            (layer for layer in positions if layer.get("type") != "Parameter"),
            key=lambda layer: positions[self._source(layer) if layer.get("type") == "Result" else layer],
        )

    def _names_of(self, values: list[str]) -> list[str]:
        return [name for value in values for name in _names(self._ports[value].get("names", ""))]

    def constants(self) -> dict[str, list[Element]]:
        """The constants by name. A weight's name is its own, or that of the layer that widens it."""
        constants: dict[str, list[Element]] = {}
        for layer in self._layers.values():
            is_widening = layer.get("type") == "Convert"
            source = self._source(layer) if is_widening else layer
            if source.get("type") == "Const":
                for name in {layer.attrib["name"], *self._names_of(self._writes(layer))}:
                    constants.setdefault(name, []).append(source)
        return constants

    def stored(self, constant: Element) -> NDArray[Any]:
        """The constant's numbers, in a mapping of their own."""
        data = _data(constant)
        element = getattr(import_openvino().Type, data["element_type"])
        dtype = np.dtype(element.to_dtype() if element.bitwidth >= 8 else np.uint8)
        # OpenVINO gives numpy's fp16 for that.
        dtype = BF16 if data["element_type"] == "bf16" else dtype
        return np.memmap(
            self._weights, dtype, "r", int(data["offset"]), (int(data["size"]) // dtype.itemsize,)
        )

    def sliced(
        self, input_types: Mapping[str, np.dtype[Any]], read: Callable[[Path], Any] = read_ir
    ) -> SlicedGraph:
        """The graph, on OpenVINO's CPU device. If it is a single slice, `read` gives its model."""
        results = {
            layer: _names(layer.get("output_names", "")) or self._names_of(self._reads(layer))
            for layer in self._layers.values()
            if layer.get("type") == "Result"
        }
        # The graph's own inputs and outputs go by their names. A second Result would rename an output.
        own_names = {self._reads(layer)[0]: names[0] for layer, names in results.items()}
        own_names |= {
            value: name for value in self._ports for name in self._names_of([value]) if name in input_types
        }
        values = {name: value for value, name in own_names.items()}

        def operation(layer: Element) -> Operation:
            kind = layer.get("type")
            reads, writes = (
                [own_names.get(value, value) for value in side]
                for side in (self._reads(layer), self._writes(layer))
            )
            if kind == "Result":
                return Operation("", reads, [name for name in results[layer] if name not in reads])
            elements = _elements(layer) if kind == "Const" else 0
            if elements and _data(layer)["element_type"] in ("u4", "u8"):
                elements = elements_for_codes(int(_data(layer)["size"]))
            return Operation(layer.attrib["name"], reads, writes, elements, kind == "ShapeOf")

        def open_slice(part: Slice, arrays: Arrays) -> Graph:
            net = self._slice([layers[at] for at in part.positions], part, values, arrays)
            # OpenVINO maps the weights only if the layers come from a file too.
            with TemporaryDirectory() as folder:
                ElementTree.ElementTree(net).write(Path(folder, "slice.xml"))
                model = read_ir(Path(folder, "slice.xml"), self._weights)
            graph = OpenVinoGraph(self._path, changed=model)
            return lambda given: {name: array for name, array in graph(given).items() if name in part.outputs}

        layers, outputs = self._in_order(), [name for names in results.values() for name in names]
        slices = cut([*map(operation, layers)], set(outputs))
        return SlicedGraph(
            slices,
            input_types,
            outputs,
            open_slice,
            lambda: OpenVinoGraph(self._path, changed=read(self._path)),
        )

    def _slice(
        self, layers: list[Element], part: Slice, values: Mapping[str, str], arrays: Arrays
    ) -> Element:
        """The layers, with a Parameter for each input of the slice and a Result for each inner output."""
        net = Element("net", self._net.attrib)
        own, edges = SubElement(net, "layers"), SubElement(net, "edges")
        ends: dict[str, dict[str, str]] = {}

        def add(kind: str, name: str) -> Element:
            number = str(len(self._layers) + len(own))
            return SubElement(own, "layer", id=number, name=f"{kind} {name}", type=kind, version="opset1")

        def add_port(layer: Element, side: str, value: str) -> Element:
            like = self._ports[value]
            port = SubElement(SubElement(layer, side), "port", id="0", precision=like.attrib["precision"])
            port.extend(like.iterfind("dim"))
            return port

        for name in part.inputs:
            value, layer = values.get(name, name), add("Parameter", name)
            sizes = [size.text or "-1" for size in self._ports[value].iterfind("dim")]
            # The XML does not tell an unknown rank from a scalar.
            sizes = sizes or ["-1"] * arrays[name].ndim
            element = import_openvino().Type(arrays[name].dtype).get_type_name()
            SubElement(layer, "data", shape=",".join(sizes), element_type=element)
            add_port(layer, "output", value).set("names", name)
            ends[value] = {"from-layer": layer.attrib["id"], "from-port": "0"}
        for layer in layers:
            own.append(layer)
            for value, edge in zip(self._reads(layer), self._edges[layer.attrib["id"]], strict=True):
                SubElement(edges, "edge", edge.attrib | ends.get(value, {}))
        for value in filter(self._ports.__contains__, part.outputs):
            layer, (source, _, source_port) = add("Result", value), value.partition(":")
            layer.set("output_names", value)
            add_port(layer, "input", value)
            end = {"to-layer": layer.attrib["id"], "to-port": "0"}
            SubElement(edges, "edge", {"from-layer": source, "from-port": source_port} | end)
        net.extend(self._net.iterfind("rt_info"))
        return net
