"""Gives wide 3x3 convolutions Winograd's form (Lavin and Gray, arXiv 1509.09308) as OpenVINO loads a graph.

The file keeps its convolutions, which suit a GPU. In float32, 36 products give 4x4 pixels, in place of 144.
That mixing would be too lossy in bf16, where 16 products give 2x2 pixels, in place of 36.
"""

from functools import cache
from math import isqrt, prod
from typing import Any

import numpy as np
import torch

from densevit.ops.cpu.packed import LEAST_PIXELS
from densevit.ops.cpu.winograd import MIX_INPUTS, MIX_KERNEL, MIX_OUTPUTS
from densevit.runtimes.libraries import library

# The paper's B^T, G and A^T.
_MATRICES: dict[str, tuple[Any, ...]] = dict(
    f32=(MIX_INPUTS, MIX_KERNEL, MIX_OUTPUTS),
    bf16=(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
)
LEAST_CHANNELS = dict(f32=128, bf16=512)  # with fewer, the mixing costs more than it saves
LEAST_CHANNELS_OF_FREE_SIZE = 256  # for which OpenVINO copies a map to transpose it
_SAME_SIZE = dict(strides=[1, 1], dilations=[1, 1], pads_begin=[1, 1], pads_end=[1, 1])
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def use_winograd(model: Any) -> None:
    """Edits an `openvino.Model`."""
    op, constants = library("openvino").opset13, cache(_constants)  # a head's levels share their weights
    for node in filter(_pays, model.get_ordered_ops()):
        x, weight = node.input_values()
        y = _convolution(_channels_last(x), *constants(weight))
        if (add := _only_reader(node, "Add")) and (bias := _bias(add)):
            node, y = add, y + bias
        if add := _only_reader(node, "Add"):
            others = [each.get_node() for each in add.input_values() if each != node.output(0)]
            if len(others) == 1 and _transposes(others[0], _CHANNELS_FIRST):
                node, y = add, op.add(y, others[0].input_value(0))
        if relu := _only_reader(node, "Relu"):
            node, y = relu, op.relu(y)
        for reader in _readers(node):
            if _transposes(reader, _CHANNELS_LAST):
                reader.output(0).replace(y.output(0))
        node.output(0).replace(op.transpose(y, _CHANNELS_FIRST).output(0))
    model.validate_nodes_and_infer_types()


def _pays(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or not _SAME_SIZE.items() <= node.get_attributes().items():
        return False
    weight, shape = node.input_value(1).get_node(), node.get_input_partial_shape(0)
    kind = weight.get_element_type().get_type_name()
    if weight.get_type_name() != "Constant" or kind not in _MATRICES or [*weight.shape][2:] != [3, 3]:
        return False
    if kind == "bf16" and torch.cpu._is_amx_tile_supported():  # its products cost little
        return False
    least = max(LEAST_CHANNELS[kind], 0 if shape.is_static else LEAST_CHANNELS_OF_FREE_SIZE)
    pixels = prod(shape[axis].get_min_length() for axis in (0, 2, 3))
    return min([*weight.shape][:2]) >= least and not (shape.is_static and pixels < LEAST_PIXELS)


def _channels_last(x: Any) -> Any:
    """OpenVINO keeps two transpositions that cancel, if something else reads the size between them."""
    if _transposes(x.get_node(), _CHANNELS_FIRST):
        return x.get_node().input_value(0)
    return library("openvino").opset13.transpose(x, _CHANNELS_LAST)


def _transposes(node: Any, order: list[int]) -> bool:
    axes = node.input_value(1).get_node() if node.get_type_name() == "Transpose" else node
    return axes is not node and axes.get_type_name() == "Constant" and axes.get_vector().tolist() == order


def _readers(node: Any) -> list[Any]:
    return [each.get_node() for each in node.output(0).get_target_inputs()]


def _only_reader(node: Any, kind: str) -> Any:
    readers = [reader for reader in _readers(node) if reader.get_type_name() != "ShapeOf"]
    return readers[0] if [reader.get_type_name() for reader in readers] == [kind] else None


def _bias(add: Any) -> Any:
    """That of an ONNX Conv, which OpenVINO reads as a reshaped vector for an Add of the Conv's name."""
    reshape = add.input_value(1).get_node()
    is_own = add.input_value(0).get_node().get_friendly_name() == f"{add.get_friendly_name()}/WithoutBiases"
    return reshape.input_value(0).get_node() if is_own and reshape.get_type_name() == "Reshape" else None


def _constants(weight: Any) -> list[Any]:
    """The mixing of a tile's pixels, a kernel [O, I] for each point of it, and the mixing of its products."""
    op, dtype = library("openvino").opset13, weight.get_element_type()
    matrices = (np.kron(each, each).astype(np.float32) for each in _MATRICES[dtype.get_type_name()])
    mix_inputs, mix_kernel, mix_outputs = matrices
    values = weight.get_node().get_data(dtype=np.float32, copy=True)
    kernels = (mix_kernel @ values.reshape(-1, 9).T).reshape(-1, *values.shape[:2])
    return [op.convert(each, dtype) for each in (mix_inputs, kernels, mix_outputs)]


def _convolution(x: Any, mix_inputs: Any, kernels: Any, mix_outputs: Any) -> Any:
    """[B, H, W, I] to [B, H, W, O]."""
    op, (points, outputs, inputs) = library("openvino").opset13, kernels.shape
    to_tiles, from_tiles = _places(x, *map(isqrt, mix_outputs.shape))
    tiles = op.gather(op.reshape(x, [-1, inputs], False), to_tiles, 0)
    mixed = op.matmul(mix_inputs, op.reshape(tiles, [points, -1], False), False, False)
    products = op.matmul(op.reshape(mixed, [points, -1, inputs], False), kernels, False, True)
    tiles = op.matmul(mix_outputs, op.reshape(products, [points, -1], False), False, False)
    return op.gather(op.reshape(tiles, [-1, outputs], False), from_tiles, 0)


def _places(x: Any, side: int, span: int) -> tuple[Any, Any]:
    """The pixel at each point of each tile, [span², B, rows, columns], and each pixel's result, [B, H, W].

    Padding has an index past the last pixel, for which OpenVINO's Gather gives zeros.
    """
    op = library("openvino").opset13
    batch, height, width = (op.gather(op.shape_of(x), axis, 0) for axis in range(3))
    rows, columns = ((length + (side - 1)) / side for length in (height, width))

    def grid(*lengths: Any) -> list[Any]:
        counts = (op.range(0, length, 1, "i64") for length in (batch, *lengths))
        return [op.reshape(count, [-1, 1, 1][: 3 - axis], False) for axis, count in enumerate(counts)]

    image, row, column = grid(rows, columns)
    down, across = np.indices((span, span)).reshape(2, -1, 1, 1, 1) - 1
    top, left = row * side + down, column * side + across
    margin = op.minimum(op.minimum(top + 1, height - top), op.minimum(left + 1, width - left))
    to_tiles = op.select(op.greater(margin, 0), (image * height + top) * width + left, batch * height * width)

    image, top, left = grid(height, width)
    slot = op.mod(top, side) * side + op.mod(left, side)
    return to_tiles, ((slot * batch + image) * rows + top / side) * columns + left / side
