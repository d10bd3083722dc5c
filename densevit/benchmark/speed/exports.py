"""Rows for deployment: an exported UperNet beside the stock model's graph, and DETR from a photo to boxes."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from mmengine import Config
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from densevit.benchmark.measurement import Figures
from densevit.benchmark.models import random_model, relative_error
from densevit.benchmark.setting import Setting
from densevit.benchmark.speed.peers import configs_for
from densevit.benchmark.speed.row import NotRun, Trial, within_tolerance
from densevit.configure.loading import load_config
from densevit.console import quiet
from densevit.engine.hardware.device import autocast
from densevit.engine.hardware.timing import time_alternately
from densevit.inference.predictor import Predictor
from densevit.runtimes import sessions

SIZE, SMALL_SIZE, PHOTO = (512, 512), (64, 64), (480, 640)
WARMUP_CALLS, LEAST_CALLS = 2, 7  # a runtime's first calls choose its kernels
_folder = cache(TemporaryDirectory)  # rows share their files, which take long to make


def exported_upernet(precision: str, trial: Trial) -> Figures:
    """An image to its label map. The peer's graph has the fixed size that suits a runtime best."""
    setting, size = trial.setting, SMALL_SIZE if trial.setting.small else SIZE
    runtime = _cpu_runtime(setting, bf16=precision != "fp32")
    ours, theirs = _upernet_files(setting, size)
    image = _picture(size)
    levels = image.transpose(2, 0, 1)[None].astype(np.float32)
    logits = [torch.tensor(sessions.start(runtime, str(file))(levels)["logits"]) for file in (ours, theirs)]
    error = within_tolerance(relative_error(logits[:1], logits[1:]))
    # The peer gets the runtime's own bf16, which is faster than ours and rounds positions too.
    peer = sessions.start(runtime, str(theirs), hint="f32" if precision == "fp32" else "bf16", as_it_is=True)
    if precision == "int8":
        ours = _quantised(ours, levels)
    predict = Predictor(ours, None, "cpu", "bf16" if precision == "bf16" else "fp32")
    sides = _timed(dict(ours=lambda: predict(image), peer=lambda: peer(levels)), setting)
    note = f"in {runtime}" + "; the peer is in bf16" * (precision == "int8")
    return dict(work=f"swin_upernet_ade20k, 1x{size[0]}x{size[1]}", note=note, error=error, sides=sides)


def detr_predictor(trial: Trial, exported: bool = False) -> Figures:
    """Against transformers' image processor, model and post-processing, with the same weights."""
    import transformers

    setting, photo = trial.setting, Image.fromarray(_picture(PHOTO))
    predict, note = _detr_predictor(setting, exported, setting.precision)
    peer = _transformers_detr().to(setting.device)
    longer, shorter = predict.dataset["pipeline"][1]["scale"]
    processor = transformers.DetrImageProcessor(size=dict(shortest_edge=shorter, longest_edge=longer))

    @torch.no_grad()
    def run_peer(photo: Image.Image) -> Any:
        with autocast(setting.device, setting.precision):
            outputs = peer(**processor(photo, return_tensors="pt").to(setting.device))
        return processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])[0]

    result: Figures = dict(
        work=f"detr_r50_coco, a {PHOTO[1]}x{PHOTO[0]} photo", note=f"{note}; peer: transformers"
    )
    if setting.precision == "fp32":  # at a size that neither side resizes, each in its own way
        square = photo.resize((shorter, shorter))
        scores = (
            torch.tensor(predict(square).scores),
            run_peer(square)["scores"].cpu().sort(descending=True)[0],
        )
        result |= dict(error=within_tolerance(relative_error(scores[:1], scores[1:])))
    return result | dict(
        sides=_timed(dict(ours=lambda: predict(photo), peer=lambda: run_peer(photo)), setting)
    )


def detr_bf16(trial: Trial, exported: bool = False) -> Figures:
    """Our own Predictor in bf16 against float32."""
    setting, photo = trial.setting, _picture(PHOTO)
    if not (setting.on_gpu or torch.cpu._is_avx512_bf16_supported()):
        raise NotRun("this CPU has no bf16")
    (narrow, note), (wide, _) = (_detr_predictor(setting, exported, name) for name in ("bf16", "fp32"))
    sides = _timed(dict(ours=lambda: narrow(photo), peer=lambda: wide(photo)), setting)
    work = f"detr_r50_coco, a {PHOTO[1]}x{PHOTO[0]} photo"
    return dict(work=work, note=f"{note}; the peer is ours in fp32", sides=sides)


def _detr_predictor(setting: Setting, exported: bool, precision: str) -> tuple[Predictor, str]:
    config = load_config("detr_r50_coco")
    if setting.small:
        config.test_dataloader.dataset.pipeline[1]["scale"] = (96, 64)
    source = _saved("detr", _transformers_detr().state_dict)
    if not exported:
        eager = setting.compile == "off"
        return Predictor(config, source, setting.device, precision, compile=not eager), "the checkpoint"
    runtime = _cpu_runtime(setting, bf16=precision == "bf16")
    return Predictor(config, _export(config, source), "cpu", precision), f"the export, in {runtime}"


def _transformers_detr() -> Any:
    if not find_spec("transformers"):
        raise NotRun("no peer: install transformers")
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    torch.manual_seed(0)
    stated = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=80)
    model = DetrForObjectDetection(stated).eval()
    for name, weight in model.state_dict().items():
        if name.endswith("layer.2.normalization.weight"):  # or random values would double in every block
            weight.fill_(0.25)
    return model


def _upernet_files(setting: Setting, size: tuple[int, int]) -> tuple[Path, Path]:
    """Our export, which is not to resize the image, and the stock model's graph with the same weights."""
    from densevit.inference.export.networks import Network
    from densevit.inference.export.tracing import save, trace

    config, stock = configs_for("swin_upernet_ade20k", Trial(setting, {}, ()))
    config.test_dataloader.dataset.pipeline[1]["scale"] = size
    name = f"upernet{size[0]}"
    if not (path := Path(_folder().name, f"{name}_stock.onnx")).exists():
        assert stock is not None
        peer: Any = random_model(stock, size).eval()
        _saved(name, peer.state_dict)

        def label_maps(images: Tensor) -> dict[str, Tensor]:
            logits = peer.decode_head(peer.extract_feat(images))
            return dict(labels=F.interpolate(logits, size, mode="bilinear").argmax(1), logits=logits)

        peer.exported, images = label_maps, torch.zeros(1, 3, *size)
        network = Network(peer, peer.data_preprocessor)
        shapes = dict(images=images.shape, labels=(1, *size), logits=(1, 150, size[0] // 4, size[1] // 4))
        save(trace(network, images, shapes), path)
    return _export(config, path.with_name(f"{name}.pth")), path


def _saved(name: str, state: Callable[[], Any]) -> Path:
    if not (path := Path(_folder().name, f"{name}.pth")).exists():
        torch.save(state(), path)
    return path


def _export(config: Config, weights: Path) -> Path:
    from densevit.inference.export.networks import network_of
    from densevit.inference.export.writing import write_onnx

    if not (path := weights.with_suffix(".onnx")).exists():
        with quiet():
            write_onnx(network_of(config, weights), path)
    return path


def _quantised(path: Path, levels: np.ndarray) -> Path:
    """With every layer in INT8. Random weights have no score to keep."""
    if not find_spec("nncf"):
        raise NotRun("install densevit[int8]")
    from densevit.inference.export.int8 import forms
    from densevit.inference.export.tracing import save

    save(next(forms(path, [levels]))[1], small := path.with_stem(f"{path.stem}_int8"))
    return small


def _cpu_runtime(setting: Setting, bf16: bool) -> str:
    runtimes = sessions.installed(torch.device("cpu"))
    if setting.on_gpu:
        raise NotRun("this row is for a CPU")
    if sessions.ONNX_RUNTIME not in runtimes or (bf16 and sessions.OPENVINO not in runtimes):
        raise NotRun("install densevit[export,openvino]")
    return runtimes[0]


def _picture(size: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def _timed(works: dict[str, Callable[[], Any]], setting: Setting) -> Figures:
    """Times alone: a runtime hides its memory and its operations from torch's profiler."""
    calls = setting.timed_calls if setting.small or setting.repeats else max(setting.timed_calls, LEAST_CALLS)
    timings = time_alternately(works, setting.device, calls, 0 if setting.small else WARMUP_CALLS)
    return {side: dict(time=asdict(timing)) for side, timing in timings.items()}
