import numpy as np
from PIL import Image

from densevit.data.scenes import CLASSES, write_scenes


def read(root, kind, split):
    return np.stack([np.asarray(Image.open(path)) for path in sorted((root / kind / split).iterdir())])


def test_layout_and_labels_follow_ade20k(tmp_path):
    root = write_scenes(tmp_path, train=3, val=2, size=(80, 64))
    assert read(root, "images", "training").shape == (3, 64, 80, 3)
    labels = read(root, "annotations", "validation")
    assert labels.shape == (2, 64, 80)
    assert np.unique(labels).tolist() == list(range(len(CLASSES) + 1))


def test_scenes_repeat_for_a_seed_and_splits_share_none(tmp_path):
    first, second = (write_scenes(tmp_path / name, train=4, val=4) for name in "ab")
    assert np.array_equal(read(first, "images", "training"), read(second, "images", "training"))
    scenes = np.concatenate([read(first, "images", split) for split in ("training", "validation")])
    assert len(np.unique(scenes, axis=0)) == 8


def test_colour_alone_does_not_tell_things_apart(tmp_path):
    root = write_scenes(tmp_path, train=100, val=30)

    def pixels(split):
        colours = read(root, "images", split).reshape(-1, 3) // 16 @ [256, 16, 1]
        return colours, read(root, "annotations", split).ravel()

    votes = np.zeros((16**3, len(CLASSES) + 1), int)
    np.add.at(votes, pixels("training"), 1)
    colours, truth = pixels("validation")
    guess = votes.argmax(1)[colours]
    for name in ("house", "tree", "car", "balloon"):
        label = CLASSES.index(name) + 1
        iou = ((guess == label) & (truth == label)).sum() / ((guess == label) | (truth == label)).sum()
        assert iou < 0.45, name
