"""Puts the weights in the order of the checkpoint tensors that they are made from."""

from collections.abc import Sequence

import onnx_ir as ir

from publisher.graph.emitter import weight_of


class WeightSortingPass(ir.passes.InPlacePass):
    """Graphs with the same weights then have the same weights file, whatever order they use them in.

    Weights that are made from one tensor also lie together, so the writer holds that tensor only briefly.
    """

    def __init__(self, tensors: Sequence[str]) -> None:
        self.positions = {name: position for position, name in enumerate(tensors)}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        initializers = model.graph.initializers
        places = {
            name: self.positions[next(weight.loads()).name]
            for name, value in initializers.items()
            if (weight := weight_of(value))
        }
        for name in sorted(places, key=lambda name: (places[name], name)):
            initializers.add(initializers.pop(name))
        return ir.passes.PassResult(model, bool(places))
