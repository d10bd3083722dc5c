import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.models import SingleStageDetector
from mmdet.testing import demo_mm_inputs
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from tiny_backbones import FAMILIES, TINY

from densevit.adapt.backbone_swap import swap_backbone
from densevit.adapt.probing import build_on_meta
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.data.scenes import write_scenes
from densevit.errors import UserError
from densevit.models.backbones import catalogue
from densevit.models.build import build_model
from densevit.ops import backend
from densevit.tasks import task_of

RETINANET = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
UPERNET = "mmseg::upernet/upernet_r50_4xb4-80k_ade20k-512x512.py"
NAMED = {
    RETINANET: "mpvit",
    "mmdet::faster_rcnn/faster-rcnn_r50-caffe_fpn_1x_coco.py": "swin",
    "mmdet::faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py": "pvt",
    "mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py": "pvtv2",
    "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py": "vit",
    "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py": "mpvit",
    "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py": "swin",
    "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py": "pcpvt",
    "mmseg::sem_fpn/fpn_r50_4xb4-160k_ade20k-512x512.py": "cpvt",
    "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py": "pvt",
    UPERNET: "mpvit",
    "mmseg::vit/vit_deit-s16_mln_upernet_8xb2-160k_ade20k-512x512.py": "alternet",
}


@pytest.fixture(autouse=True)
def tiny_names(monkeypatch):
    """Adds <family>_test to the catalogue."""
    for name, family in FAMILIES.items():
        monkeypatch.setattr(family, "archs", {**family.archs, "test": family.sizes(TINY[name])})


def swapped(source, name):
    config = load_config(source)
    return config, "\n".join(swap_backbone(config, name))


def shrink(config):
    """Fewer queries, proposals and layers, which the backbone has no part in."""
    smaller = dict(num_queries=20, max_per_img=10, nms_pre=50, num=16, num_layers=1, num_dn_queries=4)
    for part in dicts_in(config.model):
        part.update({key: value for key, value in smaller.items() if key in part})
        if "batch_augments" in part:
            part["batch_augments"] = None
        if "size" in part:
            part["size"] = (64, 96)


def batch(config):
    if task_of(config).name == "detection":
        return demo_mm_inputs(2, [[3, 64, 96]] * 2, num_items=[2, 1], with_mask=True)
    labels = [PixelData(data=torch.randint(5, (1, 64, 96))) for _ in range(2)]
    samples = [
        SegDataSample(gt_sem_seg=x, metainfo=dict(ori_shape=(64, 96), img_shape=(64, 96))) for x in labels
    ]
    return dict(
        inputs=[torch.randint(256, (3, 64, 96), dtype=torch.uint8) for _ in labels], data_samples=samples
    )


@pytest.mark.parametrize(("source", "family"), NAMED.items(), ids=lambda value: Path(value).stem)
def test_takes_a_training_step_and_predicts(source, family):
    config, _ = swapped(source, f"{family}_test")
    shrink(config)
    model = build_model(config)
    model.init_weights()  # mmdet's constructors leave some embeddings as raw memory
    assert type(model.backbone) is FAMILIES[family]
    first = next(model.backbone.parameters())
    before = first.detach().clone()
    with DefaultScope.overwrite_default_scope(config.default_scope):
        losses = model.train_step(batch(config), build_optim_wrapper(model, config.optim_wrapper))
        with torch.no_grad():
            prediction = model.eval().test_step(batch(config))[0]
    assert losses["loss"].isfinite()
    assert not torch.equal(first, before)
    if task_of(config).name == "detection":
        assert prediction.pred_instances.bboxes.shape[1:] == (4,)
    else:
        assert prediction.pred_sem_seg.shape == (64, 96)


def test_init_prints_what_it_changed(tmp_path, capsys):
    source = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"
    main(["init", source, "--backbone", "mpvit_small", "--out", str(tmp_path / "my.py")])
    printed, config = capsys.readouterr().out, load_config(tmp_path / "my.py")
    for change in ("ResNet -> densevit.MPViT", "[128, 216, 288, 288]", "SGD at lr 0.01 -> AdamW", "now RGB"):
        assert change in printed
    assert config.model.backbone.init_cfg.checkpoint == "imagenet"
    assert config.model.data_preprocessor.bgr_to_rgb
    assert config.model.data_preprocessor.std == [58.395, 57.12, 57.375]
    assert "densevit" in config.custom_imports.imports


def test_the_new_rate_warms_up_and_then_falls():
    config, changes = swapped(UPERNET, "swin_tiny")
    warm_up, decay = config.param_scheduler
    assert (warm_up.type, decay.type) == ("LinearLR", "PolyLR")
    assert decay.eta_min == pytest.approx(config.optim_wrapper.optimizer.lr / 100)
    assert "eta_min" in changes


def test_an_adamw_recipe_is_kept_with_its_backbone_rate():
    source = "mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py"
    config, _ = swapped(source, "swin_small")
    assert config.optim_wrapper.optimizer == load_config(source).optim_wrapper.optimizer
    keys = config.optim_wrapper.paramwise_cfg.custom_keys
    assert keys["relative_bias"] == dict(lr_mult=0.1, decay_mult=0.0)
    assert not any(key.startswith("backbone.") for key in keys)


def test_weights_and_normalisation_follow_the_backbone():
    config = load_config(RETINANET, dict(load_from="retinanet_r50.pth"))
    changes = "\n".join(swap_backbone(config, "vit_base"))
    assert config.load_from is None
    assert "retinanet_r50.pth" in changes
    assert config.model.data_preprocessor.mean == [127.5] * 3
    assert "from scratch" in "\n".join(swap_backbone(config, "cpvt_small"))
    assert [neck.type for neck in config.model.neck] == ["densevit.Pyramid", "FPN"]
    swap_backbone(config, "pvt_tiny")
    assert config.model.neck.in_channels == [64, 128, 320, 512]


def test_ddp_is_told_of_a_norm_that_the_neck_does_not_read():
    assert swapped(RETINANET, "swin_test")[0].find_unused_parameters  # its FPN starts at stride 8
    assert "find_unused_parameters" not in swapped(RETINANET, "mpvit_test")[0]


def test_a_mixer_is_built_for_the_configs_images():
    assert swapped("alternet_resnet50_cifar100", "mixer_base")[0].model.backbone.image_size == (32, 32)
    config, changes = swapped(UPERNET, "mixer_base")
    assert config.model.backbone.image_size == config.model.test_cfg.crop_size == (512, 512)
    assert "no published weights at this image size" in changes


@pytest.mark.parametrize(
    ("source", "name", "reason"),
    [
        ("mmseg::unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py", "swin_tiny", "from a decoder"),
        ("mmseg::bisenetv1/bisenetv1_r18-d32_4xb4-160k_cityscapes-1024x1024.py", "vit_base", "branches"),
        ("mmseg::cgnet/cgnet_fcn_4xb4-60k_cityscapes-680x680.py", "swin_tiny", r"strides \[2, 4, 8\]"),
        ("mmdet::tridentnet/tridentnet_r50-caffe_1x_coco.py", "swin_tiny", "three branches"),
        ("mmdet::ld/ld_r18-gflv1-r101_fpn_1x_coco.py", "vit_base", "teacher"),
        ("mmseg::pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py", "swin_tiny", "sequence of maps"),
        (RETINANET, "mixer_base", "one image size"),
        (RETINANET, "swin_tny", "Did you mean swin_tiny"),
    ],
)
def test_refuses_with_the_reason_and_changes_nothing(source, name, reason):
    config = load_config(source)
    before = config.to_dict()
    with pytest.raises(UserError, match=reason):
        swap_backbone(config, name)
    assert config.to_dict() == before


def run_weightless(config):
    """Builds the model and passes a batch through it, as far as meta tensors can go."""
    model = build_on_meta(config.model, config.default_scope).eval()
    size = config.model.get("backbone", {}).get("image_size")
    size = size or (224 if task_of(config).name == "classification" else 512)
    images = torch.empty(2, 3, *((size, size) if isinstance(size, int) else size), device="meta")
    with torch.no_grad():
        if task_of(config).name == "classification":
            return model(images)
        model = getattr(model, "detector", getattr(model, "student", model))
        features = model.extract_feat(images) if hasattr(model, "extract_feat") else model.backbone(images)
        for name in ("decode_head", "auxiliary_head", "rpn_head"):
            head = getattr(model, name, None)
            for part in list(head)[:1] if isinstance(head, torch.nn.ModuleList) else [head] if head else []:
                if "Former" not in type(part).__name__:  # those also take data samples
                    part(features)
        if isinstance(model, SingleStageDetector) and getattr(model, "bbox_head", None):
            model.bbox_head(features)
        return features


def test_patches_of_14_give_a_pyramid():
    config = load_config(RETINANET)
    swap_backbone(config, "dinov2_small_registers")
    assert [x.shape[-1] for x in run_weightless(config)] == [64, 32, 16, 8, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [RETINANET, UPERNET, "mpvit_maskrcnn_coco", "detr_r50_coco", "swin_tiny_imagenet"]
)
def test_takes_every_backbone(source):
    original = load_config(source)
    for name in [name for name in catalogue() if not name.endswith("_test")]:
        config = copy.deepcopy(original)
        try:
            swap_backbone(config, name)
        except UserError as error:
            assert name.startswith("mixer") and task_of(config).name == "detection", error
        else:
            with backend.using("plain"):  # local attention's fast path does not run on meta tensors
                run_weightless(config)


@pytest.mark.parametrize(
    "source",
    [
        "mmdet::ssd/ssd300_coco.py",
        "mmdet::yolo/yolov3_d53_8xb8-320-273e_coco.py",
        "mmseg::fastfcn/fastfcn_r50-d32_jpu_psp_4xb2-80k_cityscapes-512x1024.py",
        "mmseg::segmenter/segmenter_vit-s_fcn_8xb1-160k_ade20k-512x512.py",
    ],
)
def test_unusual_wiring_runs(source):
    assert len(run_weightless(swapped(source, "swin_test")[0])) >= 1


def test_by_hand_in_an_unmodified_runner(tmp_path):
    root = write_scenes(tmp_path / "scenes", train=2, val=1, size=(96, 64))
    config = load_config("mmseg::sem_fpn/fpn_r50_4xb4-160k_ade20k-512x512.py")
    config.model.pretrained = None
    config.model.backbone = dict(type="densevit.MPViT", arch=TINY["mpvit"], norm_cfg=dict(type="SyncBN"))
    config.model.neck.in_channels = [16, 24, 24, 24]
    config.model.data_preprocessor.size = (64, 96)
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.data_root = str(root)
        loader.dataset.pipeline = [s for s in loader.dataset.pipeline if "Resize" not in s.type]
    config.train_dataloader.batch_size = 2
    config.train_cfg.update(max_iters=2, val_interval=2)
    config.update(work_dir=str(tmp_path / "run"), log_level="ERROR")
    runner = Runner.from_cfg(config)
    runner.train()
    assert (tmp_path / "run" / "iter_2.pth").exists()
    assert np.isfinite(runner.message_hub.get_scalar("val/aAcc").current())


def test_by_hand_in_an_unmodified_mmdet_runner(tmp_path, shared):
    config = load_config(RETINANET)
    config.model.backbone = dict(type="densevit.MPViT", arch=TINY["mpvit"])
    config.model.neck.in_channels = [16, 24, 24, 24]
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    config.train_dataloader.dataset.update(data_root=str(shared / "data" / "coco"), indices=2)
    config.train_dataloader.dataset.pipeline[2].scale = (96, 64)
    config.train_cfg.max_epochs = 1
    config.update(work_dir=str(tmp_path), log_level="ERROR")
    runner = Runner.from_cfg(config)
    runner.train()
    assert np.isfinite(runner.message_hub.get_scalar("train/loss").current())
