"""Writes INT8 into a graph as pairs of QuantizeLinear and DequantizeLinear, which NNCF calibrates.

Only products with weights are quantised, and as TensorRT takes them: signed, with no zero point, and with one
scale for an activation and one for each output channel of a weight.
"""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.numpy_helper import from_array, to_array
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from densevit.errors import UserError, first_line
from densevit.inference.export.tracing import silence
from densevit.runtimes import sessions
from densevit.runtimes.libraries import library
from densevit.runtimes.narrowing import PRODUCTS, roundable

PARTS = 8  # runs of layers, each of which is in INT8 or not
PARTS_TRIED = (8, 7, 6, 4, 2)
RANKING_IMAGES = 4


def forms(path: Path, images: Sequence[np.ndarray]) -> Iterator[tuple[str, ir.Model]]:
    """First all layers in INT8, and then fewer: those that disturb the outputs most go back to float32."""
    # NNCF finds some constants only among the weights.
    model = passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(ir.load(path)).model
    wide, graph, allowed = (
        ir.to_proto(ir.external_data.load_to_model(model)),
        model.graph,
        roundable(model.graph),
    )
    layers = [
        str(node.name) for node in graph if node in allowed and node.op_type in PRODUCTS and _suits(node)
    ]
    quantised = _signed(_calibrated(wide, layers, images))
    parts = [part.tolist() for part in np.array_split(layers, min(PARTS, len(layers)))]
    for count in dict.fromkeys(min(count, len(parts)) for count in PARTS_TRIED):
        kept = [layer for part in parts[:count] for layer in part]
        yield f"int8, {len(kept)} of {len(layers)} layers", _keeping(quantised, kept)
        if count == len(parts):
            wanted = _responses(ir.from_proto(wide), images)
            parts.sort(key=lambda part: np.abs(_responses(_keeping(quantised, part), images) - wanted).mean())


def _suits(node: ir.Node) -> bool:
    """A grouped convolution is cheap, and its input would need a scale for each channel."""
    weight = ir.convenience.get_const_tensor(node.inputs[1])
    rank = 4 if node.op_type == "Conv" else 2
    return weight is not None and len(weight.shape) == rank and node.attributes.get_int("group", 1) == 1


def _calibrated(
    model: onnx.ModelProto, layers: Collection[str], images: Sequence[np.ndarray]
) -> onnx.ModelProto:
    library("onnxruntime")  # or NNCF would import it, with its telemetry on
    nncf = library("nncf")
    others = [node.name for node in model.graph.node if node.name not in layers]
    try:
        with silence():
            return nncf.quantize(
                model,
                nncf.Dataset(images, lambda image: dict(images=image.astype(np.float32))),
                subset_size=len(images),
                preset=nncf.QuantizationPreset.PERFORMANCE,  # symmetric
                model_type=nncf.ModelType.TRANSFORMER,  # moves the outliers of activations into the weights
                ignored_scope=nncf.IgnoredScope(names=others, validate=False),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    overflow_fix=nncf.OverflowFix.DISABLE,
                    # These two would keep a layer from going back to float32.
                    disable_bias_correction=True,
                    backend_params=dict(compress_weights=False),
                ),
            )
    except Exception as error:  # NNCF's errors share no base class
        raise UserError(
            f"NNCF could not quantise this model ({first_line(error)}). Try --precision fp16."
        ) from error


def _signed(model: onnx.ModelProto) -> onnx.ModelProto:
    """NNCF gives an activation that is never negative an unsigned type, which TensorRT does not take."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and weights[node.input[2]].data_type == onnx.TensorProto.UINT8:
            scale, zero = (weights[name] for name in node.input[1:])
            scale.CopyFrom(from_array(np.asarray(to_array(scale) * (255 / 127), np.float32), scale.name))
            zero.CopyFrom(from_array(to_array(zero).astype(np.int8), zero.name))
    del model.graph.value_info[:]
    return model


def _keeping(quantised: onnx.ModelProto, layers: Collection[str]) -> ir.Model:
    """With only `layers` in INT8, and their weights stored as such."""
    model = ir.from_proto(quantised)
    for node in model.graph:
        for index, value in enumerate(() if node.name in layers else node.inputs):
            if value and (source := value.producer()) and source.op_type == "DequantizeLinear":
                node.replace_input_with(index, source.inputs[0].producer().inputs[0])
    passes.RemoveUnusedNodesPass()(model)
    with silence():
        optimizer.fold_constants(model, should_fold=lambda node: node.op_type == "QuantizeLinear")
    return passes.RemoveUnusedNodesPass()(model).model


def _responses(model: ir.Model, images: Sequence[np.ndarray]) -> np.ndarray:
    """The logits for a few images, or a detector's scores in order."""
    runtime = sessions.installed(torch.device("cpu"))[0]
    session = sessions.start(runtime, ir.to_proto(model).SerializeToString())
    outputs = (session(image.astype(np.float32)) for image in images[:RANKING_IMAGES])
    return np.concatenate([(o["logits"] if "logits" in o else np.sort(o["scores"])).ravel() for o in outputs])
