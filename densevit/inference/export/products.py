"""Finds the convolutions and matrix products of a graph that may have a smaller type."""

import onnx_ir as ir

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_POSITIONS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}  # the input that says where


def narrow_products(graph: ir.Graph) -> list[ir.Node]:
    """All but those that boxes or sampling positions come from with no other product between."""
    pending = [value for value in graph.outputs if value.name == "boxes"]
    pending += [node.inputs[_POSITIONS[node.op_type]] for node in graph if node.op_type in _POSITIONS]
    wide = set()
    while pending:
        value = pending.pop()
        node = value and value.producer()
        if node is None or node in wide:
            continue
        wide.add(node)
        # Neither a size nor the choice of a candidate passes a rounding error on.
        if node.op_type not in (*PRODUCTS, "Shape", "TopK"):
            pending += node.inputs
    of_pixels = set(graph.inputs)  # the others compute positions from sizes
    for node in graph:
        if node.op_type != "Shape" and not of_pixels.isdisjoint(node.inputs):
            of_pixels.update(node.outputs)
    products = [node for node in graph if node.op_type in PRODUCTS]
    return [node for node in products if node.outputs[0] in of_pixels and node not in wide]
