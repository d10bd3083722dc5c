"""With the same weights, outputs, losses and gradients are transformers'.

transformers 5.27 and the `rfdetr` package 1.13 differ in four points, which these tests set aside.
We follow the package in the first three:

- Masks are matched at one point for 16 logits. transformers takes that number from the boxes' shape.
- Beyond the centres of its outer pixels a mask keeps its value. In transformers it fades to zero.
- Windows are cut evenly along each side. transformers exchanges the height and the width.
- The proposals' masks read the map without its last projection, as in transformers and the package's 1.5.
"""

import pytest
import torch
from tiny_rfdetr import BACKBONE, SIDE, batch, peer_targets, tiny_rfdetr, transformers_rfdetr
from transformers import RfDetrImageProcessor

from densevit.checkpoints.filling import load_model, match_state

WITHIN = dict(rtol=1e-4, atol=1e-4)


def pair(masks=False, stage_ends=(2, 4, 6, 8), **options):
    peer = transformers_rfdetr(masks, stage_ends=stage_ends, **options)
    ours = tiny_rfdetr(mask_head=masks, backbone=dict(BACKBONE, stage_ends=stage_ends), **options)
    load_model(ours, "peer", peer.state_dict())
    return ours, peer


def pixel_mask(images, samples):
    mask = torch.zeros_like(images[:, 0], dtype=torch.long)
    for image, sample in zip(mask, samples, strict=True):
        image[: sample.img_shape[0], : sample.img_shape[1]] = 1
    return mask


def assert_same_gradients(ours, peer):
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in peer.named_parameters()}
    expected = match_state(ours, grads).given  # converters only move values, so they suit gradients too
    for name, parameter in ours.named_parameters():
        if parameter.requires_grad:  # DDP waits for each of these
            torch.testing.assert_close(parameter.grad, expected[name], **WITHIN, msg=lambda m, n=name: n + m)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("sizes", [[(SIDE, SIDE)] * 2, [(32, 32)] * 2, [(64, 40), (48, 64)]])
def test_outputs(masks, sizes):
    ours, peer = (model.eval() for model in pair(masks))
    images, samples = batch(sizes)
    with torch.no_grad():
        found, wanted = ours(images, samples), peer(images, pixel_mask(images, samples))
    expected = (wanted.logits, wanted.pred_boxes, *([wanted.pred_masks] if masks else []))
    torch.testing.assert_close(found, expected, **WITHIN)


@pytest.mark.parametrize(
    ("sizes", "counts", "stage_ends"),
    [([(SIDE, SIDE)] * 2, (3, 2), (2, 4, 6, 8)), ([(64, 40), (48, 64)], (0, 7), (1, 3, 5, 7))],
)
def test_box_loss_and_gradients(sizes, counts, stage_ends):
    ours, peer = pair(stage_ends=stage_ends)
    images, samples = batch(sizes, counts)
    loss, _ = ours.parse_losses(ours(images, samples, mode="loss"))
    expected = peer(images, pixel_mask(images, samples), labels=peer_targets(samples)).loss
    torch.testing.assert_close(loss, expected, **WITHIN)
    (loss + expected).backward()
    assert_same_gradients(ours, peer)


def test_mask_loss_and_gradients(monkeypatch):
    # transformers takes its costs' number of points from the boxes' shape by mistake. With 8 queries it is
    # right by chance. The points keep off the edge, where it pads with zeros and the authors do not.
    ours, peer = pair(masks=True, num_queries=8)
    images, samples = batch()
    points = 0.1 + 0.8 * torch.rand(1, 1000, 2)
    monkeypatch.setattr(
        torch, "rand", lambda masks, count, _, **options: points[:, :count].repeat(masks, 1, 1)
    )
    loss, _ = ours.parse_losses(ours(images, samples, mode="loss"))
    expected = peer(images, labels=peer_targets(samples)).loss
    torch.testing.assert_close(loss, expected, **WITHIN)
    (loss + expected).backward()
    assert_same_gradients(ours, peer)


def test_detections_and_masks():
    ours, peer = (model.eval() for model in pair(masks=True))
    images, [sample] = batch([(SIDE, SIDE)], [0])
    sample.set_metainfo(dict(ori_shape=(70, 101), scale_factor=(SIDE / 101, SIDE / 70)))
    with torch.no_grad():
        found, outputs = ours(images, [sample], mode="predict")[0].pred_instances, peer(images)
    processor, options = RfDetrImageProcessor(), dict(threshold=0, target_sizes=[(70, 101)])
    [wanted] = processor.post_process_object_detection(outputs, **options)
    assert found.labels.tolist() == wanted["labels"].tolist()
    torch.testing.assert_close((found.bboxes, found.scores), (wanted["boxes"], wanted["scores"]), **WITHIN)
    [wanted] = processor.post_process_instance_segmentation(outputs, return_binary_maps=True, **options)
    masks = found.masks[found.masks.flatten(1).any(1)]
    assert 0 < masks.float().mean() < 1
    assert (masks != wanted["segmentation"]).sum() <= 2
