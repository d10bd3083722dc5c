"""What the COCO bases do, once they are composed."""

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS, PARAM_SCHEDULERS, DefaultScope

from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root


@pytest.mark.parametrize("name", ["mpvit_small_maskrcnn_3x_coco", "mpvit_small_retinanet_3x_coco"])
def test_multi_scale_training_keeps_objects_and_masks_with_the_image(shared, name):
    config = load_config(name)
    set_data_root(config, shared / "data/coco")
    np.random.seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(config.train_dataloader.dataset)
        samples = [dataset[index]["data_samples"] for index in range(12)]
    assert len(dataset) == 50  # with the image that has no objects
    for sample in samples:
        assert max(sample.img_shape) == 1333 or min(sample.img_shape) in range(480, 801, 32)
        objects = sample.gt_instances
        assert ("masks" in objects) == ("maskrcnn" in name)
        if "masks" in objects and len(objects):
            drawn, boxes = objects.masks.get_bboxes("hbox").tensor, objects.bboxes.tensor
            inside = (drawn[:, :2] > boxes[:, :2] - 8) & (drawn[:, 2:] < boxes[:, 2:] + 8)
            assert inside[objects.masks.areas > 0].all()
    is_cropped = [abs(np.divide(*s.img_shape) / np.divide(*s.ori_shape) - 1) > 0.01 for s in samples]
    assert 0 < sum(is_cropped) < len(samples)


def test_mpvits_rate_warms_up_from_a_hundredth():
    config = load_config("mpvit_maskrcnn_coco")
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=config.optim_wrapper.optimizer.lr)
    schedulers = [PARAM_SCHEDULERS.build(dict(part, optimizer=optimizer)) for part in config.param_scheduler]
    rates = []
    for _ in range(1001):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert rates[::500] == pytest.approx([1e-6, 5.05e-5, 1e-4], rel=0.01)


@pytest.mark.parametrize(
    ("name", "drop_path", "batch"),
    [
        ("swin_maskrcnn_coco", 0.1, 16),
        ("swin_tiny_maskrcnn_3x_coco", 0.2, 16),
        ("swin_small_maskrcnn_3x_coco", 0.2, 16),
        ("pcpvt_base_upernet_ade20k", 0.2, 16),
        ("pcpvt_large_upernet_ade20k", 0.2, 16),
        ("detr_r50_coco", None, 64),
        ("dino_r50_coco", None, 16),
    ],
)
def test_drop_path_and_batch_are_the_authors(name, drop_path, batch):
    config = load_config(name)
    assert config.model.backbone.get("drop_path_rate") == drop_path
    assert config.auto_scale_lr.base_batch_size == batch
