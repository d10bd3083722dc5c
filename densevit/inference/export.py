"""Writes a network as ONNX, and only if ONNX Runtime reproduces torch's outputs."""

import io
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.data.image_kind import ImageKind
from densevit.errors import UserError, first_line
from densevit.inference.networks import Network
from densevit.ops import backend

Shape = tuple[int, int, int]  # batch, height, width

# The first is traced. The others differ from it in all that code may branch on: a batch of one, sides that
# strides and windows divide, maps smaller than a window or a pooling grid, and a size in real use.
FREE_SHAPES = ((2, 261, 327), (1, 448, 224), (3, 32, 70), (1, 512, 683))
TOLERANCE = 1e-3  # of an output's largest value; for labels, the share that may fall the other way in a tie
OPSET = 18


class ExportError(Exception):
    """The network did not export, or its graph computes something else."""


@dataclass(frozen=True)
class Exported:
    path: Path
    outputs: Sequence[str]
    checked: Sequence[Shape]
    difference: float  # the largest, as a share of the output's largest value
    not_free: str | None = None  # why free sizes failed, if they did

    def __str__(self) -> str:
        sizes = ", ".join(f"{height}x{width}" for _, height, width in self.checked)
        takes = (
            "any batch, height and width" if len(self.checked) > 1 else f"one image of fixed size, {sizes}"
        )
        lines = [
            f"This model does not export with free sizes: {self.not_free}. --size chooses the fixed one.",
            f"Wrote {self.path}. It takes {takes}, and gives {', '.join(self.outputs)}.",
            f"ONNX Runtime is within {self.difference:.1e} of torch, relative to the largest value, "
            f"at {sizes}.",
        ]
        return "\n".join(lines if self.not_free else lines[1:])


def write_onnx(network: Network, path: Path, size: Sequence[int] | None = None) -> Exported:
    """Batch, height and width are free. If that fails, or with a `size`, the graph takes one size."""
    not_free = None
    if not size:
        try:
            return _write(network, path, FREE_SHAPES)
        except ExportError as error:
            not_free = str(error)
    height, width = size or network.usual_size
    try:
        return replace(_write(network, path, [(1, height, width)]), not_free=not_free)
    except ExportError as error:
        raise UserError(f"This model cannot be exported, so nothing was written: {error}.") from error


def _write(network: Network, path: Path, shapes: Sequence[Shape]) -> Exported:
    try:
        with torch.no_grad():
            expected = [network(_images(shape, network.channels)) for shape in shapes]
    except (UserError, RuntimeError) as error:
        raise ExportError(f"the model does not take the size ({_root_cause(error)})") from error
    program = _trace(network, list(expected[0]), shapes[0], free=len(shapes) > 1)
    program.model.metadata_props.update(_stated_input(network))
    if network.classes:
        program.model.metadata_props["classes"] = json.dumps(list(network.classes))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft = Path(folder, path.name)
        program.save(draft, external_data=False)  # above 2 GB, the weights still get a file of their own
        difference = _check(draft, shapes, network.channels, expected)
        for file in draft.parent.iterdir():
            file.replace(path.with_name(file.name))
    return Exported(path, list(expected[0]), shapes, difference)


def _stated_input(network: Network) -> dict[str, str]:
    layout = f"from 0 to 255, batch x {network.channels} x height x width"
    if not (kind := ImageKind.of(network.image_kind)):
        return dict(input=f"float32 RGB {layout}")
    low, high = kind.bounds.tolist()
    order = "one band three times" if kind.bands == 1 else "bands in the files' order"
    return dict(
        input=f"float32 {order}, {layout}: floor(256 * (value - low) / (high - low)), clipped, and 0 for NaN",
        image_kind=json.dumps(dict(bands=kind.bands, dtype=kind.dtype, low=low, high=high)),
    )


def _trace(network: Network, outputs: list[str], shape: Shape, free: bool) -> torch.onnx.ONNXProgram:
    try:
        with backend.using("plain"), torch.no_grad(), _silence():
            program = torch.onnx.export(
                network,
                (_images(shape, network.channels),),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},) if free else None,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"the exporter failed ({_root_cause(error)})") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program


def _check(
    path: Path, shapes: Sequence[Shape], channels: int, expected: Sequence[Mapping[str, Tensor]]
) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = [session.run(None, {"images": _images(shape, channels).numpy()}) for shape in shapes]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ExportError(f"ONNX Runtime failed ({_root_cause(error)})") from error
    differences = []
    for (_, height, width), outputs, torchs in zip(shapes, results, expected, strict=True):
        for found, (name, wanted) in zip(outputs, torchs.items(), strict=True):
            differences.append(_difference(found, wanted.numpy()))
            if not differences[-1] <= TOLERANCE:
                raise ExportError(f"at {height}x{width}, its output {name} differs from torch's")
    return max(differences)


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    if wanted.dtype.kind == "i":
        return 0.0 if (found != wanted).sum() <= max(1, TOLERANCE * wanted.size) else np.inf
    return float(np.abs(found - wanted).max() / max(np.abs(wanted).max(), 1e-12))


def _images(shape: Shape, channels: int) -> Tensor:
    """Noise on large patches of colour: plain noise averages out, and would hide wrong pooling."""
    batch, height, width = shape
    generator = torch.Generator().manual_seed(0)
    patches = F.interpolate(torch.rand(batch, channels, 5, 5, generator=generator), (height, width))
    return 205 * patches + 50 * torch.rand(patches.shape, generator=generator)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return first_line(error)[:200]


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter logs its passes, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
