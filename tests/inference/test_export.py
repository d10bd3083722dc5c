"""What `densevit export` writes. test_exported_models.py runs the files as models."""

import json

import numpy as np
import pytest
import torch
from tiny_backbones import FAMILIES, tiny
from tiny_detr import randomise
from tiny_exports import checkpoint, photo
from tiny_runs import mask_rcnn_config
from torch import nn

import densevit
from densevit import cli
from densevit.configure.loading import load_config
from densevit.errors import UserError
from densevit.inference.export.checking import differences
from densevit.inference.export.networks import Network, backbone_network, named_backbone, network_of
from densevit.inference.export.writing import write_onnx
from densevit.models.build import build_model
from densevit.ops import backend
from densevit.runtimes.libraries import library


def session_of(path):
    return library("onnxruntime").InferenceSession(path)


def export(weights, *flags):
    """Exports with the command, and returns a session on the file."""
    out = weights.parent / "new" / "model.onnx"
    cli.main(["export", str(weights), "--out", str(out), *flags])
    assert [file.name for file in out.parent.iterdir()] == ["model.onnx"]
    assert densevit.__path__[0].encode() not in out.read_bytes()
    return session_of(out)


def run(session, rgb):
    return [output[0] for output in session.run(None, {"images": rgb.transpose(2, 0, 1)[None].astype("f")})]


def predicted(weights, rgb):
    """What the model, behind its own preprocessor, makes of an image that is not resized."""
    from mmdet.structures import DetDataSample
    from mmseg.structures import SegDataSample

    predictor = densevit.Predictor(weights, device="cpu")
    kind = DetDataSample if predictor.task.name == "detection" else SegDataSample
    sample = kind(metainfo=dict(img_shape=rgb.shape[:2], ori_shape=rgb.shape[:2]))
    batch = dict(inputs=[torch.tensor(rgb).permute(2, 0, 1).flip(0)], data_samples=[sample])
    with torch.no_grad():
        return predictor.model.test_step(batch)[0]


def test_detr_gives_its_predictions_at_another_size_and_describes_itself(tmp_path, capsys):
    weights = checkpoint("detr", tmp_path)
    session = export(weights)
    assert "any batch, height and width" in capsys.readouterr().out
    stated = session.get_modelmeta().custom_metadata_map
    assert json.loads(stated["classes"]) == ["cat", "dog"]
    assert json.loads(stated["preprocessing"]) == [dict(type="Resize", scale=[80, 64], keep_ratio=True)]
    assert session.get_outputs()[0].shape == ["batch", 8, 4]
    boxes, scores, labels = run(session, photo(150, 101))
    expected = predicted(weights, photo(150, 101)).pred_instances
    np.testing.assert_allclose(boxes * [101, 150, 101, 150], expected.bboxes, atol=0.01)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(labels, expected.labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"model.decode_head.pool_scales": (1, 2, 3, 6)},
        {"model.data_preprocessor.bgr_to_rgb": False, "model.decode_head.align_corners": True},
        {"model.type": "EncoderDecoder", "model.decode_head.type": "UPerHead"},
    ],
)
def test_upernet_gives_its_label_maps_at_other_sizes(tmp_path, options):
    weights = checkpoint("upernet", tmp_path, options)
    session = export(weights)
    for size in [(97, 410), (353, 190)]:
        labels, _ = run(session, photo(*size))
        expected = predicted(weights, photo(*size)).pred_sem_seg.data[0].numpy()
        assert len(np.unique(expected)) > 1
        assert (labels == expected).mean() > 0.999


@pytest.mark.slow
def test_a_detr_that_pads_its_images_masks_the_padding_in_its_graph(tmp_path):
    weights = checkpoint("detr", tmp_path, {"model.data_preprocessor.pad_size_divisor": 64})
    _, scores, _ = run(export(weights), photo(150, 70))
    np.testing.assert_allclose(scores, predicted(weights, photo(150, 70)).pred_instances.scores, atol=1e-4)


@pytest.mark.slow
def test_a_detectors_backbone_exports_alone_at_a_given_size(tmp_path):
    session = export(checkpoint("mask_rcnn", tmp_path), "--backbone-only", "--size", "64", "96")
    assert [output.shape[1:] for output in run(session, photo(64, 96))] == [(16, 24), (8, 12), (4, 6), (2, 3)]
    with pytest.raises(UserError, match="not a whole model"):
        densevit.Predictor(tmp_path / "tiny.py", tmp_path / "new" / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_backbone_exports(tmp_path, family):
    result = write_onnx(backbone_network(randomise(tiny(family))), tmp_path / "model.onnx")
    assert (result.not_free is None) == (family != "mixer"), result.not_free
    assert len(result.runtimes) == 2


def toy(function):
    model, preprocessor = nn.Identity(), nn.Identity()
    model.exported, preprocessor.size = lambda images: dict(output=function(images)), (40, 50)
    return Network(model, preprocessor)


def test_a_graph_that_holds_at_one_size_only_is_declared_fixed_size(tmp_path):
    def branches_on_size(images):
        return images * 2 if images.shape[2] > 100 else images * 3

    result = write_onnx(toy(branches_on_size), tmp_path / "toy.onnx")
    assert result.not_free and result.checked == [(1, 40, 50)]
    session = session_of(tmp_path / "toy.onnx")
    assert session.get_inputs()[0].shape == [1, 3, 40, 50]
    np.testing.assert_array_equal(run(session, photo(40, 50))[0], photo(40, 50).transpose(2, 0, 1) * 3.0)


def test_a_graph_that_computes_something_else_is_not_written(tmp_path):
    network = toy(lambda images: images * (1.01 if backend.is_plain() else 1))
    with pytest.raises(UserError, match="differs from torch"):
        write_onnx(network, tmp_path / "toy.onnx", (40, 50))
    assert not list(tmp_path.iterdir())


def test_a_model_for_bgr_still_takes_rgb():
    from mmengine.model import ImgDataPreprocessor

    preprocessor, rgb = ImgDataPreprocessor(mean=[1, 2, 3], std=[4, 5, 6]), torch.rand(1, 3, 32, 32) * 255
    backbone = tiny("pvtv2").eval()
    expected = backbone(preprocessor(dict(inputs=rgb.flip(1)))["inputs"])
    torch.testing.assert_close(tuple(Network(backbone, preprocessor)(rgb).values()), expected)


@pytest.mark.parametrize("name", ["pvtv2_b0", "deit_tiny_imagenet"])
def test_a_backbone_takes_rgb_normalised_as_its_checkpoint_states(tmp_path, name):
    by_name = name == "pvtv2_b0"
    backbone = (densevit.create_backbone(name) if by_name else build_model(load_config(name)).backbone).eval()
    meta = dict(normalisation=dict(mean=[10.0, 20.0, 30.0], std=[50.0] * 3))
    torch.save(dict(meta=meta, state_dict=backbone.state_dict()), tmp_path / "weights.pth")
    weights = tmp_path / "weights.pth"
    network = named_backbone(name, weights, {}) if by_name else network_of(name, weights, backbone_only=True)
    rgb = torch.rand(1, 3, 32, 32) * 255
    torch.testing.assert_close(
        tuple(network(rgb).values()), backbone((rgb - torch.tensor([10, 20, 30])[:, None, None]) / 50)
    )


def test_other_models_are_refused(tmp_path):
    config = load_config(mask_rcnn_config(tmp_path), {"model.type": "TwoStageDetector"})
    torch.save(build_model(config).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"Cannot export this TwoStageDetector.*--backbone-only"):
        densevit.export(config, tmp_path / "weights.pth", out=tmp_path / "model.onnx")


def test_objects_may_come_in_another_order_and_few_may_be_others():
    random = np.random.default_rng(0)
    wanted = dict(boxes=random.random((1, 100, 4)), scores=random.random((1, 100)))
    wanted["labels"] = random.integers(9, size=(1, 100))
    found = {name: array[:, ::-1].copy() for name, array in wanted.items()}
    found["boxes"][0, :3] += 0.01
    assert max(differences(found, wanted).values()) == 0
    found["boxes"][0, 3] += 0.01
    assert differences(found, wanted)["boxes"] > 0.009


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "weights.pth").write_text("precious")
    with pytest.raises(SystemExit, match="exists"):
        cli.main(["export", "swin_tiny", "absent.pth", "--out", str(tmp_path / "weights.pth")])
    assert (tmp_path / "weights.pth").read_text() == "precious"
