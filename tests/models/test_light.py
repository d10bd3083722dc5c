"""The light segmentor and detector."""

import numpy as np
import pytest
import torch
from mmdet.models.losses import GIoULoss, QualityFocalLoss
from tiny_backbones import TINY
from tiny_light import tiny_light
from torch.nn import functional as F
from torchvision.ops import box_iou, roi_align

from densevit.benchmark.synchronisations import count_synchronisations
from densevit.engine.compilation import compiled_parts
from densevit.engine.hardware.device import send, to_device
from densevit.engine.step import TrainStep
from densevit.models.detection.light import _voted
from densevit.models.detection.light_heads import MASK_SIDE, BoxMaskHead, CellHead
from densevit.models.detection.light_loss import BOX_WEIGHT, CellLoss, masks_in_boxes
from densevit.ops import backend
from densevit.ops.attention import attention
from densevit.tasks import task_of

BOXES = torch.tensor([[[8.0, 8, 56, 60], [61, 21, 63, 23], [0, 0, 0, 0]]])
LABELS = torch.tensor([[0, 1, -1]])


def cells():
    return CellHead(4, 8, 2)(torch.randn(1, 4, 4, 6), torch.randn(1, 8, 8, 12))


def test_each_object_gets_cells_however_small_and_padding_gets_none():
    found = cells()
    given = CellLoss().assign(found.centres, BOXES, LABELS)
    taken = given.shares[0] > 0
    large, small, padding = (found.centres[taken & (given.objects[0] == n)] for n in range(3))
    assert len(large) > len(small) > 0
    assert ((large > BOXES[0, 0, :2]) & (large < BOXES[0, 0, 2:])).all()
    assert (small - torch.tensor([62, 22])).abs().max() < 8
    assert len(padding) == 0


def test_the_losses_are_mmdet_s():
    found = cells()
    losses, given = CellLoss().of(found, BOXES, LABELS)
    weights, objects = given.weights[0], given.objects[0]
    quality = box_iou(found.boxes[0].detach(), BOXES[0, objects]).diag()
    labels, total = LABELS[0, objects].where(weights > 0, 2), (weights > 0).sum()
    classes = QualityFocalLoss()(found.logits[0], (labels, quality), avg_factor=total)
    boxes = GIoULoss(loss_weight=BOX_WEIGHT)(
        found.boxes[0], BOXES[0, objects], weights, avg_factor=weights.sum()
    )
    torch.testing.assert_close(
        [losses["loss_cls"], losses["loss_bbox"]], [classes, boxes], rtol=1e-4, atol=1e-6
    )


def test_boxes_vote_within_their_class_by_their_squared_scores():
    boxes = torch.tensor([[[0.0, 0, 100, 100], [0, 0, 110, 100], [0, 0, 90, 100], [0, 0, 200, 100]]])
    scores, labels = torch.tensor([[0.8, 0.4, 0.7, 0.7]]), torch.tensor([[0, 0, 1, 0]])
    voted = _voted(boxes, scores, labels, torch.tensor([[0, 2]]))
    torch.testing.assert_close(voted, torch.tensor([[[0.0, 0, 102, 100], [0, 0, 90, 100]]]))


def test_masks_are_read_where_roi_align_reads():
    boxes = torch.tensor([[[6.0, 9, 50, 40], [20, 4, 31, 60]], [[3, 3, 30, 30], [30, 30, 60, 60]]])
    head, level = BoxMaskHead(4, 3), torch.randn(2, 3, 16, 16)
    inputs = []
    head.out.register_forward_pre_hook(lambda module, given: inputs.extend(given))
    torch.nn.init.zeros_(head.film.bias)
    head(level, torch.zeros(2, 2, 4), boxes)
    wanted = roi_align(head.pixels(level), list(boxes), MASK_SIDE, 0.25, 1, aligned=True)
    torch.testing.assert_close(inputs[0], wanted, atol=1e-4, rtol=0)

    masks = torch.rand(2, 64, 64) > 0.5
    cut = masks_in_boxes(masks, torch.tensor([1]), torch.tensor([[50.0, 4, 78, 32]]))
    assert torch.equal(cut[0], F.pad(masks[1, 4:32, 50:], (0, 14)))


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_every_parameter_learns_at_any_size(task):
    config, model = tiny_light(
        task, **{"model.data_preprocessor.size": (70, 90)} if task != "detection" else {}
    )
    batch = model.data_preprocessor(task_of(config).random_batch(config, 2, (70, 90), True), True)
    model.parse_losses(model(**batch, mode="loss"))[0].backward()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()
    ] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_the_host_never_waits_in_a_step(task, device):
    config, model = tiny_light(task)
    model.data_preprocessor.size = None
    step = TrainStep(to_device(model, torch.device(device)), config.optim_wrapper, "bf16")
    batch = send(task_of(config).random_batch(config, 2, (64, 64), True), step.device)
    assert not step([batch])["skipped"]
    assert not count_synchronisations(lambda: step([batch]), device)


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_each_compiled_method_is_one_graph(task):
    config, model = tiny_light(task)
    model.data_preprocessor.size = None
    batch = model.data_preprocessor(task_of(config).random_batch(config, 2, (64, 64), True), True)
    wanted, inside = model(**batch, mode="loss"), set(model.backbone.modules())
    for module, name in compiled_parts(model):
        if module not in inside:
            setattr(module, name, torch.compile(getattr(module, name), backend="eager", fullgraph=True))
    torch.testing.assert_close(model(**batch, mode="loss"), wanted)


def test_a_backbone_of_several_strides():
    swin = dict(_delete_=True, type="densevit.SwinTransformer", arch=TINY["swin"])
    assert tiny_light("segmentation", **{"model.backbone": swin})[1](torch.randn(2, 3, 48, 70)).shape == (
        2,
        2,
        24,
        35,
    )


def test_logits_leave_out_the_padding():
    model = tiny_light("segmentation")[1].eval()
    images = torch.randn(1, 3, 38, 50)
    assert torch.equal(model(images), model(F.pad(images, (0, 14, 0, 10)))[:, :, :19, :25])
    assert model.decode_head(model.extract_feat(images)).shape[2:] == (19, 25)


def test_a_batch_without_objects_still_reaches_every_parameter():
    config, model = tiny_light("detection")
    batch = task_of(config).random_batch(config, 2, (64, 64), True)
    for sample in batch["data_samples"]:
        sample.gt_instances = sample.gt_instances[:0]
    losses = model(**model.data_preprocessor(batch, True), mode="loss")
    assert losses["loss_cls"] > 0 == losses["loss_bbox"] == losses["loss_mask"]
    model.parse_losses(losses)[0].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_the_detector_memorises_an_image():
    config, model = tiny_light("detection")
    batch = task_of(config).random_batch(config, 1, (128, 128), True)
    sample = batch["data_samples"][0]
    truth = sample.gt_instances = sample.gt_instances[
        sample.gt_instances.bboxes.areas.topk(2).indices.numpy()
    ]
    for mask, value in zip(truth.masks.to_ndarray(), (0, 255), strict=True):
        batch["inputs"][0][:, torch.from_numpy(mask) > 0] = value
    data, optimizer = (
        model.data_preprocessor(batch, True),
        torch.optim.Adam(model.parameters(), 1e-2, fused=True),
    )
    for _ in range(80):
        optimizer.zero_grad()
        model.parse_losses(model(**data, mode="loss"))[0].backward()
        optimizer.step()
    with torch.no_grad():
        found = model.eval()(**data, mode="predict")[0].pred_instances[:2]
    for box, label, mask in zip(truth.bboxes.tensor, truth.labels, truth.masks.to_ndarray() > 0, strict=True):
        nearest = (found.bboxes - box).abs().amax(1).argmin()
        own = found.masks[nearest].numpy()
        assert (found.bboxes[nearest] - box).abs().max() < 6
        assert found.labels[nearest] == label
        assert np.sum(own & mask) > 0.7 * np.sum(own | mask)


def test_attention_in_bf16_on_a_cpu_is_the_definition():
    inputs = torch.randn(3, 2, 2, 33, 16).bfloat16().requires_grad_()
    with backend.using("plain"):
        wanted = attention(*inputs.float())
    found = attention(*inputs)
    gradients = [torch.autograd.grad(each.float().square().sum(), inputs)[0] for each in (found, wanted)]
    torch.testing.assert_close(found.float(), wanted, atol=0.03, rtol=0)
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.05)
