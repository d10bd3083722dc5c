"""Writes a network as ONNX, and only if the runtimes reproduce torch's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch

from densevit.errors import UserError, first_line
from densevit.inference.export.checking import ExportError, Probes, Shape
from densevit.inference.export.metadata import describe
from densevit.inference.export.networks import Network
from densevit.inference.export.proof import Proof, Score, score_table
from densevit.inference.export.tracing import save, trace
from densevit.runtimes import sessions

# The first is traced. The others differ from it in all that code may branch on: a batch of one, sides that
# strides and windows divide, maps smaller than a window or a pooling grid, and a size in real use.
FREE_SHAPES = ((2, 261, 327), (1, 448, 224), (3, 32, 70), (1, 512, 683))


@dataclass(frozen=True)
class Exported:
    path: Path
    outputs: Sequence[str]
    checked: Sequence[Shape]
    runtimes: Sequence[str]  # those that reproduced torch
    difference: float  # the largest, as a share of the output's largest value
    not_free: str | None = None  # why free sizes failed, if they did
    scores: Sequence[Score] = ()  # the checkpoint's and the file's, if there was data

    def __str__(self) -> str:
        sizes = [*dict.fromkeys(f"{height}x{width}" for _, height, width in self.checked)]
        images = "any batch" if len(self.checked) > 1 else "one image"
        takes = "any batch, height and width" if sizes[1:] else f"{images} of fixed size, {sizes[0]}"
        lines = [
            self.not_free
            and f"This model does not export with free sizes: {self.not_free}. --size chooses the fixed one.",
            f"In {' and '.join(self.runtimes)}, the fp32 graph is within {self.difference:.1e} of torch, "
            f"relative to the largest value, at {', '.join(sizes)}.",
            self.scores and score_table(self.scores),
            f"Wrote {self.path}. It takes {takes}, and gives {', '.join(self.outputs)}.",
        ]
        return "\n".join(str(line) for line in lines if line)


def write_onnx(
    network: Network, path: Path, size: Sequence[int] | None = None, proof: Proof | None = None
) -> Exported:
    """Batch, height and width are free. If that fails, or with a `size`, the graph takes one size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft = Path(folder, path.name)
        result = _first_that_exports(network, draft, size)
        scores = proof.finish(draft) if proof else ()
        for file in draft.parent.iterdir():
            file.replace(path.with_name(file.name))
    return replace(result, path=path, scores=scores)


def _first_that_exports(network: Network, draft: Path, size: Sequence[int] | None) -> Exported:
    height, width = size or network.one_size or network.usual_size
    not_free = None
    if not size:
        try:
            shapes = [(2, height, width), (1, height, width)] if network.one_size else FREE_SHAPES
            return _write(network, draft, shapes)
        except ExportError as error:
            not_free = str(error)
    try:
        return replace(_write(network, draft, [(1, height, width)]), not_free=not_free)
    except ExportError as error:
        raise UserError(f"This model cannot be exported, so nothing was written: {error}.") from error


def _write(network: Network, draft: Path, shapes: Sequence[Shape]) -> Exported:
    probes = Probes(network, shapes)
    model = _traced(probes)
    model.metadata_props.update(describe(network))
    save(model, draft)
    errors = {sessions.ONNX_RUNTIME: probes.check(sessions.ONNX_RUNTIME, draft)}
    if sessions.OPENVINO in sessions.installed(torch.device("cpu")):
        try:
            errors[sessions.OPENVINO] = probes.check(sessions.OPENVINO, draft)
        except ExportError as error:
            print(f"densevit will not run this file in OpenVINO: {error}.")
            model.metadata_props["fails_in"] = sessions.OPENVINO
            save(model, draft)
    return Exported(
        draft, [str(value.name) for value in model.graph.outputs], shapes, [*errors], max(errors.values())
    )


def _traced(probes: Probes) -> ir.Model:
    """An axis is free if it differs between the examples."""
    batches, expected = zip(*(probes.example(shape, 0) for shape in probes.shapes), strict=True)
    shapes = dict(images=[images.shape for images in batches])
    shapes |= {name: [outputs[name].shape for outputs in expected] for name in expected[0]}
    batch, _, height, width = zip(*shapes["images"], strict=True)
    names = {batch: "batch", height: "height", width: "width"}
    axes = {
        name: [
            names.get(sizes) or f"{name}_{axis}" if len(set(sizes)) > 1 else int(sizes[0])
            for axis, sizes in enumerate(zip(*examples, strict=True))
        ]
        for name, examples in shapes.items()
    }
    try:
        return trace(probes.network, batches[0], axes)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ExportError(f"the exporter failed ({first_line(error)[:200]})") from error
