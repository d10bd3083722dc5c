"""An exported graph as a torch module, for a model's own preprocessing and results to surround."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densevit.checkpoints.normalisation import reads_rgb
from densevit.console import say, warn
from densevit.errors import UserError
from densevit.runtimes import sessions
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.libraries import library


def swaps_channels(preprocessor: nn.Module, images: Tensor) -> bool:
    """Whether the model reads BGR, where a graph always takes RGB."""
    return images.shape[1] == 3 and not reads_rgb(preprocessor)


def levels_of(inputs: Tensor, preprocessor: nn.Module) -> Tensor:
    """Undoes the preprocessor's normalisation, since a graph does its own."""
    levels = (inputs * getattr(preprocessor, "std", 1.0)).add_(getattr(preprocessor, "mean", 0.0))
    return levels.flip(1) if swaps_channels(preprocessor, levels) else levels


class Graph(nn.Module):
    """Starts the fastest runtime for the device of its input and for autocast's type, when first called."""

    def __init__(self, file: ExportedFile, unused: Collection[str] = ()) -> None:
        super().__init__()
        self.file, self.unused = file, unused
        self.place = nn.Parameter(torch.empty(0), requires_grad=False)  # callers find the device by it
        self.runtime = ""
        self._sessions: dict[tuple[torch.device, torch.dtype | None], sessions.Session] = {}

    def forward(self, inputs: Tensor, preprocessor: Any) -> dict[str, Tensor]:
        """`inputs` come from `preprocessor`."""
        levels = levels_of(inputs, preprocessor)
        self._check_size(levels)
        session = self._session(inputs.device)
        parts = levels.float().contiguous().cpu().split(self.file.shape[0] or len(levels))
        with self._explained():
            results = [session(part.numpy()) for part in parts]
        joined = {name: np.concatenate([part[name] for part in results]) for name in results[0]}
        return {name: torch.from_numpy(array).to(inputs.device) for name, array in joined.items()}

    def _check_size(self, images: Tensor) -> None:
        height, width = self.file.shape[2:]
        if height and (height, width) != images.shape[2:]:
            raise UserError(
                f"{self.file.path} takes {height}x{width} pixels (height x width), and this image becomes "
                f"{images.shape[2]}x{images.shape[3]}. Export without --size, or with that one."
            )

    def _session(self, device: torch.device) -> sessions.Session:
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        if (device, dtype) not in self._sessions:
            self.runtime = self._fastest(device)
            has_bf16 = self.runtime == sessions.OPENVINO and self.file.precision != "fp16"
            if dtype and not (dtype == torch.bfloat16 and has_bf16):
                raise UserError(
                    f"{self.runtime} computes in the types that {self.file.path} states, and only OpenVINO "
                    "has bf16, for fp32 and INT8 files. Drop --precision here."
                )
            say(f"Running {self.file.path.name} in {self.runtime}{' at bf16' if dtype else ''}.")
            with self._explained():
                graph = self.file.graph(self.unused)
                graph, hint = (_in_bf16(graph), "dynamic") if dtype else (graph, "f32")
                session = sessions.start(self.runtime, graph, device.index or 0, hint)
            self._sessions[device, dtype] = session
        return self._sessions[device, dtype]

    def _fastest(self, device: torch.device) -> str:
        unfit = [self.file.metadata.get("fails_in")]
        # TensorRT builds an engine for each new size, and gives float32 graphs TF32.
        if not self.file.shape[2] or self.file.precision == "fp32":
            unfit.append(sessions.TENSORRT)
        if fit := [name for name in sessions.installed(device) if name not in unfit]:
            return fit[0]
        if device.type == "cpu":
            raise UserError(f"Nothing installed can run {self.file.path}. Run `pip install onnxruntime`.")
        warn("An export runs on a GPU only with the package onnxruntime-gpu, so this one runs on the CPU.")
        return self._fastest(torch.device("cpu"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the runtimes' errors share no base class
            reason = sessions.reason(error)
            raise UserError(
                f"{self.runtime} could not run {self.file.path} ({reason}). Use the checkpoint instead."
            ) from error


def _in_bf16(graph: bytes | str) -> bytes:
    """OpenVINO's own bf16 would round boxes and sampling positions by several pixels."""
    onnx, ir = library("onnx"), library("onnx_ir")
    from densevit.runtimes.narrowing import narrowed

    model = ir.from_proto(onnx.load_from_string(graph) if isinstance(graph, bytes) else onnx.load(graph))
    return ir.to_proto(narrowed(model, ir.DataType.BFLOAT16)).SerializeToString()
