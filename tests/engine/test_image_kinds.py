"""From `init` to prediction, on images that are not 8-bit pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from tiny_backbones import TINY
from tiny_runs import first_batches, segmentation_config

import densevit
from densevit import cli
from densevit.configure.loading import load_config
from densevit.data.image_kind import ImageKind
from densevit.data.inputs import read_input
from densevit.errors import UserError

SHORT = {"train_cfg": dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1), "param_scheduler": []}
SHORT |= {f"{split}_dataloader.num_workers": 0 for split in ("train", "val")}


def twelve_bits(rgb):
    return rgb * np.uint16(16)


def five_bands(rgb):
    """Each on a scale of its own, with a corner that has no data."""
    values = (rgb[..., [0, 1, 2, 0, 1]] * [1e-3, 1, 10, -1, 100] + [0, 0, 0, 0, 5e4]).astype(np.float32)
    values[0, :4], values[1, :4] = np.nan, -9999
    return values


def converted(source, root, change):
    """A copy of a data set whose pictures are TIFF files, under any name that its labels give them."""
    for path in filter(Path.is_file, source.rglob("*")):
        copy = root / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if "annotations" in path.parts or path.suffix not in (".png", ".jpg"):
            copy.write_bytes(path.read_bytes())
        else:
            values = change(np.asarray(Image.open(path).convert("RGB")))
            colours = "rgb" if values.shape[2] == 3 else "minisblack"
            tifffile.imwrite(copy, values, photometric=colours, planarconfig="contig", compression="lzw")
    return root


def data_of(config):
    return Path(load_config(config).train_dataloader.dataset.data_root)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return segmentation_config(tmp_path_factory.mktemp("plain"))


def test_twelve_bits_reach_the_model_as_their_pictures_do(plain, tmp_path):
    root = converted(data_of(plain), tmp_path / "data", twelve_bits)
    with pytest.raises(UserError, match="nearly black"):
        densevit.train(plain, data_root=root, work_dir=tmp_path)
    learnt = load_config(densevit.init(plain, tmp_path / "new.py", data_root=root))
    told = load_config(plain, dict(data_root=str(root), image_kind=dict(dtype="uint16", high=4096)))
    wanted, exact, close = (
        first_batches(each, 1, "val")[0]["inputs"][0] for each in (load_config(plain), told, learnt)
    )
    assert torch.equal(exact, wanted)
    low, high = learnt.image_kind.low / 16, learnt.image_kind.high / 16
    assert (close - ((wanted - low) * 256 / (high - low)).clamp(0, 255)).abs().max() <= 1
    assert low < 40 and high > 215
    again = densevit.init(tmp_path / "new.py", tmp_path / "again.py", data_root=data_of(plain))
    assert "kind" not in again.read_text()


def test_a_model_of_pictures_refuses_twelve_bits_unless_told_their_range(plain, finished):
    rgb = np.asarray(Image.open(next(data_of(plain).glob("images/validation/*"))).convert("RGB"))
    with pytest.raises(UserError, match="uint16"):
        densevit.Predictor(finished / "best.pth")(twelve_bits(rgb))
    told = densevit.Predictor(
        finished / "best.pth", cfg_options=dict(image_kind=dict(dtype="uint16", high=4096))
    )
    np.testing.assert_array_equal(
        told(twelve_bits(rgb)).draw(twelve_bits(rgb)),
        densevit.Predictor(finished / "best.pth")(rgb).draw(rgb),
    )


def test_a_segmentor_of_five_bands_keeps_its_kind_in_its_file(plain, tmp_path):
    root = converted(data_of(plain), tmp_path / "data", five_bands)
    config = densevit.init(plain, tmp_path / "new.py", data_root=root)
    kind = load_config(config).image_kind
    assert (kind.bands, kind.dtype) == (5, "float32") and min(kind.low) >= -255 and kind.low[4] >= 5e4
    assert np.asarray(Image.open(densevit.check(config, tmp_path).samples)).std() > 20
    run = densevit.train(config, work_dir=tmp_path / "run", cfg_options=SHORT)
    assert densevit.test(run, work_dir=tmp_path) == run.scores
    # The config that it came from says nothing of bands, and the file overrules it.
    assert densevit.test(plain, run, data_root=root, work_dir=tmp_path) == run.scores
    path = next(root.glob("images/validation/*"))
    predictor = densevit.Predictor(run)
    result = predictor(path)
    np.testing.assert_array_equal(predictor(tifffile.imread(path)).labels, result.labels)
    cli.main(["predict", str(run.checkpoint), str(path), "--out", str(tmp_path / "out")])
    np.testing.assert_array_equal(Image.open(next(tmp_path.glob("out/labels/*"))), result.labels)
    assert result.draw() == result.draw(tifffile.imread(path))
    with pytest.raises(UserError, match="3 bands of uint8, and the model takes 5 bands of float32"):
        predictor(Image.new("RGB", (64, 56)))
    other_scale = np.abs(tifffile.imread(path)) + 1e6
    with pytest.raises(UserError, match="has values from"):
        predictor(other_scale * np.linspace(1, 2, 64)[:, None])
    lenient = densevit.Predictor(run, cfg_options={"image_kind.blanks": 1})
    assert lenient(other_scale * np.linspace(1, 2, 64)[:, None]).labels.shape == (56, 64)


def test_dark_frames_in_training_make_them_ordinary(plain, tmp_path):
    root = converted(data_of(plain), tmp_path / "data", lambda rgb: rgb * np.uint16(200))
    dark = np.random.default_rng(0).integers(1000, size=(56, 64, 3), dtype=np.uint16)
    tifffile.imwrite(next(root.glob("images/training/*")), dark)
    kind = load_config(densevit.init(plain, tmp_path / "new.py", data_root=root)).image_kind
    assert 0 < kind.blanks < 0.5 and read_input(dark, ImageKind(**kind)).max() < 8


@pytest.mark.parametrize("name", ["mask_rcnn", "detr"])
def test_a_detector_takes_five_bands(request, tmp_path, name):
    base = load_config(request.getfixturevalue(name))
    base.train_dataloader.dataset.pipeline[-1:-1] = [
        dict(type="YOLOXHSVRandomAug"),
        dict(type="Pad", size_divisor=32),
    ]
    root = converted(data_of(base), tmp_path / "data", five_bands)
    config = densevit.init(base, tmp_path / "new.py", data_root=root)
    run = densevit.train(config, work_dir=tmp_path, pretrained="none", cfg_options=SHORT)
    predictor = densevit.Predictor(run)
    assert predictor.config.model.backbone.frozen_stages == -1
    assert np.asarray(predictor(root / "val2017/0.png").above(1).draw()).std() > 20


def test_a_classifier_takes_five_bands_and_its_export_says_how(plain, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    root = converted(data_of(plain) / "images", tmp_path / "data", five_bands)
    for folder, name in zip(sorted(root.iterdir()), "ab", strict=True):
        folder.rename(root / name)
    small = {
        "model.backbone": dict(arch=dict(TINY["deit"], _delete_=True), image_size=32),
        "train_pipeline.1.size": 32,
        "test_pipeline.1.size": 32,
    }
    config = densevit.init("deit_small_imagenet", tmp_path / "new.py", data_root=root, cfg_options=small)
    run = densevit.train(config, work_dir=tmp_path, cfg_options=SHORT)
    session = onnxruntime.InferenceSession(
        densevit.export(run, out=tmp_path / "a.onnx", size=(32, 32), backbone_only=True).path
    )
    stated = json.loads(session.get_modelmeta().custom_metadata_map["image_kind"])
    values = tifffile.imread(next(root.glob("a/*")))[:32, :32]
    low, high = np.array([stated["low"], stated["high"]])
    levels = np.nan_to_num(np.floor(256 * (values - low) / (high - low))).clip(0, 255).astype(np.float32)
    (exported,) = session.run(None, dict(images=levels.transpose(2, 0, 1)[None]))
    predictor, given = densevit.Predictor(run, cfg_options={"test_pipeline.1.crop": None}), []
    predictor.model.data_preprocessor.register_forward_hook(lambda *call: given.append(call[-1]["inputs"]))
    assert sorted(predictor(values).names) == ["a", "b"]
    torch.testing.assert_close(
        torch.tensor(exported), predictor.model.backbone(given[0])[0], atol=0.02, rtol=0
    )
