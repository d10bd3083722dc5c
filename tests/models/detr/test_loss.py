import json
import math

import pytest
import torch
from loss_on_a_rank import run_rank
from real_processes import CONTEXT, PATIENCE
from tiny_detr import random_boxes, same_points, total

import densevit
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.models.detr.masks import Masks
from densevit.models.detr.matcher import Matches, Targets


def outputs(layers, images, queries, classes=80):
    boxes = random_boxes(layers * images * queries).view(layers, images, queries, 4)
    return torch.randn(layers, images, queries, classes + 1).requires_grad_(), boxes.requires_grad_()


def random_targets(*counts):
    return Targets.of([torch.randint(80, (n,)) for n in counts], [random_boxes(n) for n in counts])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_the_worked_example(order):
    logits = torch.tensor([0.5, 0.25, 0.25]).log().expand(1, 1, 2, 3)
    boxes = torch.tensor([[[[0.6, 0.5, 0.4, 0.4], [0.1, 0.1, 0.2, 0.2]]]])[:, :, order]
    targets = Targets.of([torch.tensor([0])], [torch.tensor([[0.5, 0.5, 0.4, 0.4]])])
    losses = {key: value.item() for key, value in densevit.HungarianLoss()(logits, boxes, targets).items()}
    expected = dict(loss_cls=0.756161, loss_bbox=0.5, loss_iou=0.8, class_error=0, cardinality_error=1)
    assert losses == pytest.approx(expected, abs=1e-5)


def test_loss_and_gradients_equal_transformers_on_coco_targets(shared):
    from transformers import DetrConfig
    from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

    coco = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text())
    labels, true_boxes = [], []
    for image in coco["images"]:  # two of them have no objects
        objects = [o for o in coco["annotations"] if o["image_id"] == image["id"] and not o["iscrowd"]]
        corner, size = torch.tensor([o["bbox"] for o in objects]).view(-1, 4).chunk(2, dim=1)
        true_boxes.append(
            torch.cat([corner + size / 2, size], 1) / torch.tensor([image["width"], image["height"]] * 2)
        )
        labels.append(torch.tensor([o["category_id"] for o in objects], dtype=torch.long))
    logits, boxes = outputs(6, len(labels), 100, classes=91)
    truth = [dict(class_labels=a, boxes=b) for a, b in zip(labels, true_boxes, strict=True)]
    config = DetrConfig(num_labels=91, auxiliary_loss=True)
    expected, terms, _ = ForObjectDetectionLoss(logits[-1], truth, "cpu", boxes[-1], config, logits, boxes)

    losses = densevit.HungarianLoss()(logits, boxes, Targets.of(labels, true_boxes))
    torch.testing.assert_close(total(losses), expected)
    torch.testing.assert_close(losses["loss_iou"], 2 * terms["loss_giou"])
    torch.testing.assert_close(losses["cardinality_error"], terms["cardinality_error"])
    gradients = [torch.autograd.grad(loss, (logits, boxes)) for loss in (total(losses), expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_a_batch_without_objects_trains_no_object_and_reaches_both_outputs():
    logits, boxes = outputs(2, 2, 5)
    loss = total(densevit.HungarianLoss()(logits, boxes, random_targets(0, 0)))
    torch.testing.assert_close(loss, -2 * logits.log_softmax(-1)[..., -1].mean())
    loss.backward()
    assert not boxes.grad.any()  # zero and not None, or DDP would wait for it


def test_more_objects_than_queries_match_every_query():
    logits, boxes = outputs(2, 2, 5)
    total(densevit.HungarianLoss()(logits, boxes, random_targets(9, 2))).backward()
    assert boxes.grad.isfinite().all()
    assert boxes.grad.any(-1).sum(-1).tolist() == [[5, 2], [5, 2]]


def test_boxes_without_area_give_finite_gradients():
    logits, boxes = torch.zeros(1, 1, 1, 2), torch.tensor([[[[0.5, 0.5, 0.0, 0.0]]]], requires_grad=True)
    targets = Targets.of([torch.tensor([0])], [torch.tensor([[0.5, 0.2, 0.0, 0.1]])])
    loss = total(densevit.HungarianLoss()(logits, boxes, targets))
    loss.backward()
    assert loss.isfinite() and boxes.grad.isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_logit_reaches_the_loss_instead_of_crashing_the_matcher(value):
    logits, boxes = (x.detach() for x in outputs(2, 2, 5))
    logits[0, 1, 2, 3] = value
    boxes[1, 0] = math.nan
    losses = densevit.HungarianLoss()(logits, boxes, random_targets(2, 3))
    assert losses["loss_aux"].isnan() and losses["loss_bbox"].isnan()


def test_the_matcher_can_be_any_function():
    def in_order(logits, boxes, targets):
        return Matches(*torch.arange(2).expand(2, 1, 2))

    (logits, boxes), targets = outputs(1, 1, 5), random_targets(2)
    losses = densevit.HungarianLoss(in_order)(logits, boxes, targets)
    torch.testing.assert_close(losses["loss_bbox"], 5 * (boxes[0, 0, :2] - targets.boxes).abs().sum() / 2)


def test_the_host_waits_once():
    loss, (logits, boxes) = densevit.HungarianLoss(), outputs(6, 2, 100)
    targets = random_targets(4, 7)
    waits = count_synchronisations(lambda: total(loss(logits, boxes, targets)).backward())
    assert waits.total() == 1


def test_costs_and_terms_trace_whole_for_any_number_of_objects():
    loss, traced = densevit.HungarianLoss(), densevit.HungarianLoss()
    options = dict(fullgraph=True, dynamic=True, backend="eager")
    traced.terms = torch.compile(traced.terms, **options)
    traced.matcher.costs = torch.compile(traced.matcher.costs, **options)
    for counts, stance in (((4, 7), "default"), ((13, 0), "fail_on_recompile"), ((0, 0), "default")):
        arguments = (*outputs(3, 2, 20), random_targets(*counts))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(traced(*arguments), loss(*arguments))


def test_two_processes_divide_box_terms_by_the_mean_number_of_objects(tmp_path):
    counts = [(2, 7), (6, 0), (0, 1)]
    cases = [[(*outputs(1, 1, 10), random_targets(n)) for n in ranks] for ranks in counts]
    torch.save(cases, tmp_path / "cases.pt")
    processes = [CONTEXT.Process(target=run_rank, args=(rank, tmp_path), daemon=True) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
    assert [process.exitcode for process in processes] == [0, 0]
    for rank in range(2):
        for losses, case, ranks in zip(torch.load(tmp_path / f"{rank}.pt"), cases, counts, strict=True):
            alone = densevit.HungarianLoss()(*case[rank])
            ratio = max(ranks[rank], 1) / max(sum(ranks) / 2, 1)
            torch.testing.assert_close(losses["loss_cls"], alone["loss_cls"])
            torch.testing.assert_close(losses["loss_bbox"], alone["loss_bbox"] * ratio)
            torch.testing.assert_close(losses["loss_iou"], alone["loss_iou"] * ratio)


@pytest.mark.parametrize("counts", [(3, 0, 2), (1, 4, 1)])
def test_iou_aware_loss_with_groups_and_masks_equals_transformers(counts, monkeypatch):
    from transformers.loss.loss_rf_detr import RfDetrHungarianMatcher, RfDetrImageLoss

    (logits, boxes), targets = outputs(2, 3, 24, classes=79), random_targets(*counts)
    targets = targets._replace(masks=torch.rand(sum(counts), 21, 17) < 0.4)
    factors = [torch.randn(size, requires_grad=True) for size in [(2, 3, 24, 5), (2, 3, 5, 8, 9), (2, 3, 24)]]
    embeddings, features, bias = factors
    maps = torch.einsum("lbqc,lbchw->lbqhw", embeddings, features) + bias[..., None, None]
    layers = [dict(logits=a, pred_boxes=b, pred_masks=c) for a, b, c in zip(logits, boxes, maps, strict=True)]
    columns = (column.split(counts) for column in (targets.labels, targets.boxes, targets.masks))
    truth = [dict(class_labels=a, boxes=b, masks=c) for a, b, c in zip(*columns, strict=True)]
    monkeypatch.setattr(torch, "rand", same_points)
    # Its matcher samples 4 * batch * queries / 8 points, and its loss rows * columns / 2.
    theirs = RfDetrImageLoss(
        RfDetrHungarianMatcher(2, 5, 2, 8, 3, 4), 80, 0.25, ["labels", "boxes", "masks"], 3, 2
    )
    terms = theirs(layers[1] | dict(enc_outputs=layers[0]), truth)
    weights = dict(loss_ce=1, loss_bbox=5, loss_giou=2, loss_mask_ce=3, loss_mask_dice=4)
    expected = sum(weights[name.removesuffix("_enc")] * value for name, value in terms.items())

    for_masks = dict(mask_weight=3, dice_weight=4)
    matcher = densevit.HungarianMatcher(2, class_cost="focal", **for_masks)
    ours = densevit.HungarianLoss(matcher, class_loss="iou_aware", **for_masks)
    loss = total(ours(logits, boxes, targets, Masks(embeddings, features, 36, bias, nearest=True), groups=3))
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(value, (logits, boxes, *factors)) for value in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_a_batch_without_objects_reaches_every_factor_of_the_masks():
    factors = [torch.randn(size, requires_grad=True) for size in [(2, 1, 6, 5), (2, 1, 5, 8, 9), (2, 1, 6)]]
    targets = random_targets(0)._replace(masks=torch.zeros(0, 9, 9))
    loss = densevit.HungarianLoss(class_loss="iou_aware", mask_weight=1, dice_weight=1)
    losses = loss(*outputs(2, 1, 6), targets, Masks(*factors[:2], 7, factors[2]), groups=2)
    assert not any(grad.any() for grad in torch.autograd.grad(total(losses), factors))
