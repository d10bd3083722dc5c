"""Every row and its targets. A name's first word is a part of the whole run."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from densevit.benchmark.speed.backbones import backbone, classifier
from densevit.benchmark.speed.children import gpu_tests
from densevit.benchmark.speed.coco_scoring import coco_scoring
from densevit.benchmark.speed.exports import detr_bf16, detr_predictor, exported_upernet
from densevit.benchmark.speed.kernel_calls import KERNELS
from densevit.benchmark.speed.operators import detr_loss, kernel, sasa_layer
from densevit.benchmark.speed.rfdetr import rfdetr_step
from densevit.benchmark.speed.row import Row
from densevit.benchmark.speed.whole_models import precision_gain, step
from densevit.benchmark.speed.whole_runs import loading, whole_run
from densevit.errors import unknown_name

ADE, COCO = (512, 512), (800, 1216)
UNTUNED = {"small": (128, 128), "odd": (437, 651), "large": (1408, 1856)}
FAMILIES = ("mpvit", "swin")


def _rows() -> Iterator[Row]:
    yield Row("tests", gpu_tests)
    for family in FAMILIES:
        name, upernet = f"upernet-{family}", partial(step, f"{family}_upernet_ade20k", ADE)
        yield Row(f"{name}-train", partial(upernet, (2, 2)), 5, 2, dict(macs=0.6, working_memory=0.5))
        least = 3 if family == "swin" else 2.5
        yield Row(f"{name}-train16", partial(upernet, (16, 0)), least, at_most=dict(peak_memory=0.45))
        yield Row(
            f"{name}-predict", partial(upernet, (1, 1), training=False), 5, 2.4, dict(working_memory=0.4)
        )

    yield Row("backbone-mpvit", partial(backbone, "mpvit_small", ADE, (2, 2)), 3, 1.3, dict(operations=0.5))
    yield Row("backbone-mpvit16", partial(backbone, "mpvit_small", ADE, (16, 0)), 2)
    yield Row(
        "backbone-swin", partial(backbone, "swin_tiny", COCO, (2, 1)), 2, 1.6, dict(saved_activations=0.6)
    )
    yield Row("backbone-pvtv2", partial(backbone, "pvtv2_b2", COCO, (2, 1)), 1.5, 1.25)
    yield Row("backbone-vit", partial(classifier, "vit_small", "vit_small_patch16_224"), 1, 1)
    yield Row("backbone-mixer", partial(classifier, "mixer_base", "mixer_b16_224"), 1, 1)

    for family in FAMILIES:
        name, rcnn = f"maskrcnn-{family}", partial(step, f"{family}_maskrcnn_coco", COCO)
        yield Row(f"{name}-train", partial(rcnn, (2, 1)), 2, 1.4, synchronisations=6)
        yield Row(f"{name}-predict", partial(rcnn, (1, 1), training=False), 2, 1.4, synchronisations=6)

    yield Row("detr-train", partial(step, "detr_r50_coco", COCO, (2, 1)), 2, 1.15)
    yield Row("detr-loss", detr_loss, 5, 6, synchronisations=1)
    dino = partial(step, "dino_r50_coco", COCO, (2, 1), checked=(256, 320))  # more cells than queries
    yield Row("dino-train", dino, 1.5, 1.3, synchronisations=2)
    for name, config in (("rfdetr", "rfdetr_small_coco"), ("rfdetr-seg", "rfdetr_seg_small_coco")):
        yield Row(f"{name}-train", partial(rfdetr_step, config, (4, 1)), 2, 1.5, synchronisations=1)
        predict = partial(rfdetr_step, config, (1, 1), training=False)
        yield Row(f"{name}-predict", predict, 2, 1.5, synchronisations=1)
    for precision, least in dict(fp32=1.8, bf16=1.8, int8=3).items():
        yield Row(f"export-upernet-{precision}", partial(exported_upernet, precision), cpu=least)
    yield Row("export-detr", partial(detr_predictor, exported=True), cpu=2.2)
    yield Row("export-detr-bf16", partial(detr_bf16, exported=True), cpu=1)
    yield Row("predictor-detr", detr_predictor, 3, 2.2)
    yield Row("predictor-detr-bf16", detr_bf16, cpu=1)
    yield Row("sasa", sasa_layer, 5, 2, dict(working_memory=0.2))
    yield Row("evaluation", coco_scoring, cpu=30)
    yield Row("loading", partial(loading, "mpvit_upernet_ade20k"), 1, 1)
    for name in KERNELS:
        yield Row(f"kernel-{name}", partial(kernel, name), 1)

    for family in FAMILIES:
        config = f"{family}_upernet_ade20k"
        for label, size in UNTUNED.items():
            yield Row(f"sizes-{family}-{label}", partial(step, config, size, (1, 1), training=False))
        yield Row(f"precision-{family}", partial(precision_gain, config, ADE, 2))
        yield Row(f"compiled-{family}", partial(step, config, ADE, (2, 2), compiled=True), 2)
        large = partial(step, config, ADE, (16, 0), compiled=True)
        yield Row(f"compiled-{family}16", large, 2 if family == "swin" else 1.8)
        yield Row(f"run-{family}", partial(whole_run, config), 4)


ROWS = {row.name: row for row in _rows()}


def select(patterns: Sequence[str], on_gpu: bool = True) -> list[Row]:
    """The rows that match. With no pattern, all on a GPU, and on a CPU those with a target there."""
    chosen = set() if patterns else {name for name, row in ROWS.items() if on_gpu or row.cpu}
    for pattern in patterns:
        matches = {name for name in ROWS if fnmatchcase(name, pattern) or name.startswith(f"{pattern}-")}
        if not matches:
            raise unknown_name("row", pattern, ROWS)
        chosen |= matches
    return [row for name, row in ROWS.items() if name in chosen]
