"""An export as a MODEL gives its checkpoint's results, in each runtime."""

import os
import shutil
from functools import cache
from itertools import islice

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from manual import ROOT, blocks
from PIL import Image
from tiny_exports import KINDS, checkpoint, photo

import densevit
from densevit import Predictor, UserError
from densevit.inference.export import int8
from densevit.inference.export.tracing import save
from densevit.runtimes import sessions
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.libraries import NO_TELEMETRY, library
from densevit.runtimes.narrowing import narrowed

# Some of those that onnx-tensorrt's docs/operators.md lists for TensorRT 10.
TENSORRT_PARSES = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv
    ConvTranspose Cos CumSum DepthToSpace
    DequantizeLinear Div Equal Erf Exp Expand Flatten Floor Gather GatherElements
    GatherND Gemm GlobalAveragePool Greater GreaterOrEqual GridSample HardSwish Identity InstanceNormalization
    LayerNormalization Less LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression Not Or Pad
    Pow QuantizeLinear Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape
    Resize RoiAlign ScatterND Shape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tile TopK Transpose
    Unsqueeze Where
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a kind's checkpoint, and the result of exporting it."""

    @cache
    def export(kind):
        folder = tmp_path_factory.mktemp(kind)
        weights = checkpoint(kind, folder, scores={"coco/score_threshold": 0.42})
        return weights, densevit.export(weights, out=folder / "model.onnx")

    return export


def assert_same(found, wanted):
    assert found.classes == wanted.classes and found.palette == wanted.palette
    assert len(np.unique(getattr(wanted, "scores", wanted.labels))) > 1
    if not hasattr(wanted, "scores"):
        assert (found.labels == wanted.labels).mean() > 0.999
        return
    np.testing.assert_array_equal(found.labels, wanted.labels)
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-4)
    if hasattr(wanted, "boxes"):
        np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.02)
        assert (found.masks is None) == (wanted.masks is None)
    if getattr(wanted, "masks", None):
        ours, theirs = (np.array([np.asarray(mask) for mask in side.masks]) for side in (found, wanted))
        assert (ours != theirs).sum() < 1e-3 * theirs.sum()


@pytest.mark.parametrize("runtime", [sessions.OPENVINO, sessions.ONNX_RUNTIME])
@pytest.mark.parametrize("kind", KINDS)
def test_a_predictor_gives_the_checkpoints_results(exported, kind, runtime, monkeypatch):
    weights, result = exported(kind)
    assert result.not_free is None and runtime in result.runtimes
    if runtime == sessions.ONNX_RUNTIME:
        monkeypatch.setattr(sessions, "installed", lambda device: [runtime])
    ours, theirs = Predictor(result.path, device="cpu"), Predictor(weights, device="cpu")
    for size in [(97, 130), (150, 61), (97, 130), (97, 130)]:  # OpenVINO compiles a recurring shape apart
        assert_same(ours(photo(*size)), theirs(photo(*size)))
    assert ours.model.graph.runtime == runtime


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_has_fixed_counts_and_only_what_tensorrt_lists(exported, kind):
    graph = ir.load(exported(kind)[1].path).graph
    assert {node.op_type for node in graph} <= set(TENSORRT_PARSES.split())
    for node in graph:
        assert node.attributes.get_string("mode") != "cubic"
        assert node.op_type != "BatchNormalization"
        if node.op_type == "Conv":
            assert ir.convenience.get_const_tensor(node.inputs[1]) is not None
        if node.op_type == "TopK":
            assert ir.convenience.get_const_tensor(node.inputs[1]).numpy() < 3840
    for output in graph.outputs if "boxes" in [value.name for value in graph.outputs] else ():
        assert output.shape[0].value == "batch" and all(type(size) is int for size in output.shape[1:])


@pytest.mark.parametrize("kind", ["mask_rcnn", "classifier", "upernet"])
def test_an_export_is_scored_as_its_checkpoint_is(exported, kind, tmp_path):
    weights, result = exported(kind)
    found, wanted = (densevit.test(file, work_dir=tmp_path, device="cpu") for file in (result.path, weights))
    scores = {name: value for name, value in wanted.items() if isinstance(value, float)}
    assert any(scores.values())
    assert {name: found[name] for name in scores} == pytest.approx(scores, abs=0.02)


def test_settings_outside_the_graph_take_effect_and_others_are_refused(exported):
    weights, result = exported("upernet")
    options = {"model.test_cfg": dict(mode="slide", crop_size=(48, 48), stride=(32, 32))}
    ours, theirs = (Predictor(file, device="cpu", cfg_options=options) for file in (result.path, weights))
    assert_same(ours(photo(97, 130)), theirs(photo(97, 130)))

    path = exported("retinanet")[1].path
    least = float(np.median(Predictor(path, device="cpu")(photo(97, 130)).scores))
    found = Predictor(path, device="cpu", cfg_options={"model.test_cfg.score_thr": least})(photo(97, 130))
    assert len(found) == 10
    with pytest.raises(UserError, match=r"iou_threshold is 0\.9.*built into its graph"):
        Predictor(path, cfg_options={"model.test_cfg.nms.iou_threshold": 0.9})


def test_a_precision_that_the_runtime_lacks_is_refused(exported, monkeypatch):
    monkeypatch.setattr(sessions, "installed", lambda device: [sessions.ONNX_RUNTIME])
    with pytest.raises(UserError, match="only OpenVINO has bf16"):
        Predictor(exported("detr")[1].path, device="cpu", precision="bf16")(photo(64, 64))


@pytest.mark.parametrize("content", [b"", b"<html>", "half"])
def test_a_damaged_file_is_named(exported, content, tmp_path):
    whole = exported("detr")[1].path.read_bytes()
    (tmp_path / "bad.onnx").write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    with pytest.raises(UserError, match=r"bad\.onnx is not a whole ONNX file"):
        Predictor(tmp_path / "bad.onnx")


def test_weights_in_a_second_file_are_read_or_named(exported, tmp_path, monkeypatch):
    monkeypatch.setattr("densevit.inference.export.tracing.LARGEST_FILE", 0)
    whole, path, data = exported("detr")[1].path, tmp_path / "a.onnx", tmp_path / "a.onnx.data"
    save(ir.load(whole), path)
    assert_same(*(Predictor(file, device="cpu")(photo(64, 64)) for file in (path, whole)))
    for damage in (lambda: data.write_bytes(data.read_bytes()[:-1]), data.unlink):
        damage()
        with pytest.raises(UserError, match=r"a\.onnx\.data, which is missing or cut off"):
            Predictor(path)


def test_libraries_are_imported_with_telemetry_off_and_the_environment_is_put_back(tmp_path, monkeypatch):
    (tmp_path / "a_runtime.py").write_text("import os\nSEEN = dict(os.environ)")
    monkeypatch.syspath_prepend(tmp_path)
    for name in NO_TELEMETRY:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CI", "false")
    before = dict(os.environ)
    assert library("a_runtime").SEEN.items() >= dict(CI="true", ORT_DISABLE_TELEMETRY="1").items()
    assert dict(os.environ) == before


@pytest.mark.parametrize("kind", ["mask_rcnn", "detr"])
def test_fp16_leaves_norms_softmax_and_boxes_wide(exported, kind, tmp_path):
    path = exported(kind)[1].path
    save(narrowed(ir.load(path)), tmp_path / "half.onnx")
    graph = ir.from_proto(
        onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "half.onnx"), True, True)
    ).graph
    halves = {node.op_type for node in graph if node.outputs[0].dtype == ir.DataType.FLOAT16}
    assert {"Conv", "MatMul"} <= halves
    assert halves.isdisjoint(["LayerNormalization", "Softmax", "Exp", "Sigmoid", "RoiAlign"])
    found, wanted = (Predictor(file, device="cpu")(photo(97, 130)) for file in (tmp_path / "half.onnx", path))
    np.testing.assert_allclose(found.scores[:3], wanted.scores[:3], atol=0.01)


def test_int8_is_written_as_tensorrt_takes_it_once_it_has_kept_the_score(exported, tmp_path, capsys):
    result = densevit.export(exported("classifier")[0], out=tmp_path / "small.onnx", precision="int8")
    assert result.scores[-1].points["top-1"] >= result.scores[0].points["top-1"] - 0.5
    assert "| checkpoint" in capsys.readouterr().out
    assert [file.name for file in tmp_path.iterdir()] == ["small.onnx"]
    pairs = [node for node in ir.load(result.path).graph if node.op_type == "DequantizeLinear"]
    assert any(node.inputs[0].is_initializer() for node in pairs)
    for node in pairs:
        zero = ir.convenience.get_const_tensor(node.inputs[2]).numpy()
        assert zero.dtype == np.int8 and not zero.any()
        assert node.inputs[0].is_initializer() or zero.size == 1
    assert len(Predictor(result.path, device="cpu")(photo(40, 40)).labels) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_int8_forms_with_ever_less_of_it(exported, kind):
    path = exported(kind)[1].path
    free = 512 if kind == "light_detector" else 96  # at 96, one layer of its mask head has 99% of the work
    size = [side or free for side in ExportedFile(path).shape[2:]]
    image = photo(*size).transpose(2, 0, 1)[None]
    models = [model for _, model in islice(int8.forms(path, [image]), 2)]
    more, fewer = (sum(node.op_type == "DequantizeLinear" for node in model.graph) for model in models)
    assert more > fewer > 0


def test_a_file_that_loses_its_score_is_not_written(exported, tmp_path, monkeypatch):
    def spoiled(model):
        for weight in model.graph.initializers.values():
            if weight.dtype == ir.DataType.FLOAT and len(weight.shape) == 4:
                weight.const_value = ir.tensor(0 * weight.const_value.numpy(), name=weight.name)
        return model

    monkeypatch.setattr("densevit.inference.export.proof.narrowed", spoiled)
    with pytest.raises(UserError, match=r"(?s)loses more than 0\.5 points.*checkpoint.*fp16"):
        densevit.export(exported("upernet")[0], out=tmp_path / "a.onnx", size=(56, 64), precision="fp16")
    assert not list(tmp_path.iterdir())


def test_bf16_keeps_the_positions_of_a_wide_image(exported):
    """Near x = 1000, bf16 has steps of 4."""
    path, options = exported("retinanet")[1].path, {"test_pipeline.1.scale": (1500, 64)}
    narrow, wide = (
        Predictor(path, device="cpu", precision=name, cfg_options=options)(photo(64, 1500))
        for name in ("bf16", "fp32")
    )
    distances = np.abs(narrow.boxes[:, None] - wide.boxes).max(2).min(1)
    assert np.median(wide.boxes[:, 2]) > 256 and np.median(distances) < 0.5


def test_the_manuals_example_reproduces_predict(exported, tmp_path, monkeypatch):
    weights, result = exported("detr")
    monkeypatch.chdir(tmp_path)
    shutil.copy(result.path, "detr.onnx")
    Image.fromarray(photo(333, 501)).save("photo.jpg")
    (code,) = blocks(ROOT / "docs" / "export.md", "python")
    exec(code, found := {})
    wanted, order = Predictor(weights, device="cpu")("photo.jpg"), np.argsort(-found["scores"])
    np.testing.assert_allclose(found["scores"][order], wanted.scores, atol=1e-5)
    np.testing.assert_allclose(found["boxes"][order], wanted.boxes, atol=0.01)
    assert found["threshold"] == wanted.threshold == 0.42


@pytest.mark.parametrize("kind", ["light_detector", "mask_rcnn", "retinanet", "detr", "rfdetr"])
def test_an_export_takes_padded_tiles_as_its_checkpoint_does(exported, kind, tmp_path):
    weights, result = exported(kind)
    if kind == "rfdetr":  # its graph has one size
        result = densevit.export(weights, out=tmp_path / "tile.onnx", size=(96, 96))
    steps = [
        dict(type="densevit.LoadImage"),
        dict(type="Resize", scale=(160, 160), keep_ratio=True),
        dict(type="densevit.TiledView", size=96, overlap=24),
        dict(type="PackDetInputs", meta_keys=("ori_shape", "img_shape", "scale_factor", "tiles")),
    ]
    found, wanted = (
        Predictor(file, device="cpu", cfg_options=dict(test_pipeline=steps))(photo(50, 160))
        for file in (result.path, weights)
    )
    assert_same(found, wanted)
