"""No score counts an image that was trained on, and published splits are kept."""

import json
import shutil

import numpy as np
import pytest
from labelled import init, save
from sources import CLASSIFIER, SEGMENTOR, asked, scene, stems, write, write_scenes

from densevit.adapt.checks import check_config
from densevit.data.discovery.roles import roles_of
from densevit.data.holdout import draw_evenly


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def sides(config):
    return [stems(config, split) for split in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("folders", "roles"),
    [
        ("traincrop testcrop", "train test"),
        ("Train_Images Validation TestDataset", "train val test"),
        ("training/train training/val", "train val"),
        ("north test_site train_station valve", "- - - -"),
        ("train/test_site val/contest", "train val"),
    ],
)
def test_roles(folders, roles):
    found = roles_of(folders.split())
    assert [found.get(folder, "-")[0] for folder in folders.split()] == roles.split()


PARTS = dict(train=[1, 2, 3], val=[4, 5], test=[6])


@pytest.mark.parametrize(
    "files",
    [
        {f"ImageSets/Segmentation/{role}.txt": "\n".join(f"p{n}" for n in own) for role, own in PARTS.items()}
        | {"ImageSets/Main/train.txt": "p4\np6", "ImageSets/Segmentation/trainval.txt": "p1\np2\np3\np4\np5"},
        {
            f"{role}_list.txt": "\n".join(f"C:\\d\\images\\p{n}.png masks/p{n}.png" for n in own)
            for role, own in PARTS.items()
        },
        {
            "metadata.csv": "row,file,split\n"
            + "\n".join(f"0,p{n}.png,{r}" for r, own in PARTS.items() for n in own)
        },
        {"splits.json": json.dumps(PARTS)},
    ],
    ids=["voc", "pairs", "column", "mapping"],
)
def test_lists_give_the_splits(root, files):
    write_scenes(root, range(1, 7), "images/p{}.png", "masks/p{}.png")
    for name, text in files.items():
        write(text, root / name)
    assert sides(init(SEGMENTOR, root)) == [["p1", "p2", "p3"], ["p4", "p5"], ["p6"]]


def test_folds_are_asked_about(root):
    write_scenes(root, range(4))
    for fold, (train, val) in enumerate([("0\n1\n2", "3"), ("1\n2\n3", "0")]):
        write(train, root / f"fold{fold}/train.txt")
        write(val, root / f"fold{fold}/val.txt")
    assert [stems(config, "val") for config in asked(SEGMENTOR, root)[1]] == [["3"], ["0"]]


def test_names_give_the_splits(root):
    write_scenes(root, range(5), "train_{}.bmp", "train_{}_anno.bmp")
    write_scenes(root, range(5, 7), "testA_{}.bmp", "testA_{}_anno.bmp")
    assert stems(init(SEGMENTOR, root), "test") == ["testA_5", "testA_6"]


def test_copies_are_neither_scored_after_training_nor_trained_on_before_testing(root):
    for split, seeds in dict(train=range(8), val=range(8, 11), test=range(11, 13)).items():
        write_scenes(root, seeds, f"{split}/images/{{}}.png", f"{split}/masks/{{}}.png")
    write_scenes(root, [0], "val/images/again.png", "val/masks/again.png")
    write_scenes(root, [1], "val/images/saved.jpg", "val/masks/saved.png")
    write_scenes(root, [12], "train/images/leak.png", "train/masks/leak.png")
    changed = scene(3)[0]
    changed[56:62, 30:36] = 255  # as a fixed camera shows a new defect
    for name, picture in dict(mirrored=np.fliplr(scene(2)[0]), defect=changed).items():
        save(picture, root / f"val/images/{name}.png")
        save(scene(2)[1], root / f"val/masks/{name}.png")
    config = init(SEGMENTOR, root)
    assert sides(config) == [list("01234567"), ["10", "8", "9", "defect"], ["11", "12"]]
    assert any("left out of the score. (3)" in note for note in check_config(config))


def test_an_image_that_two_lists_name_is_noted_by_its_name_alone(root):
    write_scenes(root, range(8))
    for name, numbers in dict(train="01234", val="56", test="47").items():
        write("\n".join(numbers), root / f"{name}.txt")
    notes = check_config(init(SEGMENTOR, root))
    assert any(note.endswith("are not trained on. (1)\n    images/4.png") for note in notes)


def test_relatives_stay_together_and_adding_images_moves_none(root):
    def add(seeds):
        for seed in seeds:
            picture, labels, _ = scene(seed)
            noise = np.random.default_rng(seed).integers(0, 4, picture.shape, np.uint8)
            relatives = dict(
                frame=picture + noise, panned=picture[:, [0, *range(79)]], turned=picture[::-1, ::-1]
            )
            named = {f"{seed}-{kind}": each for kind, each in relatives.items()}
            for name, each in {
                f"{seed}-": picture,
                f"{seed}-x_aug1": scene(seed + 500)[0],
                f"{seed}-x": picture,
                **named,
            }.items():
                save(each, root / f"images/{name}.png")
                save(labels, root / f"masks/{name}.png")
        root.with_name("data_config.py").unlink(missing_ok=True)
        config = init(SEGMENTOR, root)
        return [{stem.partition("-")[0] for stem in stems(config, split)} for split in ("train", "val")]

    train, val = add(range(25))
    assert (len(train | val), train & val) == (25, set())
    assert 2 <= len(val) <= 10
    more_train, more_val = add(range(25, 40))
    assert (train - more_train, val - more_val, more_train & more_val) == (set(), set(), set())


@pytest.mark.parametrize("name", ["{}_training", "scan 2 of {}", "b/IMG_{:04}", "{}-1024x768"])
def test_a_fifth_of_a_few_numbered_images_is_held_out(name):
    for first in range(0, 500, 7):
        assert 3 <= sum(draw_evenly(name.format(n)) < 0.2 for n in range(first, first + 20)) <= 5


@pytest.mark.parametrize("is_scarce", [True, False])
def test_unlucky_names_leave_enough_on_both_sides(root, is_scarce):
    names = [name for n in range(1, 200) if (draw_evenly(f"images/{(name := 'x' * n)}") > 0.2) == is_scarce]
    for seed, name in enumerate(names[:20]):
        write_scenes(root, [seed], f"images/{name}.png", f"masks/{name}.png")
    assert len(stems(init(SEGMENTOR, root), "val")) == (2 if is_scarce else 8)


def test_a_class_is_never_held_out_whole(root):
    write_scenes(root, range(20), change=lambda labels: labels.clip(max=1))
    rare, *others = stems(init(SEGMENTOR, root), "val")
    write_scenes(root, [int(rare)])  # it alone has the second class
    root.with_name("data_config.py").unlink()
    train, val, _ = sides(init(SEGMENTOR, root))
    assert rare in train and val == others


def test_links_count_once(root):
    write_scenes(root, range(6))
    for folder in ("images", "masks"):
        (root / folder / "best.png").symlink_to("3.png")
    assert stems(init(SEGMENTOR, root)) == list("012345")


def test_a_classifier_never_validates_on_its_test_images(root):
    for seed in range(24):
        save(scene(seed)[0], root / ("test" if seed > 19 else "train") / "ab"[seed % 2] / f"{seed}.png")
    shutil.copy(root / "test/a/20.png", root / "train/a/leak.png")
    train, val, test = sides(init(CLASSIFIER, root))
    assert (sorted(map(int, train + val)), test) == (list(range(20)), ["20", "21", "22", "23"])
    assert val


def test_a_class_may_be_called_train(root):
    for seed in range(8):
        save(scene(seed)[0], root / ("car", "train")[seed % 2] / f"{seed}.png")
    write("car/0.png\ntrain/1.png", root / "test.txt")
    config = init(CLASSIFIER, root)
    assert (config.metainfo.classes, stems(config, "test"), len(stems(config))) == (
        ["car", "train"],
        ["0", "1"],
        6,
    )


def test_copies_are_not_scored_in_a_config_without_a_source(root):
    write_scenes(root, range(4), "train/images/{}.png", "train/masks/{}.png")
    write_scenes(root, range(3, 6), "val/images/v{}.jpg", "val/masks/v{}.png")
    config = init(SEGMENTOR, root)
    for name, folder in dict(train="train", val="val", test="val").items():
        options = config[f"{name}_dataloader"].dataset
        options.update(
            source=None, data_prefix=dict(img_path=f"{folder}/images", seg_map_path=f"{folder}/masks")
        )
    assert any("left out of the score. (1)" in note for note in check_config(config, ["test"]))
    assert sides(config) == [list("0123"), ["v4", "v5"], ["v4", "v5"]]
    shutil.rmtree(root / "train")
    assert check_config(config, ["test"]) == []
    assert stems(config, "test") == ["v3", "v4", "v5"]
