"""Names each node after its module, so that profiles and error messages point to that."""

from collections import Counter

import onnx_ir as ir

from publisher.graph.emitter import scope_of


class NodeNamingPass(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        seen: Counter[str] = Counter()
        for index, node in enumerate(model.graph):
            name = f"{scope_of(node)}/{node.op_type}"
            node.name = f"{name}_{seen[name]}" if seen[name] else name
            seen[name] += 1
            for position, output in enumerate(node.outputs):
                if output.name is None or output.name.startswith("val_"):
                    output.name = f"v{index}_{position}"
        return ir.passes.PassResult(model, True)
