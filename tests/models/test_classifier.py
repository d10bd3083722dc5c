import json
import math

import mpvit_figures
import pytest
import timm
import torch
from comparing import scrambled
from mmengine.structures import BaseDataElement
from safetensors.torch import save_file
from tiny_backbones import TINY
from tiny_classifiers import tiny_backbone
from torch.nn import functional as F

import densevit
from densevit.checkpoints.filling import load_backbone, load_model, load_start
from densevit.checkpoints.normalisation import normalisation_of
from densevit.errors import UserError
from densevit.models.classification.distillation import Distillation
from densevit.models.classification.preprocessor import ClassPreprocessor
from densevit.registry import MODELS

HALF = dict(mean=[127.5] * 3, std=[127.5] * 3)


def batch(labels, side=32):
    pixels = torch.randint(256, (len(labels), 3, side, side), dtype=torch.uint8)
    return dict(inputs=pixels, data_samples=[BaseDataElement(gt_label=label) for label in labels])


def save(model, path):
    torch.save(dict(state_dict=model.state_dict(), meta=dict(normalisation=normalisation_of(model))), path)
    return str(path)


@pytest.mark.parametrize("family", TINY)
def test_every_family_trains_predicts_and_goes_on_to_dense_use(family, tmp_path):
    model, data = densevit.Classifier(tiny_backbone(family), num_classes=3), batch([0, 2])
    model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))[0].backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []

    for sample in model.eval().test_step(data):
        assert sample.pred_score.sum().item() == pytest.approx(1)
        assert sample.pred_label == sample.pred_score.argmax()

    dense = MODELS.build(tiny_backbone(family))
    load_backbone(dense, save(model, tmp_path / "classifier.pth"))
    trained = model.backbone.state_dict()
    shared = {key: value for key, value in dense.state_dict().items() if key in trained}
    assert len(shared) > 0.8 * len(trained)
    assert all(
        torch.equal(value, trained[key]) for key, value in shared.items() if value.shape == trained[key].shape
    )


@pytest.mark.parametrize(
    ("backbone", "peer"),
    [
        (
            dict(
                type="densevit.SwinTransformer", arch=dict(width=8, depths=(1, 1, 1, 2), heads=(1, 1, 2, 2))
            ),
            lambda: timm.models.SwinTransformer(
                embed_dim=8, depths=(1, 1, 1, 2), num_heads=(1, 1, 2, 2), num_classes=5
            ),
        ),
        (
            dict(type="densevit.PVTv2", arch=TINY["pvtv2"]),
            lambda: timm.models.PyramidVisionTransformerV2(
                depths=(1, 2, 1, 1),
                embed_dims=(8, 12, 16, 20),
                num_heads=(1, 2, 2, 4),
                mlp_ratios=(2,) * 4,
                num_classes=5,
            ),
        ),
    ],
    ids=["swin", "pvtv2"],
)
def test_timms_classifiers_load_whole(backbone, peer, tmp_path):
    ours, peer = densevit.Classifier(backbone, 5).double().eval(), scrambled(peer())
    torch.save(peer.state_dict(), tmp_path / "timm.pth")
    load_model(ours, tmp_path / "timm.pth")
    images = torch.randn(1, 3, 224, 224, dtype=torch.float64)
    torch.testing.assert_close(ours(images), peer(images))


def test_official_mpvit_weights_give_the_authors_logits(tmp_path):
    torch.save({"model": mpvit_figures.official_state("tiny")}, tmp_path / "official.pth")
    model = densevit.Classifier(dict(type="densevit.MPViT", arch="tiny")).eval()
    load_model(model, tmp_path / "official.pth")
    assert mpvit_figures.error(model(mpvit_figures.images())[:, ::10], "tiny", "logits") < 1e-4


def test_other_classes_get_a_new_head_and_the_files_normalisation(tmp_path):
    trained = densevit.Classifier(tiny_backbone("vit"), 5, data_preprocessor=HALF)
    model = densevit.Classifier(tiny_backbone("vit"), 3)
    load_start(model, save(trained, tmp_path / "five.pth"))
    torch.testing.assert_close(model.backbone.state_dict(), trained.backbone.state_dict())
    assert normalisation_of(model) == HALF


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": dict(pretrained_cfg=dict(mean=[0.5] * 3, std=[0.5] * 3))},
        {"config.json": {}, "preprocessor_config.json": dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)},
    ],
    ids=["timm", "transformers"],
)
def test_hugging_face_weights_bring_their_normalisation(files, tmp_path, monkeypatch):
    model = densevit.Classifier(tiny_backbone("vit"), 3)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: tmp_path / name)
    load_model(model, "hf:owner/name")
    assert normalisation_of(model) == HALF


def test_label_smoothing():
    model = densevit.Classifier(tiny_backbone("vit"), 3, label_smoothing=0.3)
    data = model.data_preprocessor(batch([2, 0]))
    targets = torch.tensor([[0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
    expected = -(targets * model(data["inputs"]).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(model(**data, mode="loss")["loss_label"], expected)


@pytest.mark.parametrize("options", [dict(mixup=0.8), dict(cutmix=1.0), dict(mixup=0.8, cutmix=1.0)])
def test_targets_are_mixed_by_each_images_actual_share(options):
    preprocessor = ClassPreprocessor(3, mean=[0] * 3, std=[255] * 3, **options)
    data = dict(
        batch([0, 1, 2]), inputs=255 * torch.eye(3, dtype=torch.uint8)[..., None, None].repeat(1, 1, 16, 16)
    )
    mixed = [preprocessor(data, training=True) for _ in range(6)]
    for result in mixed:
        torch.testing.assert_close(result["inputs"].mean((2, 3)), result["targets"])
    assert min(result["targets"].max() for result in mixed) < 0.9
    torch.testing.assert_close(preprocessor(data)["inputs"], data["inputs"] / 255)


def test_erasing_fills_a_box_of_each_image_with_its_own_noise():
    data = batch([0] * 8)
    clean, erased = (ClassPreprocessor(1, erasing=p)(data, training=True)["inputs"] for p in (0, 1))
    changed = (clean != erased).any(1)
    assert len({tuple(box.flatten().tolist()) for box in changed}) == 8
    assert erased[:, 0][changed].std().item() == pytest.approx(1, abs=0.1)


def test_a_label_past_the_head_is_named():
    with pytest.raises(UserError, match="label 3, but the model has 3 classes"):
        ClassPreprocessor(3)(batch([3]), training=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(kind="soft"), 0.130812),
        (dict(kind="soft", per_class=True), 0.065406),
        (dict(kind="hard"), math.log(2)),
    ],
)
def test_known_distillation_losses(options, expected):
    loss = Distillation({}, "", **options).loss(torch.zeros(1, 2), torch.tensor([[0.75, 0.25]]).log())
    assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("token", [False, True])
def test_student_follows_a_teacher_with_another_normalisation(token, tmp_path):
    config = dict(type="densevit.Classifier", backbone=tiny_backbone("sasa"))
    teacher = MODELS.build(dict(config, num_classes=3, data_preprocessor=HALF)).eval()
    torch.nn.init.normal_(teacher.heads[0].weight)
    options = dict(
        teacher=config, weights=save(teacher, tmp_path / "t.pth"), kind="soft", alpha=0.1, temperature=3
    )
    student = densevit.Classifier(tiny_backbone("deit", distillation_token=token), 3, distillation=options)
    keys, data = list(student.state_dict()), batch([0, 1])
    inputs = student.data_preprocessor(data, True)
    losses, heads = student(**inputs, mode="loss"), student.head_logits(inputs["inputs"])

    wanted = (teacher(teacher.data_preprocessor(data)["inputs"]) / 3).softmax(1)
    divergence = (wanted * (wanted.log() - (heads[-1] / 3).log_softmax(1))).sum(1).mean()
    expected = dict(
        loss_label=0.9 * F.cross_entropy(heads[0], torch.tensor([0, 1])), loss_teacher=0.9 * divergence
    )
    assert len(heads) == 1 + token
    torch.testing.assert_close(losses, expected)
    assert list(student.state_dict()) == keys
    assert not student.train().distillation.teacher.training


def test_a_timm_model_teaches_and_prediction_needs_no_teacher(tmp_path):
    network, path = timm.create_model("test_resnet", num_classes=3).eval(), tmp_path / "timm.pth"
    options = dict(teacher=dict(type="densevit.TimmClassifier", name="test_resnet"), weights=str(path))
    student, data = densevit.Classifier(tiny_backbone("vit"), 3, distillation=options), batch([0, 1])
    assert len(student.test_step(data)) == 2
    torch.save(network.state_dict(), path)
    taught = student.distillation.teach(student.data_preprocessor(data)["inputs"], student.data_preprocessor)
    torch.testing.assert_close(taught, network(data["inputs"] / 127.5 - 1))


def test_accuracy():
    scores = torch.tensor([[6, 5, 4, 3, 2, 1]] * 4) / 21
    metric = densevit.Accuracy()
    metric.process(None, [dict(pred_score=s, gt_label=n) for s, n in zip(scores, (0, 4, 5, 1), strict=True)])
    nll = -math.log(6 * 2 * 1 * 5 / 21**4) / 4
    assert metric.evaluate(4) == pytest.approx(
        {"accuracy/top1": 25, "accuracy/top5": 75, "accuracy/nll": nll}
    )
    metric.process(None, [dict(pred_score=torch.full((3,), torch.nan), gt_label=0)])
    assert metric.evaluate(1)["accuracy/top5"] == 0
