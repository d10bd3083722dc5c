"""Gives a graph's convolutions and matrix products a 16-bit type, much as autocast does.

Norms, softmax, boxes and sampling positions keep float32.
"""

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes import common as passes

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_POSITIONS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}  # the input that says where
# These take their first input in whichever type it has.
_MOVES = ("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Shape")
# These are narrow if all that they read is, or is a bias or a number.
_ELEMENTWISE = ("Add", "Mul", "Div", "Erf", "Relu", "HardSwish", "Concat")


def roundable(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that work on pixels, bar those that positions come from with no other product between."""
    of_pixels, nodes = set(graph.inputs), set()
    for node in graph:
        if not of_pixels.isdisjoint(node.inputs):
            nodes.add(node)
            of_pixels.update(node.outputs if node.op_type != "Shape" else ())
    pending: list[ir.Value | None] = [value for value in graph.outputs if value.name == "boxes"]
    pending += [node.inputs[_POSITIONS[node.op_type]] for node in graph if node.op_type in _POSITIONS]
    while pending:
        value = pending.pop()
        if value and (source := value.producer()) in nodes:
            nodes.remove(source)
            # Neither a size nor the choice of a candidate passes a rounding error on.
            pending += source.inputs if source.op_type not in (*PRODUCTS, "Shape", "TopK") else ()
    return nodes


def narrowed(model: ir.Model, dtype: ir.DataType = ir.DataType.FLOAT16) -> ir.Model:
    """Edits the model. Its input and outputs keep their types, and products in INT8 theirs."""
    graph, allowed = model.graph, roundable(model.graph)
    narrow: set[ir.Value] = set()
    casts: dict[ir.Value, ir.Value] = {}

    def in_other_type(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in casts:
            wanted = ir.DataType.FLOAT if value in narrow else dtype
            name = f"{value.name}_{wanted.short_name()}"
            if (weight := get_const_tensor(value)) is not None:
                casts[value] = ir.val(name, const_value=ir.tensor(weight.numpy().astype(dtype.numpy())))
                graph.register_initializer(casts[value])
            else:
                graph.insert_before(reader, cast := ir.node("Cast", [value], dict(to=wanted)))
                casts[value] = cast.outputs[0]
                casts[value].name = name
        return casts[value]

    for node in list(graph):
        is_narrow = node in allowed and _suits(node, narrow)
        for index, value in enumerate(node.inputs):
            wants_narrow = is_narrow and (index == 0 or node.op_type not in _MOVES)
            if value and wants_narrow != (value in narrow):
                node.replace_input_with(index, in_other_type(value, node))
        for value in node.outputs if is_narrow and node.op_type != "Shape" else ():
            narrow.add(value)
            value.dtype = dtype
    return passes.RemoveUnusedNodesPass()(model).model


def _suits(node: ir.Node, narrow: set[ir.Value]) -> bool:
    inputs = [value for value in node.inputs if value]
    if any(value.is_graph_output() for value in node.outputs):
        return False
    if node.op_type in PRODUCTS:
        return not any(source.op_type == "DequantizeLinear" for source in node.predecessors())
    if node.op_type in _MOVES:
        return inputs[0] in narrow
    others = [get_const_tensor(value) for value in inputs if value not in narrow]
    are_small = all(other is not None and len(other.shape) <= 1 for other in others)
    return node.op_type in _ELEMENTWISE and are_small and len(others) < len(inputs)
