"""Each runtime as a function from images to named arrays. None lowers the precision unless asked."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from densevit.runtimes.libraries import library
from densevit.runtimes.winograd import use_winograd

Session = Callable[[np.ndarray], dict[str, np.ndarray]]

OPENVINO, ONNX_RUNTIME, CUDA, TENSORRT = "OpenVINO", "ONNX Runtime", "CUDA", "TensorRT"


def installed(device: torch.device) -> list[str]:
    """The runtimes for a device, fastest first."""
    if device.type == "cpu":
        packages = {OPENVINO: "openvino", ONNX_RUNTIME: "onnxruntime"}
        return [name for name, package in packages.items() if find_spec(package)]
    providers = library("onnxruntime").get_available_providers() if find_spec("onnxruntime") else []
    names = {TENSORRT: "TensorrtExecutionProvider", CUDA: "CUDAExecutionProvider"}
    return [name for name, provider in names.items() if provider in providers]


def start(
    runtime: str, graph: bytes | str, gpu: int = 0, hint: str = "f32", as_it_is: bool = False
) -> Session:
    """`graph` is a serialised model or its path. `hint` is OpenVINO's type, or "dynamic" for the graph's.

    With `as_it_is`, OpenVINO runs it as it would without densevit.
    """
    if runtime == OPENVINO:
        return _openvino(graph, hint, as_it_is)
    cuda = [("CUDAExecutionProvider", dict(device_id=gpu, use_tf32=0, cudnn_conv_algo_search="HEURISTIC"))]
    tensorrt = [("TensorrtExecutionProvider", dict(device_id=gpu)), *cuda]
    providers: dict[str, list[Any]] = {ONNX_RUNTIME: [], CUDA: cuda, TENSORRT: tensorrt}
    return _onnx_runtime(graph, providers[runtime])


def reason(error: Exception) -> str:
    """A runtime's message ends with its cause."""
    return str(error).strip().rpartition("\n")[2][-200:].rstrip(".")


@cache
def _core() -> Any:
    """The process's one OpenVINO core.

    Each core installs a stack for signal handlers, and on release puts back the one before it. Two that are
    released oldest first leave a freed stack in place, and the next signal, such as Ctrl-C, is fatal.
    """
    return library("openvino").Core()


def _openvino(graph: bytes | str, hint: str, as_it_is: bool) -> Session:
    core = _core()
    model = core.read_model(graph)
    settings = dict(
        INFERENCE_PRECISION_HINT=hint,
        DYNAMIC_QUANTIZATION_GROUP_SIZE=0,
        INFERENCE_NUM_THREADS=torch.get_num_threads(),
    )
    names = [output.get_node().get_friendly_name().partition("/")[0] for output in model.outputs]

    def compile_for(shape: Any) -> Any:
        copy = model.clone()
        copy.reshape(shape)
        if not as_it_is:
            use_winograd(copy)
        return core.compile_model(copy, "CPU", settings)

    general = compile_for(model.input().get_partial_shape())
    calls: Counter[tuple[int, ...]] = Counter()
    tried: dict[tuple[int, ...], Any] = {}

    def infer(compiled: Any, images: np.ndarray) -> dict[str, np.ndarray]:
        outputs = compiled.create_infer_request().infer(images, share_inputs=True)
        return dict(zip(names, outputs.values(), strict=True))

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        """The first shape that recurs gets faster code of its own, which 2026.5 sometimes gets wrong."""
        outputs = infer(tried.get(images.shape, general), images)
        calls[images.shape] += 1
        if not tried and calls[images.shape] > 1 and model.is_dynamic():
            special = compile_for(list(images.shape))
            tried[images.shape] = special if _agree(infer(special, images), outputs) else general
        return outputs

    return run


def _agree(found: dict[str, np.ndarray], wanted: dict[str, np.ndarray]) -> bool:
    """Within what bf16 and INT8 may round."""
    floats = {name: array for name, array in wanted.items() if array.dtype.kind == "f"}
    return all(np.abs(found[name] - x).max() <= 0.03 * np.abs(x).max() for name, x in floats.items())


def _onnx_runtime(graph: bytes | str, providers: list[Any]) -> Session:
    onnxruntime = library("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's threads run next
    session = onnxruntime.InferenceSession(graph, options, [*providers, "CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(None, dict(images=images)), strict=True))
