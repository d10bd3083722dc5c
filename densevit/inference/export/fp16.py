"""Writes float16 into a graph, for its products alone. Norms, softmax, sums and boxes keep float32."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from densevit.inference.export.products import narrow_products

# These round nothing, so they take their first input in whichever type it has.
_EXACT = (
    "Relu",
    "MaxPool",
    "Reshape",
    "Transpose",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Split",
    "Shape",
)


def narrowed(model: ir.Model) -> ir.Model:
    """Edits the model. Its input and outputs keep their types."""
    graph = model.graph
    products, halves = set(narrow_products(graph)), set()
    casts: dict[ir.Value, ir.Value] = {}

    def in_other_type(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in casts:
            if (weight := ir.convenience.get_const_tensor(value)) is not None:
                tensor = ir.tensor(weight.numpy().astype(np.float16))
                casts[value] = ir.val(f"{value.name}_fp16", const_value=tensor)
                graph.register_initializer(casts[value])
            else:
                dtype = ir.DataType.FLOAT if value in halves else ir.DataType.FLOAT16
                graph.insert_before(reader, cast := ir.node("Cast", [value], dict(to=dtype)))
                casts[value] = cast.outputs[0]
                casts[value].name = f"{value.name}_{dtype.short_name()}"
        return casts[value]

    for node in list(graph):
        is_last = any(value.is_graph_output() for value in node.outputs)
        is_half = not is_last and (node in products or (node.op_type in _EXACT and node.inputs[0] in halves))
        for index, value in enumerate(node.inputs):
            if (
                value
                and (is_half and node in products) != (value in halves)
                and (node in products or not is_half)
            ):
                node.replace_input_with(index, in_other_type(value, node))
        for value in node.outputs if is_half and node.op_type != "Shape" else ():
            halves.add(value)
            value.dtype = ir.DataType.FLOAT16
    return passes.RemoveUnusedNodesPass()(model).model
