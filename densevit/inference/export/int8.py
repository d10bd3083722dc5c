"""Writes INT8 into a graph as pairs of QuantizeLinear and DequantizeLinear, which NNCF calibrates.

Only products with weights are quantised, and as TensorRT takes them: signed, with no zero point, and with one
scale for an activation and one for each output channel of a weight.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from math import prod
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

PARTS = 8  # runs of layers with as much work, each of which is in INT8 or not
PARTS_TRIED = (8, 7, 6, 4, 2, 1)
# The cheapest layers would add error and save no time: up to this share, of those with fewer multiplications.
LEFT_OUT, WORTH_QUANTISING = 0.05, 1e8
RANKING_IMAGES = 4


def forms(path: Path, images: Sequence[np.ndarray]) -> Iterator[tuple[str, ir.Model]]:
    """First all parts in INT8, and then fewer: those that disturb the outputs most go back to float32."""
    # NNCF finds some constants only among the weights.
    lifting = passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    wide = ir.to_proto(ir.external_data.load_to_model(lifting(ir.load(path)).model))
    work = _work(wide, images[0])
    parts = _parts(work)
    quantised = _signed(_calibrated(wide, [layer for part in parts for layer in part], images))
    for count in dict.fromkeys(min(count, len(parts)) for count in PARTS_TRIED):
        kept = [layer for part in parts[:count] for layer in part]
        share = sum(map(work.__getitem__, kept)) / sum(work.values())
        yield f"int8 for {share:.0%} of the work", _keeping(quantised, kept)
        if count == len(parts):
            wanted = _responses(ir.from_proto(wide), images)
            parts.sort(key=lambda part: np.abs(_responses(_keeping(quantised, part), images) - wanted).mean())


def _work(wide: onnx.ModelProto, image: np.ndarray) -> dict[str, int]:
    """Each layer that suits INT8, in order, and its multiplications."""
    model = ir.from_proto(wide)
    allowed = roundable(model.graph)
    depths = {node: depth for node in model.graph if node in allowed and (depth := _depth(node))}
    if not depths:
        raise UserError("This model has no layer that suits INT8. Try --precision fp16.")
    for node in depths:
        size = ir.val(f"size of {node.name}", ir.DataType.INT64, ir.Shape([]))
        model.graph.append(ir.node("Size", node.outputs, outputs=[size]))
        model.graph.outputs.append(size)
    session = sessions.start(sessions.ONNX_RUNTIME, ir.to_proto(model).SerializeToString())
    sizes = session(image.astype(np.float32))
    return {str(node.name): depth * int(sizes[f"size of {node.name}"]) for node, depth in depths.items()}


def _depth(node: ir.Node) -> int:
    """The multiplications for each output of a product that suits INT8, or 0.

    A grouped convolution would need a scale for each input channel. One that reads the image's few bands
    costs DETR more accuracy than any other layer. OpenVINO 2026.5 miscomputes one that reads a Concat.
    """
    weight = ir.convenience.get_const_tensor(node.inputs[1]) if node.op_type in PRODUCTS else None
    if weight is None:
        return 0
    shape = weight.shape.numpy()
    if node.op_type == "Conv":
        is_joined = any(source.op_type == "Concat" for source in node.predecessors())
        return 0 if is_joined or shape[1] <= 4 or node.attributes.get_int("group", 1) > 1 else prod(shape[1:])
    return shape[node.attributes.get_int("transB", 0)] if len(shape) == 2 else 0


def _parts(work: dict[str, int]) -> list[list[str]]:
    rising = sorted(work, key=work.__getitem__)
    totals = np.cumsum([work[layer] for layer in rising])
    cheap = rising[: np.searchsorted(totals, LEFT_OUT * totals[-1])]
    layers = [layer for layer in work if layer not in cheap or work[layer] >= WORTH_QUANTISING]
    kept = np.array([work[layer] for layer in layers])
    places = (PARTS * (kept.cumsum() - kept / 2) / kept.sum()).astype(int)
    return [[*compress(layers, places == place)] for place in np.unique(places)]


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
                    smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(convolution=0.5, matmul=0.5),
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
    runtime = sessions.installed(torch.device("cpu"))[0]
    session = sessions.start(runtime, ir.to_proto(model).SerializeToString())
    outputs = (session(image.astype(np.float32)) for image in images[:RANKING_IMAGES])
    return np.concatenate([_comparable(each).ravel() for each in outputs])


def _comparable(outputs: dict[str, np.ndarray]) -> np.ndarray:
    """Objects come in any order, so their scores, and the corners weighted by those, are sorted."""
    if "boxes" not in outputs:
        return outputs["logits"]
    scores = outputs["scores"][..., None]
    return np.sort(np.dstack([scores, scores * outputs["boxes"]]), axis=1)
