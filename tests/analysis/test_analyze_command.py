"""`densevit analyze`, on every task."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx
from tiny_backbones import TINY
from tiny_classifiers import classifier_config, tiny_backbone, write_patterns
from tiny_runs import detr_config, mask_rcnn_config, score, segmentation_config, train
from untrained import save_untrained

from densevit import cli
from densevit.analysis import study
from densevit.analysis.catalogue import ANALYSES, QUICK
from densevit.analysis.common import NotApplicable
from densevit.analysis.corruptions import NAMES
from densevit.analysis.loading import load_subject, split_model
from densevit.analysis.trajectory import checkpoints_beside
from densevit.configure.loading import load_config
from densevit.data.scenes import write_scenes
from densevit.models.backbones.vit import ViT

BRIEFLY = ["--batches", 1, "--points", 3, "--batch-size", 2]


def analyze(out, *words):
    cli.main(["analyze", *map(str, words), "--out", str(out), "--device", "cpu"])
    return json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)["analyses"]


def skipped(results, model):
    return {name: found[model]["skipped"] for name, found in results.items() if "skipped" in found[model]}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A tiny ViT, trained with every checkpoint kept: its folder, config and last weights."""
    folder = tmp_path_factory.mktemp("run")
    data = write_patterns(folder / "data", train=4, val=3)
    config = classifier_config(folder / "vit.py", data, tiny_backbone("vit"), epochs=3, augment=False)
    keep = dict(by_epoch=True, interval=1, max_keep_ckpts=-1)
    train(
        config, folder / "work", **{f"default_hooks__checkpoint__{key}": value for key, value in keep.items()}
    )
    return folder, config, folder / "work" / "epoch_3.pth"


@pytest.fixture
def small_vit(monkeypatch):
    """Makes the name vit_tiny stand for a model that is quick at 224 pixels."""
    monkeypatch.setitem(ViT.archs, "tiny", ViT.sizes(dict(TINY["vit"], patch=56)))


def test_all_ten_on_a_classifier(run, tmp_path):
    _, config, weights = run
    model = f"{config}={weights}"
    results = analyze(tmp_path / "out", model, "--analyses", "all", *BRIEFLY, "--batch-size", 9)
    assert list(results) == list(ANALYSES) and len(results) == 10
    assert not skipped(results, model)
    tested = score(config, tmp_path / "test", weights)
    assert (
        results["lesions"][model]["clean"]
        == results["noise"][model]["clean"]
        == approx(tested["accuracy/top1"])
    )
    assert results["fit"][model]["test_error"] == approx(100 - tested["accuracy/top1"])
    on_training = score(config, tmp_path / "test", weights, test_dataloader__dataset__split="train")
    assert results["fit"][model]["training_loss"] == approx(on_training["accuracy/nll"], rel=1e-5)
    assert results["trajectory"][model]["radius"][::2] == [1, 0]
    assert results["hessian"][model]["weight_decay"] == 0.05
    page = Page(tmp_path / "out")
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 10 and all(source.startswith("data:image/png;base64,") for source in sources)
    assert all(entry.reading in page.text for entry in ANALYSES.values())


def test_models_side_by_side_under_awkward_names(run, tmp_path):
    _, config, weights = run
    awkward = shutil.copy(weights, tmp_path / "<b>lr=1 & $\\x$ 猫.pth")
    models = [f"{config}={weights}", f"{config}={awkward}"]
    results = analyze(tmp_path / "out", *models, "--analyses", "cka", "fit", "trajectory")
    twin = results["cka"][models[1]]
    assert np.array(twin["against"]["matrix"]) == approx(np.array(twin["matrix"]))
    page = Page(tmp_path / "out")
    assert models[1] in page.text
    assert f"vit.py={awkward.name}: Does not apply. It needs a whole run's checkpoints" in page.text


@pytest.mark.parametrize(
    ("make", "metric", "scale"),
    [
        (segmentation_config, "mIoU", 1),
        (detr_config, "coco/bbox_mAP", 100),
        (mask_rcnn_config, "coco/bbox_mAP", 100),
    ],
)
def test_dense_models_use_their_own_loss_and_metric(make, metric, scale, tmp_path):
    config = make(tmp_path)
    weights = save_untrained(load_config(config), tmp_path / "weights.pth")
    subject = load_subject(f"{config}={weights}", batch_size=1)
    tested = score(config, tmp_path / "test", weights)
    assert subject.score(subject.model) == approx(scale * tested[metric])
    (batch,) = subject.training_batches(1)
    assert subject.loss(subject.model, batch) == subject.loss(subject.model, batch) > 0
    done = study.Study([subject])
    done.run(["fourier", "variance", "fit"])
    assert not skipped(done.results, subject.name)


@pytest.mark.slow
@pytest.mark.parametrize("make", [segmentation_config, detr_config, mask_rcnn_config])
def test_all_ten_on_dense_models(make, tmp_path):
    config = make(tmp_path)
    keep = dict(by_epoch=False, interval=1, max_keep_ckpts=-1)
    train(
        config,
        tmp_path / "work",
        **{f"default_hooks__checkpoint__{key}": value for key, value in keep.items()},
    )
    model = f"{config}={tmp_path / 'work' / 'iter_4.pth'}"
    results = analyze(tmp_path / "out", model, "--analyses", "all", *BRIEFLY)
    # There are three test images, and only Swin has attention matrices.
    assert set(skipped(results, model)) == {"cka"} | (set() if make is mask_rcnn_config else {"attention"})


def test_the_host_metric_scores_only_the_chosen_images(tmp_path):
    config = detr_config(tmp_path)
    weights = save_untrained(load_config(config), tmp_path / "weights.pth")
    file = str(tmp_path / "data" / "annotations" / "instances_val2017.json")
    options = dict(test_evaluator=dict(_delete_=True, type="CocoMetric", ann_file=file))
    subject = load_subject(f"{config}={weights}", options=options, images=1)

    def perfect(data):
        (sample,) = subject.model.test_step(data)
        boxes = torch.tensor([found["bbox"] for found in sample.objects], dtype=torch.float32)
        boxes[:, 2:] += boxes[:, :2]
        sample.pred_instances = sample.pred_instances[: len(boxes)]
        labels = torch.tensor([found["label"] for found in sample.objects])
        sample.pred_instances.set_data(dict(bboxes=boxes, labels=labels))
        return [sample]

    assert subject.score(type("Perfect", (), dict(test_step=perfect))) == 100


def test_a_backbone_without_a_head_on_images_without_labels(small_vit, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(4):
        Image.effect_noise((40 + index, 30), 60).save(tmp_path / "photos" / f"{index}.png")
    torch.save(ViT("tiny").state_dict(), tmp_path / "vit.pth")
    model = f"vit_tiny={tmp_path / 'vit.pth'}"
    results = analyze(tmp_path / "out", model, "--data-root", tmp_path / "photos")
    assert list(results) == QUICK
    assert set(skipped(results, model)) == {"fit", "trajectory"}
    assert "no class labels" in skipped(results, model)["fit"]


def test_the_masks_of_a_segmentation_set_do_not_pass_for_images(small_vit, tmp_path):
    data = write_scenes(tmp_path / "data", train=2, val=3, size=(64, 56))
    torch.save(ViT("tiny").state_dict(), tmp_path / "vit.pth")
    subject = load_subject(f"vit_tiny={tmp_path / 'vit.pth'}", data)
    assert subject.test_set.paths == sorted(data.glob("images/validation/*"))


def test_test_images_stand_in_for_a_missing_training_split_but_not_in_fit(small_vit, tmp_path):
    data = write_patterns(tmp_path / "data", train=0, val=1)
    shutil.rmtree(data / "train")
    head = {f"head.{name}": value for name, value in torch.nn.Linear(16, 3).state_dict().items()}
    torch.save(ViT("tiny", classify=True).state_dict() | head, tmp_path / "vit.pth")
    model = f"vit_tiny={tmp_path / 'vit.pth'}"
    results = analyze(
        tmp_path / "out", model, "--data-root", data, "--analyses", "fit", "landscape", *BRIEFLY
    )
    assert "needs the training images" in results["fit"][model]["skipped"]
    assert "test images stand in" in Page(tmp_path / "out").text


def test_corruptions_are_scored_by_kind_and_severity(run, tmp_path):
    folder, config, weights = run
    files = sorted((folder / "data" / "val").rglob("0.png"))
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    model = load_subject(f"{config}={weights}").model
    inputs = model.data_preprocessor(dict(inputs=torch.from_numpy(pixels).permute(0, 3, 1, 2)))["inputs"]
    predicted = model(inputs).argmax(1).numpy()
    np.save(tmp_path / "labels.npy", np.concatenate([predicted] * 4 + [(predicted + 1) % 3]))
    for name in NAMES:
        np.save(tmp_path / f"{name}.npy", np.concatenate([pixels] * 5))
    results = analyze(tmp_path / "out", f"{config}={weights}", "--analyses", "fit", "--corruptions", tmp_path)
    (result,) = results["fit"].values()
    assert (len(result["corrupted"]), result["corrupted"]["fog 5"], result["robustness"]) == (75, 0, 80)


def test_an_interruption_keeps_what_was_finished_and_a_report_is_not_overwritten(run, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    _, config, weights = run
    monkeypatch.setattr(study, "lesions", interrupt)
    with pytest.raises(SystemExit, match="130"):
        analyze(tmp_path, f"{config}={weights}", "--analyses", "lesions", "trajectory")
    assert list(json.loads((tmp_path / "results.json").read_text())["analyses"]) == ["trajectory"]
    with pytest.raises(SystemExit, match="already holds a report"):
        analyze(tmp_path, f"{config}={weights}")


def test_a_trajectory_needs_the_start_of_the_run(tmp_path):
    for step in (8, 12, 16):
        (tmp_path / f"iter_{step}.pth").touch()
    with pytest.raises(NotApplicable, match=r"before iter_8\.pth are gone"):
        checkpoints_beside(tmp_path / "iter_16.pth")
    (tmp_path / "iter_4.pth").touch()
    assert [path.stem for path in checkpoints_beside(tmp_path / "iter_16.pth")] == [
        f"iter_{n}" for n in (4, 8, 12, 16)
    ]


def test_the_forms_of_a_model():
    assert split_model("lr=1/a.py=wd=2/b.pth") == ("lr=1/a.py", "wd=2/b.pth")
    assert split_model("swin_tiny") == ("swin_tiny", "hf:timm/swin_tiny_patch4_window7_224.ms_in1k")
    assert split_model("hf:timm/resnet50.a1_in1k") == ("hf:timm/resnet50.a1_in1k",) * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mpvit_upernet_ade20k", "best.pth"], "Write mpvit_upernet_ade20k=WEIGHTS"),
        (["swin_tny"], "Did you mean swin_tiny"),
        (["swin_tny=a.pth"], "Did you mean swin_tiny"),
        (["cpvt_tiny"], "no published weights"),
        (["swin_tiny=a.pth"], "--data-root"),
        (["swin_tiny=a.pth", "--data-root", "."], "no images"),
        (["hf:timm/resnet50.a1_1k", "--data-root", "."], "Did you mean resnet50.a1_in1k"),
        (["swin_tiny=a.pth", "--points", "4"], "--points is odd"),
        (["swin_tiny=a.pth", "--images", "0"], "1 or more"),
        (["swin_tiny=a.pth", "--corruptions", "."], "labels.npy"),
    ],
)
def test_mistakes_are_named(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=re.escape(message)):
        analyze(tmp_path / "out", *words)


@pytest.mark.slow
def test_a_timm_model_and_our_swin_agree_on_the_published_weights(shared, tmp_path):
    models = ["hf:timm/swin_tiny_patch4_window7_224.ms_in1k", "swin_tiny"]
    crop = ["--cfg-options", "test_dataloader.dataset.pipeline.1.crop=0.9"]
    results = analyze(tmp_path, *models, "--data-root", shared / "data" / "imagenet", "--images", 8, *crop)
    for name, key in (("fourier", "level"), ("variance", "variance"), ("attention", "locality")):
        theirs, ours = ([unit[key] for unit in results[name][model]["units"]] for model in models)
        assert ours == approx(theirs, rel=1e-3)
    assert np.diag(results["cka"]["swin_tiny"]["against"]["matrix"]) == approx(1, abs=1e-3)
