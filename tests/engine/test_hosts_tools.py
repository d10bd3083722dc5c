"""The inferencers, the inference functions and the Runner of the hosts, on our configs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tiny_light
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine import Config
from mmengine.registry import DATASETS
from mmengine.runner import Runner
from mmseg.apis import MMSegInferencer, inference_model, init_model
from PIL import ExifTags, Image
from tiny_runs import write_rectangles
from untrained import save_untrained

import densevit
from densevit.configure.loading import load_config, shipped_configs
from densevit.configure.parts import admit_inferencers, image_loaders
from densevit.configure.writing import write_config
from densevit.data.images import read_image
from densevit.data.scenes import write_scenes
from densevit.engine.session import session
from densevit.errors import UserError
from densevit.models.build import build_model, scope_of


@pytest.fixture(autouse=True)
def own_scope():
    with session():  # the hosts' tools leave their default scope behind
        yield


@pytest.fixture
def photo(tmp_path):
    """Sideways and partly transparent, which mmcv would read otherwise than training does."""
    pixels = np.random.default_rng(0).integers(256, size=(7, 9, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).resize((72, 56)).save(tmp_path / "photo.png", exif=exif)
    return str(tmp_path / "photo.png")


def untrained(config, folder):
    loaded = load_config(config)
    with scope_of(loaded):
        classes = DATASETS.build(dict(loaded.test_dataloader.dataset, lazy_init=True)).metainfo["classes"]
    meta = dict(classes=list(classes), palette=[(0, 0, 255)] * len(classes))
    return str(save_untrained(loaded, folder / "weights.pth", **meta))


def assert_same_detections(config, weights, photo):
    ours = densevit.Predictor(config, weights, device="cpu")(photo)
    assert len(ours.scores)
    inferencer = DetInferencer(config, weights, "cpu", show_progress=False)
    samples = inferencer([photo, read_image(photo)], return_datasamples=True)["predictions"]
    if config:
        model = init_detector(config, weights, device="cpu")
        samples += [inference_detector(model, image) for image in (photo, read_image(photo))]
    for sample in samples:
        found = sample.pred_instances.numpy()
        found = found[np.argsort(-found.scores, kind="stable")]
        np.testing.assert_array_equal(found.labels, ours.labels)
        np.testing.assert_allclose(found.scores, ours.scores, atol=1e-5)
        inside = found.bboxes.clip(0, sample.ori_shape[::-1] * 2)
        np.testing.assert_allclose(inside, ours.boxes, atol=1e-3)
        assert ("masks" in found) == (ours.masks is not None)
        for theirs, mask in zip(found.get("masks", ()), ours.masks or (), strict=True):
            np.testing.assert_array_equal(theirs, np.asarray(mask))
    return inferencer


def assert_same_labels(config, weights, photo, arrays=True):
    ours = densevit.Predictor(config, weights, device="cpu")(photo).labels
    assert len(np.unique(ours)) > 1
    inferencer = MMSegInferencer(config, weights, device="cpu")
    model = config and init_model(config, weights, device="cpu")
    for image in [photo, read_image(photo)] if arrays else [photo]:
        np.testing.assert_array_equal(inferencer(image)["predictions"], ours)
        if model:
            np.testing.assert_array_equal(inference_model(model, image).pred_sem_seg.data[0], ours)
    return inferencer


@pytest.mark.parametrize("name", ["mask_rcnn", "detr"])
def test_a_detector(name, request, photo, tmp_path):
    config = request.getfixturevalue(name)
    assert_same_detections(str(config), untrained(config, tmp_path), photo)


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_what_init_writes(task, photo, tmp_path):
    write = write_rectangles if task == "detection" else lambda *a, **k: write_scenes(*a, size=(64, 56), **k)
    data, options = write(tmp_path / "data", train=6, val=2), tiny_light.options(task)
    config = str(densevit.init(task, tmp_path / "new.py", data_root=data, size=96, cfg_options=options))
    compare = assert_same_detections if task == "detection" else assert_same_labels
    compare(config, untrained(config, tmp_path), photo)(photo, out_dir=str(tmp_path / "out"))
    assert (tmp_path / "out" / "vis" / "photo.png").is_file()


def test_a_checkpoint_alone_has_the_normalisation_that_training_took_over(upernet, photo, tmp_path):
    start = torch.load(untrained(upernet, tmp_path))
    start["meta"]["normalisation"] = dict(mean=[20.0, 40.0, 60.0], std=[30.0] * 3)
    torch.save(start, tmp_path / "start.pth")
    options = {"train_cfg.max_iters": 1}
    run = densevit.train(
        upernet, work_dir=tmp_path, pretrained=tmp_path / "start.pth", device="cpu", cfg_options=options
    )
    inferencer = assert_same_labels(None, str(run.checkpoint), photo)
    assert inferencer.model.data_preprocessor.mean.flatten().tolist() == [20, 40, 60]
    assert inferencer(photo, return_vis=True)["visualization"].shape == (72, 56, 3)


def test_images_of_another_kind(upernet, tmp_path):
    config = load_config(upernet, dict(image_kind=dict(bands=1, dtype="uint16", low=0, high=4096)))
    admit_inferencers(config)
    write_config(config, path := tmp_path / "deep.py")
    values = np.random.default_rng(0).integers(4096, size=(56, 64), dtype=np.uint16)
    Image.fromarray(values).save(image := tmp_path / "deep.png")
    inferencer = assert_same_labels(str(path), untrained(path, tmp_path), str(image), arrays=False)
    with pytest.raises(UserError, match="Give a file's path"):
        inferencer(values)


@pytest.mark.slow
def test_every_shipped_config_has_what_the_inferencers_look_for():
    for name, path in shipped_configs().items():
        config = Config.fromfile(path)
        if config.get("default_scope") in ("mmdet", "mmseg"):
            for pipeline in (config.test_dataloader.dataset.pipeline, config.test_pipeline):
                assert pipeline[0].type == "LoadImageFromFile" and image_loaders(dict(steps=pipeline)), name
            assert config.visualizer.type[:3].lower() == config.default_scope[2:], name


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py",
        "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py",
    ],
)
def test_what_init_makes_of_a_stock_config(name, photo, tmp_path):
    detects = name.startswith("mmdet")
    data = write_rectangles(tmp_path / "data", train=6, val=2) if detects else None
    data = data or write_scenes(tmp_path / "data", train=6, val=2, size=(64, 56))
    config = str(densevit.init(name, tmp_path / "new.py", data_root=data, size=96, backbone="pvtv2_b0"))
    (assert_same_detections if detects else assert_same_labels)(config, untrained(config, tmp_path), photo)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rfdetr_seg_nano_coco", "demo"])
def test_a_shipped_file_as_it_is(name, photo, tmp_path):
    config = str(shipped_configs()[name])
    compare = assert_same_detections if name.endswith("coco") else assert_same_labels
    compare(config, untrained(config, tmp_path), photo)


def test_a_stock_runner_reads_hugging_face(detr, tmp_path, monkeypatch):
    weights = torch.load(untrained(detr, tmp_path))["state_dict"]
    monkeypatch.setattr("densevit.checkpoints.reading.read_checkpoint", {"hf:owner/name": weights}.get)
    runner = Runner(build_model(load_config(detr)), str(tmp_path), load_from="hf:owner/name")
    runner.load_or_resume()
    torch.testing.assert_close(runner.model.state_dict(), weights)


STOCK_RUN = """
import json, sys, torch
from mmengine import Config
from mmengine.runner import Runner

config = Config.fromfile(sys.argv[1])
config.merge_from_dict({"work_dir": sys.argv[2], "train_cfg.max_iters": 1, "train_dataloader.batch_size": 1})
config.optim_wrapper.optimizer.lr = 0
model = Runner.from_cfg(config).train()
print(json.dumps({name: value.double().sum().item() for name, value in model.named_parameters()}))
"""


@pytest.mark.slow
def test_a_stock_runner_fine_tunes_the_published_detr_that_init_names(tmp_path):
    data = write_rectangles(tmp_path / "data", train=4, val=1)
    config = densevit.init("detr_r50_coco", tmp_path / "new.py", data_root=data, size=96)
    source = load_config(config).load_from
    assert source.startswith("hf:")
    done = subprocess.run([sys.executable, "-c", STOCK_RUN, config, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sums = json.loads(done.stdout.splitlines()[-1])
    for name, value in densevit.Predictor("detr_r50_coco", source, device="cpu").model.named_parameters():
        assert "heads.classes." in name or sums[name] == pytest.approx(value.double().sum().item()), name
