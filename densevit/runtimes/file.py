"""Reads an exported file: what it says of its model, and the part of its graph that prediction needs."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from densevit.checkpoints.reading import Source
from densevit.errors import UserError, first_line
from densevit.runtimes.libraries import library


def is_export(source: Source) -> bool:
    return Path(source).suffix.lower() == ".onnx"


class ExportedFile:
    """`meta` is a checkpoint's. `shape` is the input's, with None for a free axis."""

    def __init__(self, source: Source) -> None:
        self.path = Path(source).expanduser()
        if not self.path.is_file():
            raise UserError(f"There is no file at {source}. An export is given by its path on this machine.")
        model = self._read()
        self._check_weights(model)
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.precision = self.metadata.get("precision", "fp32")
        self.outputs = [output.name for output in model.graph.output]
        if [value.name for value in model.graph.input] != ["images"]:
            raise UserError(f"{source} was not written by `densevit export`. Export a checkpoint with that.")
        self.shape = [axis.dim_value or None for axis in model.graph.input[0].type.tensor_type.shape.dim]
        try:
            classes = json.loads(self.metadata.get("classes", "[]"))
            self.meta = {"dataset_meta": dict(classes=classes), **json.loads(self.metadata.get("meta", "{}"))}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"The metadata of {source} is damaged. Export the model again.") from error

    def graph(self, unused: Collection[str] = ()) -> bytes | str:
        """Without the work for `unused` outputs; or the path, where the whole file has to run."""
        if not unused:
            return str(self.path)
        model = self._read()
        graph = model.graph
        branches = any(node.op_type in ("If", "Loop") for node in graph.node)  # they read values unlisted
        if branches or any(weight.external_data for weight in graph.initializer):
            return str(self.path)
        needed = {name for name in self.outputs if name not in unused}
        for index in reversed(range(len(graph.output))):
            if graph.output[index].name in unused:
                del graph.output[index]
        for index in reversed(range(len(graph.node))):
            if needed.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                needed.update(graph.node[index].input)
        return model.SerializeToString()

    def _check_weights(self, model: Any) -> None:
        """Those of a large model are in a second file, which is easily left behind."""
        for weight in filter(lambda weight: weight.external_data, model.graph.initializer):
            stated = {entry.key: entry.value for entry in weight.external_data}
            file = self.path.parent / stated.get("location", "")
            end = sum(int(stated[key]) for key in ("offset", "length") if stated.get(key, "").isdecimal())
            if not file.is_file() or file.stat().st_size < end:
                raise UserError(
                    f"The weights of {self.path} are in {file}, which is missing or cut off. Copy it again."
                )

    def _read(self) -> Any:
        onnx = library("onnx")
        try:
            model = onnx.load(self.path, "protobuf", load_external_data=False)
            if not model.HasField("graph"):
                raise ValueError("it has no graph")
            return model
        except Exception as error:  # protobuf's errors differ between its implementations
            raise UserError(
                f"{self.path} is not a whole ONNX file ({first_line(error)}). Copy or export it again."
            ) from error
