"""From DINOv2's real weights, RF-DETR learns the boxes and masks of four real images."""

import pytest

import densevit
from densevit.configure.loading import load_config

IMAGES = [19, 25, 31, 42]  # 12 objects of 8 classes
STEPS = 240


@pytest.mark.slow
def test_memorises_four_coco_images(shared, tmp_path):
    model = dict(backbone=dict(frozen_stages=2), decoder_layers=2, num_queries=30, groups=2)
    config = load_config("rfdetr_seg_nano_coco", dict(crop_size=(192, 192), model=model))
    config.optim_wrapper.optimizer.lr = 5e-4
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=STEPS, val_interval=STEPS // 3)
    config.param_scheduler = [
        dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=10),
        dict(type="PolyLR", power=1.0, by_epoch=False, begin=10, end=STEPS),
    ]
    config.auto_scale_lr.base_batch_size, config.randomness = len(IMAGES), dict(seed=0)
    training = config.train_dataloader.dataset
    training.pipeline = [step for step in training.pipeline if not step["type"].startswith("Random")]
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update({key: training[key] for key in ("ann_file", "data_prefix")}, indices=IMAGES)

    scores = densevit.train(config, data_root=shared / "data/coco", work_dir=tmp_path).scores
    assert scores["coco/bbox_mAP_50"] >= 0.8
    assert scores["coco/segm_mAP_50"] >= 0.8
