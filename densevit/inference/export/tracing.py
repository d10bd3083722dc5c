"""Traces a network to an ONNX graph.

This is torch's TorchScript exporter. The one on `torch.export` reasons about free sizes symbolically, and
takes ten times as long. A trace keeps the branches that it took, so every graph is checked at other sizes.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from densevit.inference.export.rewriting import Rewriting
from densevit.ops import backend

OPSET = 18
LARGEST_FILE = 2_000_000_000


def trace(network: nn.Module, images: Tensor, shapes: Mapping[str, Sequence[int | str]]) -> ir.Model:
    """With constants folded. `shapes` are those of "images" and then of each output, with free axes named."""
    free_axes = dict(
        images={axis: size for axis, size in enumerate(shapes["images"]) if isinstance(size, str)}
    )
    with TemporaryDirectory() as folder, backend.using("plain"), torch.no_grad(), silence():
        path = Path(folder, "traced.onnx")  # above 2 GB, the exporter writes each weight beside it
        torch.onnx.export(
            _Traced(network),
            (images,),
            str(path),
            input_names=["images"],
            output_names=[*shapes][1:],
            dynamic_axes=free_axes,
            opset_version=OPSET,
            dynamo=False,
        )
        model = ir.from_proto(onnx.load(path))
        optimizer.fold_constants(model, should_fold=_is_of_weights)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for value in model.graph.outputs:
        value.shape = ir.Shape(shapes[value.name])
    return model


def save(model: ir.Model, path: Path) -> None:
    """Weights that one file cannot hold get another, whose name ends in .data."""
    size = sum(weight.const_value.nbytes for weight in model.graph.initializers.values())
    ir.save(model, path, "protobuf", external_data=f"{path.name}.data" if size > LARGEST_FILE else None)


class _Traced(nn.Module):
    def __init__(self, network: Callable[[Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with Rewriting():
            return tuple(self.network(images).values())


def _is_of_weights(node: ir.Node) -> bool | None:
    """Rearranged weights are stored as such however large they are. None leaves the choice to the size."""
    if node.op_type == "ConstantOfShape":  # the exporter builds every padding's widths from one
        shape = ir.convenience.get_const_tensor(node.inputs[0])
        return shape is not None and shape.numpy().prod() <= 16
    return node.op_type in ("Reshape", "Transpose", "Slice", "Concat", "Gather", "Pad", "Mul") or None


@contextmanager
def silence() -> Iterator[None]:
    """The exporter warns at every use of a size, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), patch("torch._C._jit_onnx_log"):
            yield
    finally:
        logging.disable(level)
