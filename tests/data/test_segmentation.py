import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from labelled import bands, build, orientation, photo, save, split_of, write_pairs
from PIL import Image

from densevit.configure.loading import load_config
from densevit.data.findings import describe
from densevit.data.masks import code_of, inspect_mask, read_mask
from densevit.errors import UserError

RED, GREEN = (200, 0, 0), (0, 200, 0)


def dataset(root, classes=("a", "b", "c"), **options):
    return build(
        "mmseg",
        type="densevit.SegDataset",
        data_root=str(root),
        data_prefix=dict(img_path="images/train", seg_map_path="masks/train"),
        metainfo=dict(classes=classes),
        pipeline=[dict(type="densevit.LoadImage"), dict(type="densevit.LoadMask")],
        **options,
    )


def with_palette(indices, colours):
    image = Image.fromarray(indices).convert("P")
    image.putpalette([part for colour in colours for part in colour])
    return image


@pytest.mark.parametrize("split", ["train", "val"])
def test_ade20k_samples_equal_mmsegs(shared, split):
    ours = split_of(load_config("mpvit_upernet_ade20k"), split, data_root=str(shared / "data/ade"))
    stock = load_config("mmseg::_base_/datasets/ade20k.py", dict(default_scope="mmseg"))
    theirs = split_of(stock, split, data_root=str(shared / "data/ade/ADEChallengeData2016"))
    assert len(ours) == len(theirs)
    assert ours.metainfo["classes"] == theirs.metainfo["classes"]
    for index in range(0, len(ours), 2):
        samples = []
        for source in (ours, theirs):
            np.random.seed(index)
            samples.append(source[index])
        assert torch.equal(*(sample["inputs"] for sample in samples))
        assert torch.equal(*(sample["data_samples"].gt_sem_seg.data for sample in samples))


@given(
    st.sampled_from([np.uint8, np.uint16]).flatmap(lambda t: arrays(t, array_shapes(min_dims=2, max_dims=2)))
)
def test_any_mask_is_mapped_and_counted_exactly(tmp_path_factory, stored):
    path = save(stored, tmp_path_factory.mktemp("mask") / "a.png")
    values, labels, counts = np.unique(stored, return_inverse=True, return_counts=True)
    table = {value: label for label, value in enumerate(values.tolist())}
    np.testing.assert_array_equal(read_mask(path, table), labels.reshape(stored.shape))
    width, height, found = inspect_mask(str(path))
    assert (height, width) == stored.shape
    assert {code: facts[0] for code, facts in found.items()} == dict(zip(table, counts, strict=True))


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (bands([0, 1, 2]), {}),
        (with_palette(bands([0, 1, 2]), [GREEN, RED, (0, 0, 0)]), {}),
        (bands([(0, 0, 0), (1, 1, 1), (2, 2, 2)]), {}),
        (bands([(0, 255), (1, 255), (2, 255)]), {}),
        (bands([1, 2, 3]), dict(reduce_zero_label=True)),
        (bands([(0, 0, 0), RED, GREEN]), dict(class_values=["#000000", "#c80000", "#00C800"])),
        (bands([(0, 0, 0, 0), (*RED, 255), (*GREEN, 255)]), dict(class_values=[0, "#c80000", "#00c800"])),
        (bands([0, 256, 513], np.uint16), dict(class_values=[0, 256, 513])),
    ],
    ids=["grey", "palette", "grey-as-rgb", "grey-alpha", "from-1", "rgb", "rgba", "16-bit"],
)
def test_every_encoding_gives_the_same_labels(tmp_path, mask, options):
    write_pairs(tmp_path, mask)
    np.testing.assert_array_equal(dataset(tmp_path, **options)[0]["gt_seg_map"], bands([0, 1, 2]))


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_masks_of_0_and_255_are_two_classes(tmp_path, mode):
    write_pairs(tmp_path, Image.fromarray(bands([0, 255])).convert(mode))
    np.testing.assert_array_equal(dataset(tmp_path, ["back", "crack"])[0]["gt_seg_map"], bands([0, 1]))


def test_255_is_ignored_beside_indices(tmp_path):
    write_pairs(tmp_path, bands([0, 1, 255, 11]))
    labels = dataset(tmp_path, ["a", "b"], ignored_values=[11])[0]["gt_seg_map"]
    np.testing.assert_array_equal(labels, bands([0, 1, 255, 255]))


def test_labels_do_not_wrap_at_256(tmp_path):
    write_pairs(tmp_path, bands([0, 255, 256, 299, 65535], np.uint16))
    classes = [str(number) for number in range(300)]
    labels = dataset(tmp_path, classes, ignore_index=65535)[0]["gt_seg_map"]
    np.testing.assert_array_equal(labels, bands([0, 255, 256, 299, 65535], np.uint16))
    with pytest.raises(UserError, match="ignore_index=255 must lie between the 300 classes"):
        dataset(tmp_path, classes)


@pytest.mark.parametrize(
    ("values", "classes", "message"),
    [
        ([0, 1], "ab", "leaves one class"),
        ([0, 255], "ab", "leaves no class"),
        ([0, 1, 2], "abc", "shift the rest"),
    ],
)
def test_labels_from_0_are_refused_under_reduce_zero_label(tmp_path, values, classes, message):
    write_pairs(tmp_path, bands(values))
    with pytest.raises(UserError, match=message):
        dataset(tmp_path, list(classes), reduce_zero_label=True)


@pytest.mark.parametrize(
    ("name", "image", "options", "message"),
    [
        ("masks/train/1.png", bands([0, 7]), {}, r"outside the 3 classes(?s:.*)1\.png: 7"),
        ("masks/train/1.png", bands([RED]), {}, r"1\.png: #c80000"),
        ("masks/train/1.png", bands([0])[:20], {}, r"1\.jpg is 48x32, but .*1\.png is 48x20"),
        ("masks/train/1.png", bands([0]), dict(format="JPEG"), r"1\.png is a JPEG"),
        ("images/train/1.jpg", photo(), dict(exif=orientation(6)), "32x48 once its EXIF rotation is applied"),
        ("images/train/1.png", photo(), {}, r"share a stem(?s:.*)1\.jpg, .*1\.png"),
        ("images/train/lone.jpg", photo(), {}, r"Images without a mask(?s:.*)lone\.jpg"),
        ("masks/train/lone.png", bands([0]), {}, r"Masks without an image(?s:.*)lone\.png"),
    ],
)
def test_a_fault_names_its_file(tmp_path, name, image, options, message):
    write_pairs(tmp_path, bands([0, 1, 2]))
    save(image, tmp_path / name, **options)
    with pytest.raises(UserError, match=message):
        dataset(tmp_path)


def test_differing_palettes_are_refused(tmp_path):
    write_pairs(tmp_path, with_palette(bands([0, 1]), [RED, GREEN]))
    save(with_palette(bands([0, 1]), [GREEN, RED]), tmp_path / "masks/train/2.png")
    with pytest.raises(UserError, match=r"differ in their palettes(?s:.*)2\.png"):
        dataset(tmp_path)


def test_mixed_files_pair_by_stem(tmp_path):
    root = tmp_path / "mes données"
    files = {"a.jpg": "RGB", "b.JPG": "L", "c.jpeg": "CMYK", "d.png": "RGBA", "sub/é t.v2.jpg": "RGB"}
    for number, (name, mode) in enumerate(files.items()):
        save(photo().convert(mode), root / "images/train" / name)
        stem = unicodedata.normalize("NFD", name.rpartition(".")[0])
        save(bands([0, number]), root / "masks/train" / f"{name if number == 1 else stem}.PNG")
    save(photo(), root / "images/train/lone.jpg")
    found = dataset(root, list("abcde"), skip_missing=True)
    assert [found[index]["gt_seg_map"].max() for index in range(len(found))] == [0, 1, 2, 3, 4]
    assert {found[index]["img"].shape for index in range(5)} == {(32, 48, 3)}
    assert "lone.jpg" in describe(found.survey().findings.notes)[0]


def test_an_empty_set_is_an_error(tmp_path):
    for folder in ("images/train", "masks/train"):
        (tmp_path / folder).mkdir(parents=True)
    with pytest.raises(UserError, match="No usable pair"):
        dataset(tmp_path, skip_missing=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(classes="cat"), "a list of names"),
        (dict(classes=["a", "a"]), "more than once"),
        (dict(class_values=[0, 1]), "a mask value of its own"),
        (dict(ignored_values=[2]), "a mask value of its own"),
        (dict(class_values=[0, 1, "red"]), "'red' is not a mask value"),
        (dict(holdout=dict(part="valid")), "holdout is"),
    ],
)
def test_mistaken_options_are_explained(tmp_path, options, message):
    write_pairs(tmp_path, bands([0, 1, 2]))
    with pytest.raises(UserError, match=message):
        dataset(tmp_path, **options)


def test_a_grey_colour_is_its_grey_value():
    assert code_of("#808080") == 128
    assert len({code_of("#000080"), code_of("#008000"), code_of("#800000"), 128}) == 4


def test_a_list_names_stems_or_images(tmp_path):
    write_pairs(tmp_path, bands([0, 1, 2]))
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf0\r\n\r\n2.jpg \r\n")
    found = dataset(tmp_path, ann_file="list.txt")
    assert [found.get_data_info(n)["img_path"][-5:] for n in range(len(found))] == ["0.jpg", "2.jpg"]
    for content, message in (
        (b"0\n7.jpg", r"name no image or mask(?s:.*)7\.jpg"),
        (b"\xff\xfe0\0", "not UTF-8"),
    ):
        (tmp_path / "list.txt").write_bytes(content)
        with pytest.raises(UserError, match=message):
            dataset(tmp_path, ann_file="list.txt")


def test_12_bit_images_in_16_bit_files_are_refused(tmp_path):
    for number in range(2):
        save(bands([0, 1, 2]), tmp_path / f"masks/train/{number}.png")
        save(bands([0, 4095], np.uint16), tmp_path / f"images/train/{number}.png")
    with pytest.raises(UserError, match=r"nearly black(?s:.*)0\.png has values from 0 to 4095"):
        dataset(tmp_path)
    save(bands([0, 60000], np.uint16), tmp_path / "images/train/1.png")
    assert len(dataset(tmp_path)) == 2  # the other is then just a dark one
