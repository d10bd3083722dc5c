"""One set of blocks in every format gives the same objects and the same pixels."""

import csv
import io
import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import integers
from labelled import coco, init, perfect_scores, save, split_of, write_coco
from PIL import Image
from pycocotools import mask as rle
from sources import DETECTOR, HEIGHT, SEGMENTOR, WIDTH, asked, infos, label_maps, scene, write, write_scenes

from densevit.data.coco_file import read_coco
from densevit.data.discovery.class_lists import read_class_list
from densevit.data.formats.instances import read_instances
from densevit.data.sources.source import Source

SEEDS = range(6)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "a {set}"


def corners(x, y, w, h):
    return [(x, y), (x + w, y), (x + w, y + h), (x, y + h)]


def yolo(root, shaped):
    write("names:\n  0: red\n  1: blue\ntrain: images\nval: images\n", root / "blocks.yaml")
    for seed in SEEDS:
        rows = [
            [
                label,
                *np.divide(
                    corners(x, y, w, h) if shaped else [(x + w / 2, y + h / 2), (w, h)], (WIDTH, HEIGHT)
                ).flat,
            ]
            for label, (x, y, w, h) in enumerate(scene(seed)[2].values())
        ]
        write("\r\n".join(" ".join(map(str, row)) for row in rows), root / f"labels/{seed}.txt")


def voc(root, shaped):
    for seed in SEEDS:
        text = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        for name, (x, y, w, h) in scene(seed)[2].items():
            points = "".join(
                f"<x{n}>{a}</x{n}><y{n}>{b}</y{n}>" for n, (a, b) in enumerate(corners(x, y, w, h), 1)
            )
            box = f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>"
            text += f"<object><name>{name}</name>{box}{f'<polygon>{points}</polygon>' * shaped}</object>"
        write(text + "</annotation>", root / f"Annotations/{seed}.xml")


def labelme(root, shaped):
    for seed in SEEDS:
        shapes = [
            dict(
                label=name,
                points=corners(*box)[:: 1 if shaped else -2],
                shape_type="polygon" if shaped else "rectangle",
            )
            for name, box in scene(seed)[2].items()
        ]
        write(
            json.dumps(dict(shapes=[*shapes, dict(label="tip", points=[(1, 1)], shape_type="point")])),
            root / f"images/{seed}.json",
        )


def via_regions(seed, shaped):
    for name, (x, y, w, h) in scene(seed)[2].items():
        xs, ys = zip(*corners(x, y, w, h), strict=True)
        polygon = dict(name="polygon", all_points_x=xs, all_points_y=ys)
        yield (
            polygon if shaped else dict(name="rect", x=x, y=y, width=w, height=h),
            dict(type=name, seen="yes"),
        )


def via(root, shaped):
    images = {
        seed: dict(
            filename=f"{seed}.png",
            regions=[dict(shape_attributes=s, region_attributes=a) for s, a in via_regions(seed, shaped)],
        )
        for seed in SEEDS
    }
    write(json.dumps(dict(_via_img_metadata=images)), root / "project.json")


def via_table(root, shaped):
    text = io.StringIO()
    rows = [
        [f"{seed}.png", *map(json.dumps, region)] for seed in SEEDS for region in via_regions(seed, shaped)
    ]
    csv.writer(text).writerows([["#filename", "region_shape_attributes", "region_attributes"], *rows])
    write(text.getvalue(), root / "regions.csv")


def cvat(root, shaped):
    text = "<annotations><version>1.1</version>"
    for seed in SEEDS:
        text += (
            f'<image name="{seed}.png" subset="default" width="{WIDTH}" height="{HEIGHT}"><tag label="day"/>'
        )
        for name, (x, y, w, h) in scene(seed)[2].items():
            if not shaped:
                text += f'<box label="{name}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}" group_id="1"/>'
                continue
            # The upper half is brushed, with a blank column to its left, and the lower half outlined.
            points = ";".join(f"{a},{b}" for a, b in corners(x, y + 5, w, h - 5))
            text += f'<mask label="{name}" rle="{", ".join([f"1, {w}"] * 5)}" left="{x - 1}" top="{y}" '
            text += f'width="{w + 1}" group_id="1"/><polygon label="{name}" points="{points}" group_id="1"/>'
        text += '<points label="tip" points="1,1"/></image>'
    write(text + "</annotations>", root / "annotations.xml")


def predictions(root, shaped):
    found = []
    for seed in SEEDS:
        picture, labels, blocks = scene(seed)
        save(picture, root / f"out/overlays/{seed}.jpg")
        for label, (name, box) in enumerate(blocks.items(), 1):
            mask = dict(
                size=[HEIGHT, WIDTH], counts=rle.encode(np.asfortranarray(labels == label))["counts"].decode()
            )
            entry = dict(
                file_name=f"/far/images/{seed}.png",
                category_name=name,
                bbox=box,
                segmentation=mask if shaped else None,
            )
            found += [dict(entry, score=0.9), dict(entry, score=0.1, bbox=[0, 0, 5, 5])]
    write(json.dumps(found), root / "out/results.json")


def written(root, form, shaped):
    for seed in SEEDS:
        save(scene(seed)[0], root / f"images/{seed}.png")
    form(root, shaped)
    return root


FORMATS = [yolo, voc, labelme, via, via_table, cvat, predictions]


@pytest.mark.parametrize("shaped", [False, True], ids=["boxes", "polygons"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_detector_gets_the_blocks(root, form, shaped):
    config = init(DETECTOR, written(root, form, shaped))
    assert ("mask_head" in config.model.roi_head) == shaped
    samples = infos(config)
    assert len(samples) == len(SEEDS)
    for info in samples:
        found = {
            config.metainfo.classes[each["label"]]: tuple(np.round(each["bbox"], 6))
            for each in info["objects"]
        }
        assert found == scene(int(info["img_path"][-5]))[2]
    assert perfect_scores(split_of(config, "val"))["coco/bbox_mAP"] == pytest.approx(1)


@pytest.mark.parametrize("form", FORMATS)
def test_polygons_train_a_segmentor(root, form):
    config = init(SEGMENTOR, written(root, form, True))
    values = np.array([["background", "red", "blue"].index(name) for name in config.metainfo.classes])
    maps = label_maps(config)
    for seed in SEEDS:
        np.testing.assert_array_equal(values[maps[seed]], scene(seed)[1])


def box_table(header, row):
    """`row` is a format with the fields of a block."""

    def form(root, shaped):
        rows = [
            row.format(seed=seed, name=name, x=x, y=y, w=w, h=h, r=x + w, b=y + h, cx=x + w / 2, cy=y + h / 2)
            for seed in SEEDS
            for name, (x, y, w, h) in scene(seed)[2].items()
        ]
        write("\n".join([header, *rows]), root / "boxes.csv")

    return form


TENSORFLOW = "filename,width,height,class,xmin,ymin,xmax,ymax", "{seed}.png,80,64,{name},{x},{y},{r},{b}"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        TENSORFLOW,
        ("", "/far/images/{seed}.png,{x},{y},{r},{b},{name}"),
        ("Our boxes", '"{seed}.png";"{x}";"{y}";"{r}";"{b}";"{name}";'),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name", "{name},{x},{y},{w},{h},{seed}.png"),
        ("image_id,class_id,class_name,x_center,y_center,w,h", "{seed},{x},{name},{cx},{cy},{w},{h}"),
        ("Our boxes;;\n\nImage;Label;X1;X2;Y1;Y2;", "{seed}.png;{name};{x},0;{r},0;{y},0;{b},0;"),
    ],
)
def test_tables_of_boxes(root, header, row):
    test_a_detector_gets_the_blocks(root, box_table(header, row), False)


def test_a_column_that_could_be_the_class_is_asked_about(root):
    form = box_table("file,paint,x1,y1,x2,y2", "{seed}.png,{name},{x},{y},{r},{b}")
    configs = asked(DETECTOR, written(root, form, False))[1]
    assert [config.metainfo.classes for config in configs] == [["blue", "red"], ["object"]]


def test_sizes_are_not_taken_for_corners(root):
    with pytest.raises(SystemExit, match="end before they begin"):
        init(DETECTOR, written(root, box_table("", "{seed}.png,{x},{y},{w},{h},{name}"), False))


def test_a_table_gives_way_to_the_labels_that_it_was_made_from(root):
    voc(written(root, box_table(*TENSORFLOW), False), False)
    assert init(DETECTOR, root).source.format == "voc"


def text_files(line):
    def form(root, shaped):
        for seed in SEEDS:
            blocks = scene(seed)[2].items()
            rows = [
                line.format(name=name, x=x, y=y, w=w, h=h, r=x + w, b=y + h) for name, (x, y, w, h) in blocks
            ]
            write("\n".join(["gsd:0.1", *rows]), root / f"labels/{seed}.txt")

    return form


def test_kitti_and_dota_are_recognised(root):
    kitti = (
        "{name} 0.00 0 -1.5 {x} {y} {r} {b} 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\nDontCare -1 -1 -10 1 1 9 9"
        + " -1" * 7
    )
    test_a_detector_gets_the_blocks(root / "kitti", text_files(kitti), False)
    test_a_detector_gets_the_blocks(
        root / "dota", text_files("{x} {y} {r} {y} {r} {b} {x} {b} {name} 0"), True
    )


def test_the_order_of_other_pixel_lines_is_asked_about(root):
    message, [config] = asked(DETECTOR, written(root, text_files("({x},{y}),({r},{b}),{name}"), False))
    assert "text:x1,y1,x2,y2,class" in message
    first = infos(config)[0]
    assert [tuple(each["bbox"]) for each in first["objects"]] == [
        *scene(int(first["img_path"][-5]))[2].values()
    ]


def test_regions_that_often_lack_their_attribute_are_asked_about(root):
    written(root, via, True)
    write((root / "project.json").read_text().replace('"blue"', '""'), root / "project.json")
    assert [config.metainfo.classes for config in asked(DETECTOR, root)[1]] == [["red"], ["yes"], ["object"]]


def test_splits_that_share_no_class_are_refused(root):
    for seed in range(20):
        split = ("train", "valid")[seed % 2]
        save(scene(seed)[0], root / f"{split}/{seed}.png")
        write(f"{seed % 2} .5 .5 .2 .2", root / f"{split}/{seed}.txt")
    with pytest.raises(SystemExit, match="No class of the val split occurs in training"):
        init(DETECTOR, root)


def test_cvats_tracks_and_layers(root):
    for seed in SEEDS:
        save(scene(seed)[0], root / f"images/frame_{seed:06}.PNG")
    text = f"<annotations><meta><task><original_size><width>{WIDTH}</width><height>{HEIGHT}</height>"
    text += "</original_size></task></meta>"
    for name, side, layer in (("over", 20, 1), ("under", 10, 0), ("gone", 30, 2)):
        shape = f'points="0,0;{side},0;{side},{side};0,{side}" z_order="{layer}" outside="{layer // 2}"'
        shapes = "".join(f'<polygon frame="{seed}" {shape}/>' for seed in SEEDS)
        text += f'<track label="{name}">{shapes}</track>'
    write(text + "</annotations>", root / "annotations.xml")
    config = init(SEGMENTOR, root)
    assert config.metainfo.classes == ["background", "over", "under"]
    assert np.bincount(label_maps(config)[3].ravel()).tolist() == [WIDTH * HEIGHT - 400, 400]


def test_boxes_do_not_train_a_segmentor(root):
    with pytest.raises(SystemExit, match="are boxes, which do not say what each pixel is"):
        init(SEGMENTOR, written(root, voc, False))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 40 30 8 8", "line 1: 40 is not a share"),
        ("2 .5 .5 .1 .1", "2 is not the number"),
        ("0 .5 .5", "neither"),
    ],
)
def test_a_wrong_yolo_line_is_named(root, line, message):
    write(line, written(root, yolo, False) / "labels/3.txt")
    with pytest.raises(SystemExit, match=f"labels/3.txt: .*{message}"):
        init(DETECTOR, root)


@pytest.mark.parametrize(("removed", "used"), [(1, 6), (3, 3)])
def test_a_few_images_without_a_yolo_file_are_backgrounds(root, removed, used):
    written(root, yolo, False)
    (root / "blocks.yaml").unlink()
    write("no\n007\n", root / "labels/classes.txt")
    for seed in range(removed):
        (root / f"labels/{seed}.txt").unlink()
    config = init(DETECTOR, root)
    assert (len(infos(config)), config.metainfo.classes) == (used, ["no", "007"])


@pytest.mark.parametrize(("other", "emptied", "used"), [(voc, False, 5), (labelme, False, 5), (voc, True, 6)])
def test_an_image_with_objects_in_another_format_is_no_yolo_background(root, other, emptied, used):
    other(written(root, yolo, False), False)
    (root / "labels/0.txt").unlink()
    if emptied:
        write("<annotation></annotation>", root / "Annotations/0.xml")
    assert len(infos(init(DETECTOR, root, "--format", "yolo"))) == used


@pytest.mark.parametrize(("folder", "names"), [(".", ["red", "blue"]), ("data", ["class 0", "class 1"])])
def test_labelimgs_list_names_the_classes_unless_it_is_the_tools_example(root, folder, names):
    (written(root, yolo, False) / "blocks.yaml").unlink()
    write("red\nblue", root / folder / "predefined_classes.txt")
    assert init(DETECTOR, root).metainfo.classes == names


def numbered(seed, most):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number in range(1 + seed % most):
        mask[seed : seed + 20, 12 * number : 12 * number + 8] = number + 1
    return mask


def write_numbered(root, most):
    write_scenes(root, range(10))
    for seed in range(10):
        save(numbered(seed, most), root / f"masks/{seed}.png")


def test_numbered_masks_are_objects_or_one_foreground(root):
    write_numbered(root, 5)
    assert sum(len(info["objects"]) for info in infos(init(DETECTOR, root))) == 30
    root.with_name(f"{root.name}_config.py").unlink()
    np.testing.assert_array_equal(label_maps(init(SEGMENTOR, root))[4], numbered(4, 5) > 0)


def test_masks_that_could_be_classes_or_objects_are_asked_about(root):
    write_numbered(root, 2)
    assert [len(config.metainfo.classes) for config in asked(SEGMENTOR, root)[1]] == [3, 2]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=integers(0, 4)))
def test_any_numbered_mask_is_encoded_exactly(tmp_path_factory, mask):
    path = save(mask, tmp_path_factory.mktemp("mask") / "a.png")
    objects = read_instances(str(path), mask.shape[::-1], Source("instances")).objects
    assert [each["segmentation"]["counts"].encode() for each in objects] == [
        rle.encode(np.asfortranarray(mask == value))["counts"] for value in np.unique(mask[mask > 0])
    ]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_soft_masks_are_cut_in_the_middle(root, suffix):
    def soft(labels):
        return cv2.GaussianBlur(np.uint8(labels > 0) * 255, (5, 5), 0)

    write_scenes(root, SEEDS, mask=f"masks/{{}}.{suffix}", change=soft)
    np.testing.assert_array_equal(
        label_maps(init(SEGMENTOR, root))[2], np.array(Image.open(root / f"masks/2.{suffix}")) >= 128
    )


def test_jpeg_masks_of_three_classes_are_refused(root):
    write_scenes(root, SEEDS, mask="masks/{}.jpg", change=lambda labels: labels * 120)
    with pytest.raises(SystemExit, match="is a JPEG"):
        init(SEGMENTOR, root)


def test_a_few_blended_pixels_are_ignored_and_smaller_masks_are_resized(root):
    write_scenes(root, SEEDS, change=lambda labels: labels * 100)
    stored = scene(0)[1] * 100
    stored[0, :5] = 7, 30, 60, 130, 170
    save(stored, root / "masks/0.png")
    save(scene(1)[1].repeat(2, 0).repeat(2, 1) * 100, root / "masks/1.png")
    maps = label_maps(init(SEGMENTOR, root))
    assert maps[0][0, :6].tolist() == [255] * 5 + [0]
    np.testing.assert_array_equal(maps[1], scene(1)[1])


def test_masks_with_a_palette_each_go_by_colour(root):
    colours = np.array([(0, 0, 0), (0, 0, 200), (200, 0, 0)], np.uint8)
    write_scenes(root, SEEDS)
    for seed in SEEDS:
        order = np.roll([0, 1, 2], seed)
        mask = Image.fromarray(np.argsort(order).astype(np.uint8)[scene(seed)[1]])
        mask.putpalette(colours[order].tobytes())
        save(mask, root / f"masks/{seed}.png")
    for seed, labels in label_maps(init(SEGMENTOR, root)).items():
        np.testing.assert_array_equal(labels, scene(seed)[1])


def test_a_segmentors_predictions_go_back_in(root):
    write_scenes(root, SEEDS, "photos/{}.jpg", "out/labels/{}.png")
    write_scenes(root, SEEDS, "out/overlays/{}.jpg", "out/labels/{}.png")
    classes = [dict(label=label, name=name, colour="#000000") for label, name in enumerate("abcd")]
    write(json.dumps(classes), root / "out/classes.json")
    config = init(SEGMENTOR, root)
    assert (config.source.images, config.metainfo.classes) == ("photos/{id}.*", list("abcd"))


def test_a_turned_box_is_the_upright_one_around_it(root):
    content = coco([(1, "cat")], count=1)
    content["annotations"][0].update(bbox=[10, 10, 16, 6], segmentation=[], attributes=dict(rotation=90))
    write_coco(root, content)
    file = read_coco(root / "train.json")
    assert file.objects(file.images[0], ["cat"])[0]["bbox"] == [15, 5, 6, 16]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "sep=;\nClasses of the survey;;\n;;\n;Name;Value\n;road;1\n;sky;2\n;Total;3\n"),
        ("classes.csv", "Classes\nvalue,,name,pixels\n1,,road,50\n2,,sky,70\nTotal,,,120\n"),
        ("classes.txt", "name value\nroad 1\nsky 2\n"),
        ("classes.txt", "id\tname\n1\troad\n2\tsky\n"),
        ("label_colors.txt", "1 1 1\troad\n2 2 2\tsky\n"),
        ("class.txt", "Class\tR\tG\tB\n5\t1\t1\t1\troad\n6\t2\t2\t2\tsky\n"),
    ],
)
def test_class_tables_from_spreadsheets(tmp_path, name, text):
    write(text, tmp_path / name)
    assert read_class_list(tmp_path / name)[1:3] == (["road", "sky"], [1, 2])


def test_numbers_that_tell_names_apart_stay_in_them(tmp_path):
    write("type 1\ntype 2\n", tmp_path / "classes.txt")
    assert read_class_list(tmp_path / "classes.txt")[1:3] == (["type 1", "type 2"], None)
