import json
import shutil
from random import Random

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from tiny_backbones import TINY
from tiny_runs import mask_rcnn_config
from untrained import save_untrained

import densevit
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.configure.writing import write_config
from densevit.data.scenes import draw_scene
from densevit.errors import UserError
from densevit.inference.folders import THREADS
from densevit.inference.outputs import json_list, plan
from densevit.tasks.detection.coco_results import CocoResults
from densevit.tasks.results import Naming

NAMES = ('12" tile', "café", "<b>x</b>", "$a_b$", "[/red]", "two\nlines", "{{x}}")


def scene(path, seed=0, size=(90, 70)):
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_scene(Random(seed), size)[0].save(path)
    return path


def predict(config, weights, *words, out):
    main([str(word) for word in ("predict", config, weights, *words, "--out", out, "--device", "cpu")])
    return read(out / "results.json")


def read(path):
    return json.loads(path.read_bytes())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_untrained(load_config("demo"), tmp_path_factory.mktemp("weights") / "w.pth", classes=NAMES)


@pytest.fixture(params=THREADS.items(), ids=list(THREADS))
def threads(request, monkeypatch):
    """Runs on the CPU with each device's number of threads."""
    monkeypatch.setitem(THREADS, "cpu", request.param[1])


def test_a_folder_gives_label_maps_overlays_and_names(weights, tmp_path, threads):
    names = ["in/a.jpg", "in/a.png", "in/A.JPEG", "in/a-2.png", "in/sub folder/é.v1.png", "other/a.jpg"]
    paths = [scene(tmp_path / name, seed, (400, 70 + seed)) for seed, name in enumerate(names)]
    (tmp_path / "in" / "notes.txt").touch()
    out = tmp_path / "out"
    records = predict("demo", weights, tmp_path / "in", paths[-1], paths[0], out=out)
    assert sorted(record["file_name"] for record in records) == sorted(map(str, paths))
    assert len({record["labels"].casefold() for record in records}) == len(paths)
    assert (out / "labels" / "sub folder" / "é.v1.png").is_file()
    predictor = densevit.Predictor("demo", weights, "cpu")
    for record in records:
        labels = np.asarray(Image.open(out / record["labels"]))
        assert np.array_equal(labels, predictor(record["file_name"]).labels)
        assert Image.open(out / record["overlay"]).size == labels.shape[::-1]
        areas = {NAMES[label]: (labels == label).sum() for label in np.unique(labels)}
        assert {each["name"]: each["pixels"] for each in record["classes"]} == areas
    assert tuple(each["name"] for each in read(out / "classes.json")) == NAMES


def test_unreadable_files_are_reported_and_the_rest_done(weights, tmp_path, capsys, threads):
    whole = scene(tmp_path / "in" / "z.jpg")
    (tmp_path / "in" / "[b]cut.jpg").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "in" / "empty.png").touch()
    (tmp_path / "in" / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(SystemExit, match="3 skipped"):
        predict("demo", weights, tmp_path / "in", out=tmp_path / "out")
    assert [record["file_name"] for record in read(tmp_path / "out" / "results.json")] == [str(whole)]
    report = capsys.readouterr().err
    assert "[b]cut.jpg" in report and "empty.png" in report and "phone.HEIC" in report


def test_results_may_go_among_the_inputs_again_and_again(weights, tmp_path):
    scene(tmp_path / "a.jpg")
    before = snapshot(tmp_path)
    assert predict("demo", weights, tmp_path, out=tmp_path) == predict(
        "demo", weights, tmp_path, out=tmp_path
    )
    assert before.items() <= snapshot(tmp_path).items()
    with pytest.raises(SystemExit, match="could be overwritten"):
        predict("demo", weights, tmp_path / "overlays", out=tmp_path)


def test_the_users_own_labels_are_not_overwritten(weights, tmp_path):
    scene(tmp_path / "images" / "a.png")
    scene(tmp_path / "labels" / "a.png")
    before = snapshot(tmp_path)
    with pytest.raises(SystemExit, match="not from an earlier prediction"):
        predict("demo", weights, tmp_path / "images", out=tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.jpg"], "does not exist"),
        (["--min-score", "30"], "from 0 to 1"),
        (["--window", "64", "--overlap", "64"], "three quarters"),
        (["--overlap", "8"], "window's size"),
        (["--cfg-options", "model.backbone.dpeth=1"], "Could not build.*dpeth"),
        (["--cfg-options", "model.type=DepthEstimator"], "no classes"),
    ],
)
def test_mistakes_are_named(weights, tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        predict("demo", weights, scene(tmp_path / "a.jpg"), *words, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_option_that_fails_only_on_an_image_is_named(weights, tmp_path):
    config = load_config("demo")
    config.test_dataloader.dataset.pipeline.insert(1, dict(type="Resize", scale=[9, 9], keep_ratio=True))
    with pytest.raises(UserError, match=r"test pipeline fails.*tuple"):
        densevit.Predictor(config, weights, "cpu")(scene(tmp_path / "a.jpg"))


def test_windows_are_predicted_as_images_of_their_own(weights, tmp_path):
    path = scene(tmp_path / "wide.png", size=(192, 96))
    predict("demo", weights, path, "--window", 96, "--overlap", 0, out=tmp_path / "out")
    halves = densevit.Predictor("demo", weights, "cpu")(np.hsplit(np.asarray(Image.open(path)), 2))
    expected = np.hstack([half.labels for half in halves])
    assert np.array_equal(Image.open(tmp_path / "out" / "labels" / "wide.png"), expected)


def test_labels_above_255_do_not_wrap(tmp_path):
    options = {"model.decode_head.num_classes": 1000, "model.auxiliary_head.num_classes": 1000}
    weights = save_untrained(load_config("demo", options), tmp_path / "w.pth")
    pairs = [f"{key}={value}" for key, value in options.items()]
    (record,) = predict(
        "demo", weights, scene(tmp_path / "a.png"), "--cfg-options", *pairs, out=tmp_path / "out"
    )
    labels = np.unique(Image.open(tmp_path / "out" / record["labels"]))
    assert labels.max() > 255
    assert labels.tolist() == sorted(each["label"] for each in record["classes"])


def test_detections_load_in_pycocotools_with_the_data_sets_ids(tmp_path):
    config = mask_rcnn_config(tmp_path)
    weights = save_untrained(
        load_config(config), tmp_path / "w.pth", classes=["cat", "dog"], category_ids=[5, 9]
    )
    annotations = tmp_path / "data" / "annotations" / "instances_val2017.json"
    content = read(annotations)
    content["categories"] = [dict(id=0, name="dog"), dict(id=7, name="cat")]
    content["images"] = [dict(image, id=100 - image["id"]) for image in content["images"]]
    annotations.write_text(json.dumps(dict(content, annotations=[])))
    images, out = tmp_path / "data" / "val2017", tmp_path / "out"

    records = predict(config, weights, images, out=out)
    assert len(COCO(annotations).loadRes(str(out / "results.json")).anns) == len(records)
    expected = densevit.Predictor(config, weights, "cpu")(images)[1]
    found = [record for record in records if record["image_id"] == 99]
    assert len(found) == len(expected) > 0
    assert [record["category_id"] for record in found] == [
        {"cat": 7, "dog": 0}[name] for name in expected.names
    ]
    boxes = np.array([record["bbox"] for record in found])
    assert np.allclose(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), expected.boxes, atol=2e-3)
    assert np.array_equal(
        [coco_masks.decode(each["segmentation"]) for each in found], np.array(expected.masks)
    )
    assert len(list((out / "overlays").iterdir())) == 3

    annotations.unlink()
    shutil.copy(images / "1.png", images / "photo.png")
    records = predict(config, weights, images, "--window", 48, out=out)
    assert [each["category_id"] for each in read(out / "classes.json")] == [5, 9]
    assert {record["image_id"] for record in records} == {0, 1, 2, 3}


def test_cocos_classes_get_cocos_ids_without_its_files(shared, tmp_path):
    config = load_config(
        "detr_r50_coco", {"model.backbone.arch": dict(depths=(1, 1, 1, 1), width=4, _delete_=True)}
    )
    config.test_dataloader.dataset.update(data_root=str(tmp_path), pipeline=config.test_pipeline[::2])
    write_config(config, tmp_path / "c.py")
    predict(
        tmp_path / "c.py", save_untrained(config, tmp_path / "w.pth"), scene(tmp_path / "a.png"), out=tmp_path
    )
    official = read(shared / "data" / "coco" / "annotations" / "instances_val2017.json")["categories"]
    ours = {each["name"]: each["category_id"] for each in read(tmp_path / "classes.json")}
    assert ours == {each["name"]: each["id"] for each in official}


def test_a_classifier_writes_its_top_classes(tmp_path):
    config = load_config("swin_tiny_imagenet", {"model.backbone.arch": dict(TINY["swin"], _delete_=True)})
    write_config(config, tmp_path / "c.py")
    weights, path = save_untrained(config, tmp_path / "w.pth"), scene(tmp_path / "a.png")
    (record,) = predict(tmp_path / "c.py", weights, path, out=tmp_path / "out")
    assert [each["name"] for each in record["classes"]] == densevit.Predictor(config, weights, "cpu")(
        path
    ).names


def test_long_work_shows_the_time_left(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("densevit.console.SECONDS_BETWEEN_LINES", 0)
    predict("demo", weights, scene(tmp_path / "a.png"), "--window", 70, out=tmp_path / "out")
    report = capsys.readouterr().out
    assert "window 1/2" in report and "image 1/1" in report and "left" in report


def test_an_interrupted_list_is_valid_json(tmp_path):
    with pytest.raises(KeyboardInterrupt), json_list(tmp_path / "list.json") as append:
        append("not UTF-8: \udce9")
        raise KeyboardInterrupt
    assert read(tmp_path / "list.json") == ["not UTF-8: \udce9"]


def test_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no image"):
        plan([tmp_path], tmp_path / "out")


def test_ids_are_found_under_other_spellings_and_never_shared(tmp_path):
    files = {7: "C:\\export\\cafe\u0301.JPG", 3: "left/a.jpg", 4: "right/a.jpg"}
    images = [dict(id=number, file_name=name, width=9, height=9) for number, name in files.items()]
    content = dict(images=images, annotations=[], categories=[dict(id=1, name="cafe\u0301")])
    (tmp_path / "ids.JSON").write_text(json.dumps(content))
    paths = [tmp_path / name for name in ("café.jpg", "right/a.jpg", "a.jpg", "3.jpg", "0020.jpg", "20.png")]
    results = CocoResults(Naming(("dog", "café"), ()), dict(data_root=tmp_path, ann_file="ids.JSON"), paths)
    assert results.category_ids == [2, 1]
    assert list(results.image_ids.values()) == [7, 4, 21, 22, 20, 23]
