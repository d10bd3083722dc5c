"""Our headline configs, and the stock ones that a user would run instead."""

from collections.abc import Sequence
from copy import deepcopy

from mmengine import Config

from densevit.benchmark.speed.row import Trial
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.errors import UserError
from densevit.tasks import task_of

STOCK = {
    "swin_upernet_ade20k": (
        "mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py"
    ),
    "swin_maskrcnn_coco": "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    "detr_r50_coco": "mmdet::detr/detr_r50_8xb2-150e_coco.py",
    "dino_r50_coco": "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
}
MISSING = "no peer: give the authors' MPViT with --against"

# What a small run sets, wherever a model's config has the key.
_SMALL = dict(channels=16, conv_out_channels=16, fc_out_channels=32, num=16, nms_pre=40, max_per_img=10)
_SMALL |= dict(num_queries=20, num_dn_queries=14)


def read_peers(names: Sequence[str]) -> dict[str, Config]:
    configs = [load_config(name) for name in names]
    peers = {task_of(config).name: config for config in configs}
    if len(peers) < len(configs) or "classification" in peers:
        raise UserError("--against takes at most one mmseg config and one mmdet config.")
    return peers


def configs_for(name: str, trial: Trial) -> tuple[Config, Config | None]:
    """Ours and the peer's. MPViT's peer is under the GPL, so it can only come from the user."""
    ours = load_config(name)
    peer = load_config(STOCK[name]) if name in STOCK else deepcopy(trial.peers.get(task_of(ours).name))
    if trial.setting.small:
        for part in dicts_in([ours.model, peer and peer.model]):
            part.update({key: value for key, value in _SMALL.items() if key in part})
    return ours, peer
