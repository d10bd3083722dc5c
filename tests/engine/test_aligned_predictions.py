"""A model that copies its input scores 100, whatever the test pipeline pads or flips."""

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS
from PIL import Image
from tiny_runs import first_batches

import densevit
from densevit.configure.loading import load_config
from densevit.data.augmentation.padding import Pad
from densevit.engine.training.saving import Saver
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError
from densevit.models.build import build_model
from densevit.tasks import task_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = np.zeros((24, 40), np.uint8)
LABELS[4:20, 22:36] = 1
LOAD, MASK, PACK = (dict(type=name) for name in ("densevit.LoadImage", "densevit.LoadMask", "PackSegInputs"))
PAD, DOUBLE = dict(type="Pad", size=(96, 64)), dict(type="Resize", scale_factor=2.0)
FLIPS = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]


class Copy(torch.nn.Module):
    def forward(self, images):
        return [images]


MODELS.register_module(module=Copy, force=True)


def copying(folder, steps, scope="densevit.", outputs=2, views=(FLIPS,), **preprocessor):
    """The config and the weights of a segmentor that marks bright pixels."""
    for name, pixels in dict(images=255 * LABELS, masks=LABELS).items():
        (folder / name).mkdir()
        Image.fromarray(pixels).save(folder / name / "a.png")
    head = dict(in_channels=3, channels=3, num_convs=0, concat_input=False, num_classes=2, threshold=0.4)
    model = dict(
        type=f"{scope}EncoderDecoder",
        data_preprocessor=dict(
            type=f"{scope}SegDataPreProcessor", mean=[128] * 3, std=[1] * 3, **preprocessor
        ),
        backbone=dict(type="Copy"),
        decode_head=dict(head, type=f"{scope}FCNHead", out_channels=outputs),
        test_cfg=dict(mode="whole"),
    )
    dataset = dict(
        type="densevit.SegDataset",
        data_root=str(folder),
        data_prefix=dict(img_path="images", seg_map_path="masks"),
        metainfo=dict(classes=["dark", "bright"]),
        test_mode=True,
        pipeline=[LOAD, *steps, PACK],
    )
    config = dict(
        default_scope="mmseg",
        model=model,
        test_dataloader=dict(dataset=dataset, sampler=dict(type="DefaultSampler", shuffle=False)),
        test_evaluator=dict(type="densevit.IoUMetric"),
        tta_model=dict(type="SegTTAModel"),
        tta_pipeline=[LOAD, dict(type="TestTimeAug", transforms=[*views, [MASK], [PACK]])],
    )
    config = Config(Config(config).to_dict())
    state = build_model(config).state_dict()
    state["decode_head.conv_seg.weight"].zero_()[-1] = 1
    state["decode_head.conv_seg.bias"].zero_()
    torch.save(state, folder / "weights.pth")
    return config, folder / "weights.pth"


@pytest.mark.parametrize("scope", ["densevit.", ""], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([DOUBLE, PAD, MASK], {}),
        ([MASK, dict(type="Pad", size_divisor=32)], dict(test_cfg=dict(size_divisor=50))),
        ([dict(type="Pad", pad_to_square=True), DOUBLE, PAD | dict(size=(90, 90)), MASK], {}),
    ],
    ids=["after-resize", "and-preprocessor", "twice"],
)
def test_padding_is_cut_from_predictions(tmp_path, scope, steps, options):
    given = copying(tmp_path, steps, scope, **options)
    assert densevit.test(*given, work_dir=tmp_path)["mIoU"] == 100
    np.testing.assert_array_equal(densevit.Predictor(*given)(tmp_path / "images/a.png").labels, LABELS)


@pytest.mark.parametrize("scope", ["densevit.", ""], ids=["ours", "stock"])
@pytest.mark.parametrize(("views", "outputs"), [([FLIPS], 1), ([FLIPS, [PAD]], 2), ([[PAD], FLIPS], 1)])
def test_augmented_views_line_up(tmp_path, scope, views, outputs):
    given = copying(tmp_path, [MASK], scope, outputs, views)
    assert densevit.test(*given, work_dir=tmp_path, tta=True)["mIoU"] == 100


@pytest.mark.parametrize(("options", "fill"), [({}, 9), (dict(pad_val=0), 0)])
def test_padding_repeats_the_edge_unless_given_a_fill(options, fill):
    padded = Pad(size=(6, 5), **options)(dict(img=np.full((2, 3, 5 if fill else 3), 9, np.uint8)))["img"]
    assert (padded[:2, :3] == 9).all() and (padded[2:] == fill).all() and (padded[:, 3:] == fill).all()


@pytest.mark.parametrize("scope", ["densevit.", ""], ids=["ours", "stock"])
@pytest.mark.parametrize("tta", [False, True])
def test_images_of_several_sizes_share_a_batch(tmp_path, scope, tta):
    config, weights = copying(tmp_path, [MASK], scope)
    for name, labels in dict(b=LABELS.T, c=LABELS.T[::-1], d=LABELS[::-1]).items():
        Image.fromarray(255 * labels).save(tmp_path / f"images/{name}.png")
        Image.fromarray(labels).save(tmp_path / f"masks/{name}.png")
    config.test_dataloader.batch_size = 4
    assert densevit.test(config, weights, work_dir=tmp_path, tta=tta)["mIoU"] == 100


def test_a_crop_in_a_test_pipeline_is_refused(tmp_path):
    with pytest.raises(UserError, match="CenterCrop, after which"):
        densevit.Predictor(*copying(tmp_path, [dict(type="CenterCrop", crop_size=16), MASK]))


def test_a_detectors_views_are_flipped_before_they_are_padded(detr):
    config = load_config(detr)
    config.test_dataloader.dataset.pipeline.insert(2, dict(type="Pad", size=(128, 128)))
    task_of(config).set_tta(config)
    (plain,), (flipped,) = first_batches(config, 1, "test")[0]["inputs"]
    assert torch.equal(flipped[:, :80, :64], plain[:, :80, :64].flip(2)) and not flipped[:, :, 64:].any()


def test_padding_is_refused_where_a_detector_would_stretch_its_masks():
    config = load_config("mmdet::solov2/solov2_r50_fpn_1x_coco.py")
    task_of(config).mend(config)
    config.test_dataloader.dataset.pipeline.insert(2, dict(type="Pad", size_divisor=32))
    with pytest.raises(UserError, match="pad_size_divisor"):
        task_of(config).mend(config)


@pytest.mark.parametrize(("metric", "none"), [("coco/bbox_mAP", -1.0), ("mIoU", float("nan"))])
def test_what_is_no_score_is_never_the_best(tmp_path, metric, none):
    state = Config(dict(by_epoch=False, iter=0))
    saver = Saver(
        state, WorkFolder(tmp_path), {}, lambda resumable: dict(meta={}, state_dict={}), ["mIoU", "bbox_mAP"]
    )
    saver.keep_best({metric: none})
    assert not (tmp_path / "best.pth").exists()
    for score in (0.0, none):
        saver.keep_best({metric: score})
        assert torch.load(tmp_path / "best.pth")["meta"]["scores"] == {metric: 0}
