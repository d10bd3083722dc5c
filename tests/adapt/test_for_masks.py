import numpy as np
import pytest
from labelled import bands, init, photo, save, split_of, write_pairs
from PIL import Image

from densevit.adapt.checks import check_config
from densevit.data.discovery.class_lists import read_class_list

START = "mpvit_upernet_ade20k"
BLACK, RED, GREEN = (0, 0, 0), (200, 0, 0), (0, 200, 0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my data"


def names_along(config, split="train"):
    """The class of each band of the first mask, from the left. None is ignored."""
    dataset = split_of(config, split, pipeline=[dict(type="densevit.LoadMask")])
    row = dataset[0]["gt_seg_map"][0].tolist()
    return [None if label == dataset.ignore_index else dataset.classes[label] for label in dict.fromkeys(row)]


def sizes(config):
    return [len(split_of(config, split)) for split in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("images", "masks", "suffix"),
    [
        ("images/{}", "annotations/{}", ""),
        ("{}/images", "{}/masks", ""),
        ("export/{}_images", "export/{}_labels", "_L"),
        ("img_dir/{}/city", "ann_dir/{}/city", ""),
        ("{}", "{}annot", ""),
        ("{}", "{}", "_mask"),
        ("crack-segmentation/{}", "crack-segmentation/{}", "_mask"),
        ("{}", "{}", ""),
    ],
)
def test_layouts_with_splits(root, images, masks, suffix):
    for split, count in dict(train=3, valid=2, test=1).items():
        split = "val" if split == "valid" and "annot" in masks else split
        write_pairs(root, bands([0, 1]), images.format(split), masks.format(split), count, suffix)
    config = init(START, root)
    assert sizes(config) == [3, 2, 1]
    assert names_along(config) == ["background", "foreground"]
    assert config.model.decode_head.num_classes == config.model.auxiliary_head.num_classes == 2


def test_one_split_is_divided_and_init_says_so(root, capsys):
    write_pairs(root, bands([0, 255]), "images", "masks", count=10)
    save(photo(), root / "images/unlabelled.jpg")
    config = init(START, root)
    parts = [split_of(config, split) for split in ("train", "val")]
    train, val = ({part.get_data_info(n)["img_path"] for n in range(len(part))} for part in parts)
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)
    printed = capsys.readouterr().out
    assert "is held out" in printed
    assert "unlabelled.jpg" in printed


@pytest.mark.parametrize("palette", [False, True])
def test_cvat_segmentation_masks(root, palette):
    mask = Image.fromarray(bands([GREEN, BLACK, RED]))
    write_pairs(root, mask.quantize(3) if palette else mask, "JPEGImages", "SegmentationClass", count=5)
    write_pairs(root, bands([BLACK, (128, 0, 0)]), "JPEGImages", "SegmentationObject", count=5)
    (root / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nrust:200,0,0::\nmoss:0,200,0::\nice:0,0,9::\n"
    )
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/Train.txt").write_text("0\r\n1\r\n2\r\n")
    (root / "ImageSets/Segmentation/Validation.txt").write_text("3\n4\n")
    config = init(START, root)
    assert sizes(config) == [3, 2, 2]
    assert config.metainfo.classes == ["background", "rust", "moss", "ice"]
    assert names_along(config, "val") == ["moss", "background", "rust"]


def test_labelme_voc(root):
    write_pairs(
        root, Image.fromarray(bands([0, 2, 255])).convert("P"), "JPEGImages", "SegmentationClass", count=5
    )
    for number in range(5):
        save(photo(), root / f"SegmentationClassVisualization/{number}.jpg")
    (root / "class_names.txt").write_text("_background_\nbus\ncar")
    assert names_along(init(START, root)) == ["_background_", "car", None]


def test_roboflow_masks(root):
    for split in ("train", "valid"):
        write_pairs(root, bands([2, 0, 1]), split, split, suffix="_mask")
        (root / split / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, crack\n2, rust")
    assert names_along(init(START, root)) == ["rust", "background", "crack"]


@pytest.mark.parametrize(
    ("values", "names", "expected"),
    [
        ([0, 1, 2, 255], None, ["class 0", "class 1", "class 2", None]),
        ([0, 128, 255], None, ["class 0", "class 128", "class 255"]),
        ([BLACK, RED, GREEN], None, ["class 0", "class #c80000", "class #00c800"]),
        ([0, 255], "crack", ["background", "crack"]),
        ([0, 1], "crack", ["background", "crack"]),
        ([0, 255], "wall\ncrack", ["wall", "crack"]),
        ([0, 1, 255], "wall\ncrack", ["wall", "crack", None]),
        ([0, 1, 255], "a\nb\nc", ["a", "b", None]),
        ([0, 100, 255], "a\nb\nc", ["a", "b", "c"]),
        ([1, 2, 3], "a\nb\nc", ["a", "b", "c"]),
        ([0, 0, 0, 1, 2], "a\nb", ["background", "a", "b"]),
        ([0, 1, 2], "background\na", ["background", "a", None]),
        ([0, 0, 0, 1, 3], "a\nb\nc", ["background", "a", "c"]),
        ([0] * 6 + [1, 2, 3, 4] * 2 + [5], "a\nb\nc\nd\ne", [*"abcde", None]),
        ([0, 1, 2], "unlabelled\na\nb", [None, "a", "b"]),
        ([0, 7, 3], "7 road\n3: sky", ["background", "road", "sky"]),
        ([GREEN, RED], "rust:200,0,0\nmoss:0,200,0", ["moss", "rust"]),
    ],
    ids=str,
)
def test_the_encoding_comes_from_the_data(root, values, names, expected):
    for split in ("train", "val"):
        write_pairs(root, bands(values), f"images/{split}", f"masks/{split}", count=1)
    if names:
        (root / "classes.txt").write_text(names)
    assert names_along(init(START, root), "val") == expected


def test_more_than_255_classes_get_another_ignore_index(root):
    write_pairs(
        root, np.arange(300, dtype=np.uint16).repeat(48 * 32 // 300 + 1)[: 48 * 32].reshape(32, 48) * 2
    )
    (root / "classes.txt").write_text("".join(f"{2 * number} c{number}\n" for number in range(300)))
    config = init(START, root)
    assert config.model.data_preprocessor.seg_pad_val == config.model.auxiliary_head.ignore_index == 65535
    assert split_of(config, "val")[0]["data_samples"].gt_sem_seg.data.max() == 255
    assert config.val_evaluator.ignore_index == 65535
    assert config.train_dataloader.dataset.pipeline[2].seg_pad_val == 65535


def test_ambiguous_folders_get_a_message(root):
    write_pairs(root, bands([0, 1, 2]))
    (root / "classes.txt").write_text("a\nb")
    with pytest.raises(SystemExit, match=r"0, 1, 2 .*0\.png.*unclear.*Begin each line with its value"):
        init(START, root)
    (root / "classes.txt").write_text("1 a\n2 b\n3 c")
    with pytest.raises(SystemExit, match="counts from 1 to 3, but the masks hold 0, 1, 2"):
        init(START, root)
    (root / "classes.txt").write_text("0 a\n1 b\nc")
    with pytest.raises(SystemExit, match="the line 'c' does not give"):
        init(START, root)
    (root / "classes.txt").write_text("a\nb")
    write_pairs(root, bands([RED, GREEN]))
    with pytest.raises(SystemExit, match="does not say which class has which"):
        init(START, root)
    write_pairs(root, Image.fromarray(bands([0, 120, 255])).rotate(20, Image.Resampling.BILINEAR))
    with pytest.raises(SystemExit, match="smoothed or compressed"):
        init(START, root)
    write_pairs(root, bands([0, 1]), masks="labels/train")
    with pytest.raises(SystemExit, match="read in 2 ways"):
        init(START, root)
    assert not list(root.parent.glob("*.py"))


def test_camvid_and_ade20k(shared, tmp_path):
    for name in ("camvid", "ade"):
        (tmp_path / name).symlink_to(shared / "data" / name)
    camvid = init(START, tmp_path / "camvid")
    assert camvid.metainfo.classes == (shared / "data/camvid/classes.txt").read_text().split()
    dataset = split_of(camvid, "val", pipeline=[dict(type="densevit.LoadMask")])
    stored = np.asarray(Image.open(dataset[0]["seg_map_path"]))
    np.testing.assert_array_equal(dataset[0]["gt_seg_map"], np.where(stored == 11, 255, stored))
    assert (camvid.train_cfg.max_iters, camvid.param_scheduler[-1].end, sizes(camvid)) == (
        2500,
        2500,
        [100, 30, 30],
    )
    ade = split_of(init(START, tmp_path / "ade"), "val")
    assert (len(ade.classes), ade.table[0], ade.table[150]) == (150, 255, 149)


def test_a_stock_config_gets_our_data_sets(root):
    write_pairs(root, bands([0, 1, 2]))
    config = init("mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py", root)
    assert check_config(config, ["train", "val", "test"]) == []
    assert config.custom_imports.imports == ["densevit"]
    assert split_of(config, "val")[0]["data_samples"].gt_sem_seg.data.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeff1 road, wet\r\n\r\n2\tsky \r\n"),
        ("_classes.csv", 'Pixel Value, Class\n1, "road, wet"\n2, sky'),
        ("classes.csv", "Name;ID\r\nroad, wet;1.0\r\nsky;2\r\n;\r\n"),
        ("class_dict.csv", 'name,r,g,b\n"road, wet",1,1,1\nsky,2,2,2'),
    ],
)
def test_class_lists_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert read_class_list(tmp_path / name)[1:3] == (["road, wet", "sky"], [1, 2])
