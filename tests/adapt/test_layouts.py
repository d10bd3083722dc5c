"""Which files `init` takes, what it asks, and what it says of the rest."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from labelled import init, save
from sources import SEGMENTOR, asked, label_maps, scene, stems, write, write_scenes

import densevit
from densevit.data.discovery.links import find_links
from densevit.data.sources.patterns import Pattern, files_in, literal


@pytest.fixture
def root(tmp_path):
    return tmp_path / "it's data"


def assert_all_paired(config, seeds):
    maps = label_maps(config)
    assert sorted(maps) == list(seeds)
    for seed in seeds:
        np.testing.assert_array_equal(maps[seed], scene(seed)[1])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/img_{}.jpg", "b/seg_{}.png"),
        ("sat/{}_sat.jpg", "sat/{}_truth.png"),
        ("image{}.png", "mask{}.png"),
        ("raw/deep/x{}.jpg", "done/deep/x{}.jpg.png"),
        ("case{}/img.png", "case{}/label.png"),
        ("{{a}}*/{}.png", "[b]/{}.png"),
    ],
)
def test_names_pair_by_what_they_share(root, image, mask):
    write_scenes(root, range(8, 14), image, mask)
    assert_all_paired(init(SEGMENTOR, root), range(8, 14))


def test_tiles_with_equal_names_keep_their_own_masks(root):
    for seed in range(9):
        place = f"Tile {seed // 3}/{{}}/part_{seed % 3}.png"
        write_scenes(root, [seed], place.format("images"), place.format("masks"))
    config = init(SEGMENTOR, root)
    assert (config.source.images, config.source.labels) == ("{scene}/images/{id}.*", "{scene}/masks/{id}.png")
    assert len(stems(config)) == 9


def test_scenes_may_repeat_their_number_in_their_folders(root):
    for seed in range(6):
        place = f"group{seed // 3}/{seed // 3}_{{}}/{seed}.png"
        write_scenes(root, [seed], place.format("photos"), place.format("truth"))
    assert_all_paired(init(SEGMENTOR, root), range(6))


def test_two_kinds_of_image_for_one_label_are_asked_about(root):
    for kind in ("before", "after"):
        write_scenes(root, range(6), f"images/{{}}_{kind}.png")
    patterns = {config.source.images for config in asked(SEGMENTOR, root)[1]}
    assert patterns == {"images/{id}_before.*", "images/{id}_after.*"}


def test_a_tile_never_takes_the_mask_of_another_scene(root):
    for seed in range(6):
        write_scenes(
            root,
            [seed],
            f"images/{seed // 3}.jpg_tile{seed % 3}.png",
            f"masks/{seed // 3}.png_tile{seed % 3}.png",
        )
    pairs = [pair for link in find_links(str(root), files_in(str(root))) for pair in link.pairs]
    assert pairs and all(
        image.replace("images", "masks").replace("jpg", "png") == mask for image, mask in pairs
    )


def test_a_figure_beside_the_data_is_no_sample(root):
    write_scenes(root, range(20), "cracks/{}.jpg", "cracks/{}.png")
    write_scenes(root, [99], "figure.jpg", "figure.png")
    assert_all_paired(init(SEGMENTOR, root), range(20))


def test_cityscapes(root):
    for seed, place in enumerate(["train/ulm", "train/ulm", "train/jena", "val/bonn", "test/kiel"]):
        image, stem = f"leftImg8bit/{place}/c_{{}}_19_leftImg8bit.png", f"gtFine/{place}/c_{{}}_19_gtFine"
        ids = np.array([7, 26, 4] if seed < 4 else [0, 1, 3], np.uint8)
        write_scenes(root, [seed], image, f"{stem}_labelIds.png", ids.take)
        write_scenes(
            root, [seed], image, f"{stem}_color.png", lambda labels: np.eye(3, dtype=np.uint8)[labels] * 99
        )
        write_scenes(
            root, [seed], image, f"{stem}_instanceIds.png", np.array([7, 26000, 26001], np.uint16).take
        )
    config = init(SEGMENTOR, root)
    summary = densevit.check(config, root.parent / "check")
    assert {name: split["images"] for name, split in summary.splits.items()} == dict(train=3, val=1)
    assert summary.splits["val"]["counts"]["car"] == (scene(3)[1] == 1).sum()
    assert (len(summary.classes), summary.splits["val"]["ignored_pixels"]) == (19, (scene(3)[1] == 2).sum())


def test_two_annotators_are_asked_about_and_each_command_works(root):
    write_scenes(root, range(6), "Image_{}.jpg", "Image_{}_1stHO.png")
    write_scenes(root, range(6), "Image_{}.jpg", "Image_{}_2ndHO.png", np.flipud)
    first, second = asked(SEGMENTOR, root)[1]
    assert_all_paired(first, range(6))
    np.testing.assert_array_equal(label_maps(second)[3], np.flipud(scene(3)[1]))
    assert_all_paired(init(SEGMENTOR, root, "--labels", "*_1stHO.png"), range(6))


def test_masks_that_are_all_alike_are_not_taken_for_labels_that_cannot_be_read(root):
    write_scenes(root, range(6), change=lambda labels: np.tri(*labels.shape, dtype=np.uint8))
    for seed in range(6):
        write("", root / f"truth/{seed}.mat")
    assert "MATLAB" in asked(SEGMENTOR, root)[0]


def test_stated_patterns_choose_the_files_and_keep_the_splits(root):
    for split, seeds in dict(training=range(4), validation=range(4, 6)).items():
        write_scenes(root, seeds, f"{split}/rgb/{{}}_left.png", f"{split}/1st/{{}}_manual.gif")
        write_scenes(root, seeds, f"{split}/rgb/{{}}_right.png", f"{split}/2nd/{{}}_manual.gif", np.flipud)
    with pytest.raises(SystemExit, match=r"No image pairs(?s:.*)matches 12 files(?s:.*)matches 6 files"):
        init(SEGMENTOR, root, "--images", "{split}/rgb/{id}.png", "--labels", "{split}/1st/{id}.gif")
    config = init(
        SEGMENTOR, root, "--images", "{split}/rgb/{id}_left.png", "--labels", "{split}/1st/{id}_manual.gif"
    )
    assert_all_paired(config, range(6))
    assert stems(config, "val") == ["4_left", "5_left"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("{}.png", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("{}.HEIC", "", "HEIC photos"),
    ],
)
def test_a_refusal_names_what_it_found(root, name, text, message):
    for seed in range(3):
        write(text, root / "images" / name.format(seed))
        write(text, root / "masks" / name.format(seed))
    with pytest.raises(SystemExit, match=f"3 of images/(?s:.*){message}"):
        init(SEGMENTOR, root)


def test_every_file_is_accounted_for(root, capsys):
    write_scenes(root, range(8))
    for name in ("images/bare.png", "images/also bare.png", "spare/x.png", "spare/y.png"):
        save(scene(99)[0], root / name)
    densevit.check(init(SEGMENTOR, root), root.parent / "check")
    summary = json.loads((root.parent / "check/summary.json").read_text())
    splits = summary["splits"].values()
    assert (sum(s["images"] for s in splits), sum(s["images_without_labels"] for s in splits)) == (8, 2)
    assert sum(s["counts"]["class 1"] for s in splits) == sum(
        (scene(seed)[1] == 1).sum() for seed in range(8)
    )
    assert summary["unused_files"] == {"spare/*.png": 2}
    assert "2 of spare/*.png" in capsys.readouterr().out


@given(st.text("ab{}*.[]( é", min_size=1, max_size=8), st.text("ab/_", min_size=1, max_size=5))
def test_any_name_stays_text_in_a_pattern(name, key):
    assert Pattern(f"x{literal(name)}/{{id}}.png").expression.fullmatch(f"x{name}/{key}.PNG")["id"] == key
