"""Gives a graph's convolutions and matrix products a 16-bit type, much as autocast does.

Norms, softmax, boxes and sampling positions keep float32.
"""

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes import common as passes

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_POSITIONS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}  # the input that says where
# These take their first input in whichever type it has.
_MOVES = (
    "MaxPool", "Resize", "Gather", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice",
    "Split", "Shape",
)  # fmt: skip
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
        # OpenVINO makes one kernel, with a softmax in float32, of an attention that has no Cast within.
        is_fused = dtype == ir.DataType.BFLOAT16 and _is_within_attention(node) and node.inputs[0] in narrow
        is_narrow = node in allowed and (is_fused or _suits(node, narrow))
        for index, value in enumerate(node.inputs):
            wants_narrow = is_narrow and (index == 0 or node.op_type not in _MOVES)
            if value and wants_narrow != (value in narrow):
                node.replace_input_with(index, in_other_type(value, node))
        for value in node.outputs if is_narrow and node.op_type != "Shape" else ():
            narrow.add(value)
            value.dtype = dtype
    return passes.RemoveUnusedNodesPass()(model).model


def _is_within_attention(node: ir.Node) -> bool:
    """Whether it is a softmax that gives a product its weights, or adds a bias to that softmax's logits."""
    readers = node.successors()
    if node.op_type == "Add":
        return [reader.op_type for reader in readers] == ["Softmax"] and _is_within_attention(readers[0])
    return node.op_type == "Softmax" and [reader.op_type for reader in readers] == ["MatMul"]


def _suits(node: ir.Node, narrow: set[ir.Value]) -> bool:
    inputs = [value for value in node.inputs if value]
    if any(value.is_graph_output() for value in node.outputs):
        return False
    if node.op_type in PRODUCTS:
        return not any(source.op_type == "DequantizeLinear" for source in node.predecessors())
    if node.op_type in _MOVES:
        return inputs[0] in narrow
    if node.op_type == "Concat" and inputs[0] in narrow and _is_padding(node):
        return True
    others = [get_const_tensor(value) for value in inputs if value not in narrow]
    are_small = all(other is not None and len(other.shape) <= 1 for other in others)
    return node.op_type in _ELEMENTWISE and are_small and len(others) < len(inputs)


def _is_padding(concat: ir.Node) -> bool:
    """Whether it adds a token for a Gather to pad windows with."""
    sources = [source.op_type for source in concat.predecessors()]
    return sources[1:] == ["Expand"] and all(reader.op_type in _MOVES for reader in concat.successors())
