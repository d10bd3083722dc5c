"""Work that is done once on our mmcv operations, and once by an interpreter with a compiled mmcv.

There it runs as `against_compiled.py FOLDER`, on the configs in that folder, and writes `compiled.pt`.
"""

import itertools
import sys
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmengine import Config
from mmengine.runner import Runner

import densevit  # noqa: F401  (must leave a compiled extension alone)


def operations():
    """Those that a CPU build of mmcv has."""
    from mmcv import ops

    random = np.random.default_rng(0)
    corners = random.uniform(-10, 100, (300, 2))
    boxes = torch.tensor(np.hstack([corners, corners + random.uniform(1, 60, (300, 2))])).float()
    scores, labels = torch.tensor(random.random(300)).float(), torch.arange(300) % 2
    results = {f"nms {offset}": ops.nms(boxes, scores, 0.3, offset, 0.1) for offset in (0, 1)}
    results["batched nms"] = ops.batched_nms(boxes, scores, labels, dict(iou_threshold=0.5))
    for ratio, aligned in [(0, True), (2, True), (0, False)]:
        features = torch.tensor(random.normal(size=(2, 5, 27, 31)), dtype=torch.float32, requires_grad=True)
        pooled = ops.roi_align(
            features, torch.column_stack([labels, boxes]), (7, 5), 0.25, ratio, "avg", aligned
        )
        results[f"roi align {ratio} {aligned}"] = (
            pooled.detach(),
            *torch.autograd.grad(pooled.square().sum(), features),
        )
    for offset, method in itertools.product((0, 1), ("naive", "linear", "gaussian")):
        results[f"soft nms {offset} {method}"] = ops.soft_nms(boxes, scores, 0.3, 0.5, 0.05, method, offset)
    results["batched soft nms"] = ops.batched_nms(boxes, scores, labels, dict(type="soft_nms"))
    results["nms match"] = ops.nms_match(torch.column_stack([boxes, scores]), 0.4)

    def record(name, function, *shapes, scales=(1,) * 5):
        inputs = [
            scale * torch.tensor(random.normal(size=shape))
            for shape, scale in zip(shapes, scales, strict=False)
        ]
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        results[name] = output.detach(), *torch.autograd.grad(output.square().sum(), inputs)

    for case in range(40):
        groups, moves, *kernel = random.integers(1, 4, 4).tolist()
        stride, padding, dilation = (tuple(pair) for pair in random.integers(1, 3, (3, 2)).tolist())
        x, weight = (2, groups * moves, *random.integers(5, 12, 2)), (2 * groups, moves, *kernel)
        size = torch.conv2d(
            torch.zeros(x), torch.zeros(weight), None, stride, padding, dilation, groups
        ).shape[2:]
        conv, taps = (stride, padding, dilation, groups, moves), moves * kernel[0] * kernel[1]
        scales = 1, 2 * (case % 2), 1, 1, 1  # offsets of zero put every sample on a kink
        shapes = x, (2, 2 * taps, *size), weight
        record(f"dcn {case}", lambda *a, conv=conv: ops.deform_conv2d(*a, *conv), *shapes, scales=scales)
        size = [side + 3 * (case % 3 == 0) for side in size]  # as in DyHead
        shapes = x, (2, 2 * taps, *size), (2, taps, *size), weight, weight[:1]
        record(
            f"dcnv2 {case}",
            lambda *a, conv=conv: ops.modulated_deform_conv2d(*a, *conv),
            *shapes,
            scales=scales,
        )
    for kind, window in itertools.product(("collect", "distribute"), [(3, 4), (9, 7), (12, 1)]):
        record(f"psa {kind} {window}", ops.PSAMask(kind, window), (2, window[0] * window[1], 5, 4))
    return results


def stock_run(path):
    """Trains and validates in mmengine's own Runner, and gives the scores and the first step's losses."""
    runner = Runner.from_cfg(Config.fromfile(path))
    with torch.no_grad():  # versions of torch differ in their random numbers
        random = np.random.default_rng(0)
        runner.model.init_weights()
        runner.model.init_weights = lambda: None
        for _, parameter in sorted(runner.model.named_parameters()):
            spread = 0.5 * parameter[0].numel() ** -0.5
            parameter.copy_(torch.tensor(random.normal(0, spread, parameter.shape)))
    runner.train()
    logs = runner.message_hub.log_scalars
    losses = {key: float(log.data[0][0]) for key, log in logs.items() if "loss" in key}
    return dict(losses=losses, scores=sorted(key for key in logs if key.startswith("val/")))


def everything(folder):
    return dict(
        operations=operations(), **{name: stock_run(folder / f"{name}.py") for name in ("det", "seg")}
    )


if __name__ == "__main__":
    # conda-forge has only mmcv 2.2.0 for this Python, and the hosts refuse that number.
    mmcv.__version__ = "2.1.0"
    results = everything(Path(sys.argv[1]))
    torch.save(dict(results, extension=sys.modules["mmcv._ext"].__file__), Path(sys.argv[1], "compiled.pt"))
