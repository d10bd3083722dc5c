"""The light models at a tiny size."""

from tiny_backbones import TINY

from densevit.configure.loading import load_config
from densevit.models.build import build_model

LOADING = {
    f"{split}_dataloader": dict(num_workers=0, persistent_workers=False) for split in ("train", "val", "test")
}


def options(task, **more):
    """`cfg_options` for the shipped config of that name."""
    backbone = dict(arch=dict(TINY["dinov2"], patch=14, _delete_=True), init_cfg=None, image_size=56)
    model = {"model.backbone": backbone, "model.widths": (16, 16, 8, 8)}
    return model | LOADING | {"randomness.seed": 0} | more


def tiny_light(task, **more):
    config = load_config(task, options(task, num_classes=2, **more))
    return config, build_model(config)
