from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import assert_matches_definition
from scipy.optimize import linear_sum_assignment
from tiny_detr import random_boxes
from torchvision.ops import box_convert, generalized_box_iou

import densevit
from densevit.models.detr import assignment
from densevit.models.detr.matcher import PAIRS_AT_ONCE, Targets
from densevit.ops.box_distances import box_distances


def reference_giou(a, b):
    return generalized_box_iou(box_convert(a, "cxcywh", "xyxy"), box_convert(b, "cxcywh", "xyxy"))


def test_distances_and_their_gradients_equal_torchvisions():
    a, b = random_boxes(40).double().requires_grad_(), random_boxes(50).double()
    l1, giou, _ = box_distances(a.T[:, :, None], b.T[:, None])
    expected = reference_giou(a, b)
    torch.testing.assert_close(l1, torch.cdist(a, b, p=1))
    torch.testing.assert_close(giou, expected)
    torch.testing.assert_close(torch.autograd.grad(giou.sum(), a), torch.autograd.grad(expected.sum(), a))


@given(st.integers(0, 40), st.integers(0, 999))
def test_the_written_gradient_of_distances_equals_autograds(count, seed):
    torch.manual_seed(seed)
    a, b = random_boxes(count + 1).T, random_boxes(count + 1).T
    assert_matches_definition(box_distances, a.requires_grad_(), b, name="torch")


def test_the_costs_of_the_worked_example():
    logits = torch.tensor([0.5, 0.25, 0.25]).log().expand(1, 1, 2, 3)
    boxes = torch.tensor([[[[0.6, 0.5, 0.4, 0.4], [0.1, 0.1, 0.2, 0.2]]]])
    targets = Targets.of([torch.tensor([0])], [torch.tensor([[0.5, 0.5, 0.4, 0.4]])])
    costs = densevit.HungarianMatcher().costs(logits, boxes, *targets[:3])
    assert costs.flatten().tolist() == pytest.approx([-1.2, 6.683673], abs=1e-5)


@given(st.integers(1, 5), st.lists(st.integers(0, 6), min_size=1, max_size=3), st.integers(0, 999))
def test_matching_equals_brute_force(queries, counts, seed):
    torch.manual_seed(seed)
    logits = torch.randn(2, len(counts), queries, 4) * 3
    boxes = random_boxes(2 * len(counts) * queries).view(2, -1, queries, 4)
    labels, true_boxes = [torch.randint(3, (n,)) for n in counts], [random_boxes(n) for n in counts]
    matches = densevit.HungarianMatcher(2.0, 3.0, 1.5)(logits, boxes, Targets.of(labels, true_boxes))
    for layer in range(2):
        expected = set()
        for image, count in enumerate(counts):
            own, truth = boxes[layer, image], true_boxes[image]
            cost = 3 * torch.cdist(truth, own, p=1) - 1.5 * reference_giou(truth, own)
            cost = (cost - 2 * logits[layer, image].softmax(1)[:, labels[image]].T).tolist()
            if count <= queries:
                choices = [list(enumerate(order)) for order in permutations(range(queries), count)]
            else:
                choices = [
                    [(j, i) for i, j in enumerate(order)] for order in permutations(range(count), queries)
                ]
            _, best = min((sum(cost[j][i] for j, i in pairs), pairs) for pairs in choices)
            expected |= {(sum(counts[:image]) + j, i) for j, i in best}
        assert (
            set(zip(matches.objects[layer].tolist(), matches.queries[layer].tolist(), strict=True))
            == expected
        )


def test_costs_are_fp32_under_autocast():
    logits, boxes = torch.randn(2, 1, 9, 4).bfloat16(), random_boxes(18).view(2, 1, 9, 4).bfloat16()
    targets = Targets.of([torch.tensor([0, 2])], [random_boxes(2)])
    matcher = densevit.HungarianMatcher()
    with torch.autocast("cpu"):
        costs = matcher.costs(logits, boxes, *targets[:3])
    torch.testing.assert_close(
        costs, matcher.costs(logits.float(), boxes.float(), *targets[:3]), rtol=0, atol=0
    )


def crowded(objects, queries, spread):
    """Small objects all over the image, and queries that agree to within `spread`, as untrained ones do."""
    truth = torch.cat([torch.rand(objects, 2), torch.full((objects, 2), 0.03)], dim=1)
    boxes = 0.5 + spread * torch.randn(1, 1, queries, 4)
    targets = Targets.of([torch.randint(2, (objects,))], [truth])
    return (
        densevit.HungarianMatcher()
        .all_costs(spread * torch.randn(1, 1, queries, 3), boxes, targets)[:, 0]
        .numpy()
    )


@pytest.mark.parametrize("sizes", [(300, 400, 1e-4), (300, 300, 0.03), (450, 300, 1e-3), (300, 400, 0)])
def test_a_crowded_image_gets_the_cheapest_assignment(sizes):
    costs = crowded(*sizes).astype(float)
    rows, columns = assignment.cheapest(costs.astype("float32"))
    assert len(set(rows)) == len(set(columns)) == min(costs.shape)
    assert costs[rows, columns].sum() == pytest.approx(costs[linear_sum_assignment(costs)].sum(), rel=1e-12)


def test_objects_that_all_want_the_same_queries_reach_scipy_spread_out(monkeypatch):
    """Its time goes with the number of matches that each new one displaces."""
    costs, given = crowded(400, 500, 1e-3), []
    monkeypatch.setattr(
        assignment, "linear_sum_assignment", lambda x: given.append(x) or linear_sum_assignment(x)
    )
    assignment.cheapest(costs)
    assert len(set(costs.argmin(1))) < 40
    assert len(set(given[0][:400].argmin(1))) > 150


def test_costs_in_parts_equal_costs_at_once(monkeypatch):
    outputs = torch.randn(2, 2, 9, 4), random_boxes(36).view(2, 2, 9, 4)
    targets = Targets.of([torch.randint(3, (n,)) for n in (7, 6)], [random_boxes(n) for n in (7, 6)])
    monkeypatch.setitem(PAIRS_AT_ONCE, "cpu", 90)
    matcher = densevit.HungarianMatcher()
    torch.testing.assert_close(matcher.all_costs(*outputs, targets), matcher.costs(*outputs, *targets[:3]))
