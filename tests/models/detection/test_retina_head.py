import torch
from tiny_detectors import batch, losses_and_gradients, tiny_config, twins
from torch.testing import assert_close


def models():
    return twins(tiny_config("mpvit_small_retinanet_coco"))


def test_losses_are_mmdets_over_a_moving_average_of_the_positives(monkeypatch):
    monkeypatch.setattr("densevit.models.detection.sampling.PAIRS_AT_ONCE", 20000)
    ours, stock = models()
    expected, gradients = losses_and_gradients(stock, batch((9, 2)))
    positives = sum(len(image.pos_inds) for image in stock.bbox_head._raw_positive_infos["sampling_results"])
    divisor = 100
    for _ in range(2):
        divisor = 0.9 * divisor + 0.1 * positives
        scaled = [
            {key: value * positives / divisor for key, value in part.items()}
            for part in (expected, gradients)
        ]
        assert_close(losses_and_gradients(ours, batch((9, 2))), scaled, rtol=1e-3, atol=1e-3)
    assert_close(ours.state_dict()["bbox_head.divisor"].item(), divisor, rtol=1e-6, atol=0)


def test_a_batch_without_objects_gives_every_parameter_a_gradient():
    losses, gradients = losses_and_gradients(models()[0], batch((0, 0)))
    assert all(value.isfinite().all() for value in (losses | gradients).values())


@torch.no_grad()
def test_detections_equal_mmdets_and_stay_in_float32():
    ours, stock = (model.eval() for model in models())
    found, expected = (model.test_step(batch((0,)))[0].pred_instances for model in (ours, stock))
    assert len(expected) == 100
    assert_close(found.to_dict(), expected.to_dict())
    with torch.autocast("cpu", torch.bfloat16):
        assert ours.test_step(batch((0,)))[0].pred_instances.bboxes.dtype == torch.float32
