import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from tiny_backbones import FAMILIES, tiny
from tiny_detr import randomise
from tiny_runs import detr_config, mask_rcnn_config, segmentation_config
from torch import nn

import densevit
from densevit import cli
from densevit.configure.loading import load_config
from densevit.errors import UserError
from densevit.inference.export import write_onnx
from densevit.inference.networks import Network, backbone_network, network_of
from densevit.models.build import build_model
from densevit.ops import backend


def export_config(config, *flags, **options):
    """Exports random weights with the command. Returns a session on the file, and the weights' path."""
    weights, out = config.with_name("weights.pth"), config.parent / "new" / "model.onnx"
    torch.save(randomise(build_model(load_config(config, options))).state_dict(), weights)
    pairs = [word for key, value in options.items() for word in ("--cfg-options", f"{key}={value}")]
    cli.main(["export", str(config), str(weights), "--out", str(out), *flags, *pairs])
    assert [file.name for file in out.parent.iterdir()] == ["model.onnx"]
    assert densevit.__path__[0].encode() not in out.read_bytes()
    return onnxruntime.InferenceSession(out), weights


def photo(height, width):
    colours = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return np.array(Image.fromarray(colours).resize((width, height)))


def run(session, rgb):
    return [output[0] for output in session.run(None, {"images": rgb.transpose(2, 0, 1)[None].astype("f")})]


def predicted(config, weights, rgb, **options):
    """What the config's model, behind its own preprocessor, makes of an image that is not resized."""
    from mmdet.structures import DetDataSample
    from mmseg.structures import SegDataSample

    config = load_config(config, options)
    model = build_model(config).eval()
    model.load_state_dict(torch.load(weights))
    kind = DetDataSample if config.default_scope == "mmdet" else SegDataSample
    sample = kind(metainfo=dict(img_shape=rgb.shape[:2], ori_shape=rgb.shape[:2]))
    with torch.no_grad():
        return model.test_step(
            dict(inputs=[torch.tensor(rgb).permute(2, 0, 1).flip(0)], data_samples=[sample])
        )[0]


def test_detr_gives_its_predictions_at_another_size_and_names_its_classes(tmp_path, capsys):
    config = detr_config(tmp_path)
    session, weights = export_config(config)
    assert "any batch, height and width" in capsys.readouterr().out
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["cat", "dog"]
    boxes, scores, labels = run(session, photo(150, 101))
    expected = predicted(config, weights, photo(150, 101)).pred_instances
    np.testing.assert_allclose(boxes * [101, 150, 101, 150], expected.bboxes, atol=0.01)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(labels, expected.labels)


@pytest.mark.slow
@pytest.mark.parametrize("bgr_to_rgb", [True, False])
def test_upernet_gives_its_label_maps_at_other_sizes(tmp_path, bgr_to_rgb):
    config = segmentation_config(tmp_path)
    options = {
        "model.decode_head.pool_scales": (1, 2, 3, 6),
        "model.data_preprocessor.bgr_to_rgb": bgr_to_rgb,
    }
    session, weights = export_config(config, **options)
    for size in [(97, 410), (353, 190)]:
        labels, _ = run(session, photo(*size))
        expected = predicted(config, weights, photo(*size), **options).pred_sem_seg.data[0].numpy()
        assert len(np.unique(expected)) > 1
        assert (labels == expected).mean() > 0.999


@pytest.mark.slow
def test_mmsegs_own_head_is_declared_fixed_size(tmp_path, capsys):
    session, _ = export_config(segmentation_config(tmp_path), **{"model.decode_head.type": "UPerHead"})
    assert "one image of fixed size, 48x48" in capsys.readouterr().out
    assert session.get_inputs()[0].shape == [1, 3, 48, 48]


@pytest.mark.slow
def test_a_detectors_backbone_exports_alone_at_a_given_size(tmp_path):
    session, _ = export_config(mask_rcnn_config(tmp_path), "--backbone-only", "--size", "64", "96")
    assert [output.shape[1:] for output in run(session, photo(64, 96))] == [(16, 24), (8, 12), (4, 6), (2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_backbone_exports(tmp_path, family):
    result = write_onnx(backbone_network(randomise(tiny(family))), tmp_path / "model.onnx")
    assert (result.not_free is None) == (family != "mixer"), result.not_free


def toy(function):
    preprocessor = nn.Identity()
    preprocessor.size = (40, 50)
    return Network(nn.Identity(), preprocessor, lambda images: dict(output=function(images)))


def test_a_graph_that_holds_at_one_size_only_is_declared_fixed_size(tmp_path):
    def branches_on_size(images):
        return images * 2 if images.shape[2] > 100 else images * 3

    result = write_onnx(toy(branches_on_size), tmp_path / "toy.onnx")
    assert result.not_free and result.checked == [(1, 40, 50)]
    session = onnxruntime.InferenceSession(tmp_path / "toy.onnx")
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
    network = network_of(name, tmp_path / "weights.pth", {}, backbone_only=True)
    rgb = torch.rand(1, 3, 32, 32) * 255
    torch.testing.assert_close(
        tuple(network(rgb).values()), backbone((rgb - torch.tensor([10, 20, 30])[:, None, None]) / 50)
    )


def test_other_models_are_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot export this MaskRCNN.*--backbone-only"):
        export_config(mask_rcnn_config(tmp_path))


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "weights.pth").write_text("precious")
    with pytest.raises(SystemExit, match="exists"):
        cli.main(["export", "swin_tiny", "absent.pth", "--out", str(tmp_path / "weights.pth")])
    assert (tmp_path / "weights.pth").read_text() == "precious"
