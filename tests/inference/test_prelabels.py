"""What `predict --labels` writes, `init` reads back."""

import json
from random import Random

import numpy as np
import pytest
import yaml
from mmengine.registry import DATASETS
from pycocotools import mask as rle
from pycocotools.coco import COCO
from tiny_runs import mask_rcnn_config
from untrained import save_untrained

import densevit
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.data.drawn import as_runs
from densevit.data.scenes import draw_scene
from densevit.inference.prelabels import FORMATS, prelabelling
from densevit.models.build import scope_of
from densevit.tasks.detection import Detections, Mask
from densevit.tasks.segmentation import Segmentation

NAMES, SHAPE = ("no", 'café: "12"', "1.0"), (70, 90)


def objects(number):
    """A square with a hole, an object in two parts, and one below the threshold. Each image differs."""
    inside = np.zeros((3, *SHAPE), bool)
    inside[0, 5:35, number : 30 + number], inside[0, 15:25, 10 + number : 20 + number] = True, False
    inside[1, 40:70, 50:60] = inside[1, 45:60, 70:90] = inside[2, :9, 60:] = True
    boxes = np.array([[number, 5, 30 + number, 35], [50, 40, 90, 70], [60, 0, 90, 9]], np.float32)
    masks = [Mask(SHAPE, 0, 0, *SHAPE[::-1], each) for each in inside]
    return Detections(NAMES, (), np.array([2, 1, 0]), np.array([0.9, 0.8, 0.1]), boxes, masks)


def read_back(config, format, classes, results, folder):
    """The classes and the samples of all splits, by their images' numbers."""
    with prelabelling(folder / "data", format, classes) as add:
        for number, result in enumerate(results):
            draw_scene(Random(number), SHAPE[::-1])[0].save(path := folder / "scene.png")
            add(f"val/{number}", path, SHAPE, result.shapes(0.5))
    config, samples = load_config(densevit.init(config, folder / "new.py", data_root=folder / "data")), {}
    with scope_of(config):
        for loader in (config.train_dataloader, config.val_dataloader):
            dataset = DATASETS.build(dict(loader.dataset, pipeline=[]))
            samples |= {
                int(each["img_path"][-5]): each for each in map(dataset.get_data_info, range(len(dataset)))
            }
    assert sorted(samples) == [*range(len(results))]
    return dataset.metainfo["classes"], samples


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("masks", [True, False], ids=["masks", "boxes"])
def test_init_reads_objects_back(format, masks, tmp_path):
    results = [*map(objects, range(6))]
    for result in results:
        result.masks = result.masks if masks else None
    results[5] = results[5][:0]
    classes, samples = read_back("swin_maskrcnn_coco", format, NAMES, results, tmp_path)
    for number, result in enumerate(results):
        read, kept = samples[number]["instances"], result.above(0.5)
        assert [classes[each["bbox_label"]] for each in read] == kept.names
        assert np.allclose(np.reshape([each["bbox"] for each in read], (-1, 4)), kept.boxes, atol=0.01)
        for each, mask in zip(read, kept.masks or (), strict=False):
            assert np.array_equal(rle.decode(rle.merge(as_runs(each["mask"], *SHAPE))), mask)


@pytest.mark.parametrize("format", FORMATS)
def test_init_reads_regions_back(format, tmp_path):
    names = ("background", *NAMES[1:])
    maps = [np.array(objects(number).masks[:2], np.uint8).T.dot(np.uint8([2, 1])).T for number in range(6)]
    classes, samples = read_back("demo", format, names, [Segmentation(names, (), m) for m in maps], tmp_path)
    for number, labels in enumerate(maps):
        assert np.array_equal(np.take(classes, samples[number]["drawing"].draw()), np.take(names, labels))


def test_the_command_writes_what_passes_the_threshold_and_never_over_corrections(tmp_path):
    config = mask_rcnn_config(tmp_path)
    weights = save_untrained(load_config(config), tmp_path / "w.pth", classes=["cat", "dog"])
    images, out = tmp_path / "data" / "val2017", tmp_path / "out"
    found = densevit.Predictor(config, weights, "cpu")(images)
    threshold = float(found[0].scores[4:6].mean())
    words = [
        str(word) for word in ("predict", config, weights, images, "--out", out, "--min-score", threshold)
    ]
    main([*words, "--labels", "coco"])
    written = COCO(out / "prelabels" / "annotations" / "instances_train.json")
    for image, result in zip(written.imgs.values(), found, strict=True):
        assert (out / "prelabels/images/train" / image["file_name"]).read_bytes() == result.path.read_bytes()
        kept = result.above(threshold)
        names = [name for name, mask in zip(kept.names, kept.masks, strict=True) if mask.crop.any()]
        assert [written.cats[each["category_id"]]["name"] for each in written.imgToAnns[image["id"]]] == names
    assert written.anns
    with pytest.raises(SystemExit, match="may hold corrections"):
        main([*words, "--labels", "yolo"])


def test_images_of_one_name_stay_apart_and_a_stopped_run_leaves_whole_files(tmp_path):
    for format in FORMATS:
        with pytest.raises(KeyboardInterrupt), prelabelling(tmp_path / format, format, NAMES) as add:
            for name in ("a/b", "a_b"):
                add(name, np.zeros((*SHAPE, 3), np.uint8), SHAPE, objects(0).shapes(0.5))
            raise KeyboardInterrupt
        assert sorted(path.stem for path in (tmp_path / format).rglob("*.jpg")) == ["a_b", "a_b-2"]
    assert len(json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())["images"]) == 2
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())["names"] == dict(enumerate(NAMES))
