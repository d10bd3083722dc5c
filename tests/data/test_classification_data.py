import os
import pickle

import numpy as np
import pytest
import timm
import torch
from labelled import split_of
from PIL import Image
from tiny_classifiers import CLASSES, write_patterns

from densevit.configure.loading import load_config
from densevit.data import views
from densevit.data.cifar import CIFAR
from densevit.data.class_folder import ClassFolder
from densevit.data.repeated import RepeatedSampler
from densevit.errors import UserError


@pytest.fixture
def root(tmp_path):
    (tmp_path / "meta").mkdir()
    return write_patterns(tmp_path, train=2, val=1, side=8)


def labelled(dataset):
    samples = map(dataset.get_data_info, range(len(dataset)))
    return {os.path.relpath(s["img_path"], dataset.folder): dataset.classes[s["gt_label"]] for s in samples}


def test_labels_follow_the_training_folders_when_a_class_is_absent(root):
    (root / "val/checks/0.png").unlink()
    (root / "val/checks").rmdir()
    (root / "train/.ipynb_checkpoints").mkdir()
    dataset = ClassFolder(root, "val")
    assert dataset.classes == CLASSES
    assert labelled(dataset) == {"columns/0.png": "columns", "rows/0.png": "rows"}


def test_a_configs_order_of_classes_goes_by_name(root):
    (root / "meta/val.txt").write_text("rows/0.png 2\nchecks/0.png 0\n")
    for split in ("train", "val"):
        dataset = ClassFolder(root, split, dict(classes=CLASSES[::-1]))
        assert dataset.classes == CLASSES[::-1]
        assert all(path.startswith(name) for path, name in labelled(dataset).items())


@pytest.mark.parametrize(
    "text",
    [
        "rows/a b 7.png 0\nchecks/0.png 2",
        "\ufeffrows\\a b 7.png\t0\r\n\r\n checks/0.png  2 \r\n",
        '"val/rows/a b 7.png",0\nval/checks/0.png;2\n',
    ],
)
def test_a_list_overrules_the_folders(root, text):
    (root / "val/rows/0.png").rename(root / "val/rows/a b 7.png")
    (root / "meta/classes.txt").write_text("tabby cat\ndog\nbird\n")
    (root / "meta/val.txt").write_bytes(text.encode())
    assert labelled(ClassFolder(root, "val")) == {"rows/a b 7.png": "tabby cat", "checks/0.png": "bird"}


def test_a_training_list_names_the_classes_by_its_folders(root):
    (root / "meta/train.txt").write_text("rows/0.png 0\nchecks/0.png 1\ncolumns/1.png 2\n")
    assert ClassFolder(root, "val").classes == ("rows", "checks", "columns")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows/0.png 3", "outside the 3 classes"),
        ("rows/0.png 0\nrows/0.png -1", "line 2"),
        ("rows/0.png 1.0", "PATH LABEL"),
        ("rows/9.png 1", "9.png"),
        ("", "no labelled images"),
    ],
)
def test_faults_of_a_list_are_named(root, text, message):
    (root / "meta/val.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        ClassFolder(root, "val")


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ("a\nb\na", "'a' more than once")])
def test_faults_of_the_class_names_are_named(root, text, message):
    (root / "meta/classes.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        ClassFolder(root, "val")


def test_faults_of_folders_are_named(root):
    (root / "train/rows/1.png").write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"1\.png is not a readable image"):
        ClassFolder(root, "train")
    (root / "val/rows").rename(root / "val/row")
    with pytest.raises(UserError, match="Did you mean rows"):
        ClassFolder(root, "val")
    with pytest.raises(UserError, match="--data-root"):
        ClassFolder(root / "elsewhere", "val")


def test_imagenet_sample_has_the_standard_labels(shared):
    dataset = ClassFolder(shared / "data/imagenet", "val")
    assert (len(dataset), len(dataset.classes)) == (200, 1000)
    assert labelled(dataset)["n01496331/n01496331.JPEG"] == "electric ray"


def write_cifar(folder, pixels, labels, hundred, binary):
    folder.mkdir()
    names, key = [f"class_{n}" for n in range(100 if hundred else 10)], "fine_" if hundred else ""
    files = ["train", "test"] if hundred else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text(
            "\n".join(names) + "\n\n"
        )
        records = np.column_stack([*[np.zeros_like(labels)] * hundred, labels, pixels]).astype(np.uint8)
        for name in files:
            records.tofile(folder / f"{name}.bin")
    else:
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(
            pickle.dumps({f"{key}label_names": names})
        )
        for name in files:
            content = {b"data": pixels, f"{key}labels".encode(): labels}
            (folder / name).write_bytes(pickle.dumps(content, protocol=2 if hundred else 5))


@pytest.mark.parametrize(
    "name", ["cifar-100-binary", "cifar-100-python", "cifar-10-batches-bin", "cifar-10-batches-py"]
)
def test_cifar_in_every_form(name, tmp_path):
    pixels, hundred = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8), "100" in name
    write_cifar(tmp_path / name, pixels, [7, 3], hundred, "bin" in name)
    for root in (tmp_path, tmp_path / name):
        train, test = (CIFAR(root, split, pipeline=[views.TestView(32, None)]) for split in ("train", "test"))
        assert (len(train), len(test), len(test.classes)) == ((2, 2, 100) if hundred else (10, 2, 10))
        assert test[1]["data_samples"].gt_label == 3
        assert test[1]["inputs"].flatten().tolist() == pixels[1].tolist()


def test_cifar_runs_no_code_and_names_a_cut_off_file(tmp_path):
    class Callback:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, binary in (("python", False), ("binary", True)):
        write_cifar(tmp_path / name, np.zeros((2, 3072), np.uint8), [1, 2], True, binary)
    (tmp_path / "python/train").write_bytes(pickle.dumps(Callback()))
    with pytest.raises(UserError, match=r"would run \w+\.mkdir"):
        CIFAR(tmp_path / "python")
    assert not (tmp_path / "ran").exists()
    os.truncate(tmp_path / "binary/train.bin", 5000)
    with pytest.raises(UserError, match=r"train\.bin is not a whole"):
        CIFAR(tmp_path / "binary")
    with pytest.raises(UserError, match="no CIFAR"):
        CIFAR(tmp_path / "absent")


@pytest.mark.parametrize("size", [(50, 75), (91, 40), (20, 21)])
def test_test_view_equals_timms(size):
    rgb = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    peer = timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.9, normalize=False)
    assert torch.equal(
        views.TestView(32, 0.9)(dict(img=rgb[..., ::-1]))["inputs"], peer(Image.fromarray(rgb))
    )


def test_train_view_has_a_switch_for_each_augmentation():
    sample = dict(img=np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    off, plain = dict(size=16, padding=0, flip=0), views.TestView(16, None)(sample)["inputs"]
    for on in ({}, dict(flip=0.5), dict(padding=4), dict(padding=None), dict(rand_augment=dict(magnitude=9))):
        view = views.TrainView(**off | on)
        assert all(torch.equal(view(sample)["inputs"], plain) for _ in range(8)) == (not on)


def test_repeated_sampler_keeps_the_epochs_length():
    sampler = RepeatedSampler(dataset=range(12), seed=0)
    first = list(sampler)
    assert first == [index for index in first[::3] for _ in range(3)]
    assert len(set(first)) == 4
    sampler.set_epoch(1)
    assert list(sampler) != first


def test_the_cifar_configs_never_validate_on_the_test_images(tmp_path):
    write_cifar(tmp_path / "cifar", np.zeros((60, 3072), np.uint8), [1, 2] * 30, True, True)
    config, images = load_config("vit_local_cifar100"), {}
    for name in ("train", "val", "test"):
        dataset = split_of(config, name, data_root=str(tmp_path / "cifar"))
        images[name] = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
    assert sorted(images["train"] + images["val"]) == sorted(f"train/{row}" for row in range(60))
    assert images["test"] == [f"test/{row}" for row in range(60)]
