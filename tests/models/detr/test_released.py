"""The released DETR-R50, on real images."""

import json

import pytest
import torch
from mmdet.structures import DetDataSample
from PIL import Image
from tiny_runs import score, train
from torchvision.transforms.v2 import functional as transforms

import densevit
from densevit import cli
from densevit.checkpoints.detr import COCO_ROWS
from densevit.checkpoints.filling import load_model, load_start
from densevit.configure.loading import load_config
from densevit.configure.writing import write_config
from densevit.models.build import build_model

pytestmark = pytest.mark.slow

WEIGHTS = "hf:facebook/detr-resnet-50"


def annotations(shared, split):
    return json.loads((shared / f"data/coco/annotations/instances_{split}2017.json").read_text())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_logits_and_boxes_equal_transformers_alone_and_padded(shared, dtype):
    """Logits reach 20 and amplify float32 rounding to several 1e-4, so float64 proves the equality."""
    from transformers import DetrForObjectDetection

    reference = DetrForObjectDetection.from_pretrained(WEIGHTS.removeprefix("hf:")).eval().to(dtype)
    model = densevit.Predictor("detr_r50_coco", WEIGHTS, device="cpu").model.to(dtype)
    if dtype == torch.float64:  # the norms are folded on loading
        model.load_state_dict(reference.state_dict())
    files = sorted((shared / "data/coco/val2017").iterdir())[:3]
    pixels = [transforms.pil_to_tensor(Image.open(file).convert("RGB")).flip(0) for file in files]
    assert len({image.shape for image in pixels}) > 1
    for images in (pixels[:1], pixels):
        samples = [DetDataSample(metainfo=dict(img_shape=image.shape[1:])) for image in images]
        inputs = model.data_preprocessor(dict(inputs=images, data_samples=samples))["inputs"].to(dtype)
        valid = torch.zeros_like(inputs[:, 0])
        for mask, image in zip(valid, images, strict=True):
            mask[: image.shape[1], : image.shape[2]] = 1
        expected = reference(inputs, valid)
        expected_logits = expected.logits[..., COCO_ROWS]
        logits, boxes = (output[-1] for output in model(inputs, samples))
        if dtype == torch.float64:
            torch.testing.assert_close(
                (logits, boxes), (expected_logits, expected.pred_boxes), rtol=0, atol=1e-10
            )
        scores = logits.softmax(-1), expected.logits.softmax(-1)[..., COCO_ROWS]
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4 * expected_logits.abs().max())
        torch.testing.assert_close((scores[0], boxes), (scores[1], expected.pred_boxes), rtol=0, atol=1e-4)


def test_box_ap_equals_transformers(shared, tmp_path):
    metrics = densevit.test("detr_r50_coco", data_root=shared / "data/coco", work_dir=tmp_path, device="cpu")
    assert metrics["coco/bbox_mAP"] == pytest.approx(0.4659, abs=0.005)


def test_the_predictor_names_what_is_in_a_photo(shared):
    coco = annotations(shared, "val")
    largest = max(
        coco["annotations"], key=lambda a: a["area"] * (a["category_id"] in range(16, 26))
    )  # an animal
    name = next(
        category["name"] for category in coco["categories"] if category["id"] == largest["category_id"]
    )
    found = densevit.Predictor("detr_r50_coco", WEIGHTS)(
        shared / f"data/coco/val2017/{largest['image_id']:012}.jpg"
    )
    assert name in [found.classes[label] for label in found.above(0.9).labels]


def test_fine_tuning_renews_only_the_class_layer_and_ap_rises(shared, tmp_path):
    coco, data = annotations(shared, "train"), tmp_path / "data"
    categories = [
        category
        for category in coco["categories"]
        if category["name"] in ("toilet", "refrigerator", "microwave")
    ]
    objects = [
        a for a in coco["annotations"] if a["category_id"] in [category["id"] for category in categories]
    ]
    images = [image for image in coco["images"] if image["id"] in {a["image_id"] for a in objects}]
    (data / "annotations").mkdir(parents=True)
    for split in ("train", "val"):  # both are the training images
        (data / f"{split}2017").symlink_to(shared / "data/coco/train2017")
        content = json.dumps(dict(images=images, annotations=objects, categories=categories))
        (data / f"annotations/instances_{split}2017.json").write_text(content)
    cli.main(["init", "detr_r50_coco", "--data-root", str(data), "--out", str(tmp_path / "own.py")])
    config = load_config(tmp_path / "own.py")

    model, released = build_model(config), build_model(load_config("detr_r50_coco"))
    load_start(model, config.load_from)
    load_model(released, WEIGHTS)
    old = released.state_dict()
    new = [key for key, value in model.state_dict().items() if not value.equal(old[key])]
    assert new == ["heads.classes.weight", "heads.classes.bias"]
    torch.save(model.state_dict(), tmp_path / "start.pth")

    # Small images and a short schedule keep this to a few minutes on a CPU.
    small = dict(type="Resize", scale=(400, 300), keep_ratio=True)
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        steps = loader.dataset.pipeline
        loader.dataset.pipeline = [
            small if step["type"] in ("densevit.RandomWindow", "Resize") else step for step in steps
        ]
        loader.num_workers = 0
        loader.dataset.split, loader.dataset.source.holdout = "train", 0  # init would hold a part out
    config.train_cfg.update(max_iters=60, val_interval=60)
    config.update(param_scheduler=[], randomness=dict(seed=0), auto_scale_lr=dict(base_batch_size=2))
    write_config(config, tmp_path / "short.py")
    before = score(tmp_path / "short.py", tmp_path / "before", tmp_path / "start.pth")
    trained = train(tmp_path / "short.py", tmp_path / "run")
    after = torch.load(tmp_path / "run/best.pth")["meta"]["scores"]
    assert list(trained["meta"]["dataset_meta"]["classes"]) == [category["name"] for category in categories]
    assert after["coco/bbox_mAP"] > before["coco/bbox_mAP"] + 0.3
