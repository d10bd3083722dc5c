"""A config's name stands for its publisher's weights. A loopback mirror has files that stock models wrote."""

import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from labelled import bands, coco, write_coco, write_pairs
from manual import ROOT
from mmdet.datasets import CocoDataset
from mmengine.dataset import Compose
from PIL import Image
from pycocotools.coco import COCO
from tiny_rfdetr import scramble
from tiny_runs import mask_rcnn_config, train
from untrained import save_untrained

import densevit
from densevit import cli
from densevit.checkpoints.detr import COCO_ROWS, UNUSED_COCO_IDS
from densevit.checkpoints.published import metafile_weights, shipped_weights
from densevit.checkpoints.reading import mirrored
from densevit.configure.loading import find_config, load_config, shipped_configs
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import test_set_of as set_of
from densevit.configure.weights import published_weights
from densevit.engine.training.starting import initialise
from densevit.models.backbones import catalogue
from densevit.models.build import build_model, scope_of
from densevit.tasks import task_of

MASK_RCNN, UPERNET = "swin_maskrcnn_coco", "swin_upernet_ade20k"
SWIN = "mmseg::swin/swin-{}-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py"
STOCK = {
    MASK_RCNN: "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    "swin_tiny_maskrcnn_3x_coco": "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco.py",
    "swin_small_maskrcnn_3x_coco": "mmdet::swin/mask-rcnn_swin-s-p4-w7_fpn_amp-ms-crop-3x_coco.py",
    "dino_r50_coco": "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
    UPERNET: SWIN.format("tiny"),
    "swin_small_upernet_ade20k": SWIN.format("small"),
    "swin_base_upernet_ade20k": SWIN.format("base"),
    "pcpvt_small_upernet_ade20k": "mmseg::twins/twins_pcpvt-s_uperhead_8xb4-160k_ade20k-512x512.py",
    "pcpvt_base_upernet_ade20k": "mmseg::twins/twins_pcpvt-b_uperhead_8xb2-160k_ade20k-512x512.py",
    "pcpvt_large_upernet_ade20k": "mmseg::twins/twins_pcpvt-l_uperhead_8xb2-160k_ade20k-512x512.py",
}
WIDTHS, SWIN_SIZES = [8, 16, 32, 64], dict(depths=(2, 2, 2, 2))
HEADS = {
    "model.neck": dict(in_channels=WIDTHS, out_channels=8),
    "model.rpn_head": dict(in_channels=8, feat_channels=8),
    "model.roi_head.bbox_roi_extractor.out_channels": 8,
    "model.roi_head.mask_roi_extractor.out_channels": 8,
    "model.roi_head.bbox_head": dict(in_channels=8, fc_out_channels=8),
    "model.roi_head.mask_head": dict(in_channels=8, conv_out_channels=8),
    "model.test_cfg.rpn.max_per_img": 20,
    "model.test_cfg.rcnn": dict(max_per_img=5, score_thr=0),
    "test_dataloader.dataset.pipeline.1.scale": (96, 64),
}
STOCK_TINY = HEADS | {"model.backbone": dict(SWIN_SIZES, embed_dims=8, num_heads=(1, 2, 2, 4))}
TINY = HEADS | {
    "model.backbone.arch": dict(SWIN_SIZES, width=8, heads=(1, 2, 2, 4), _delete_=True),
    "test_dataloader.num_workers": 0,
    "test_dataloader.persistent_workers": False,
}


def published_file(name, options=None):
    """The stock model on seeded weights, and its file. As in DINO's, the stored config is outdated."""
    torch.manual_seed(0)
    config = load_config(STOCK[name], options)
    model = build_model(config).eval()
    for part in [] if name.startswith("dino") else [model]:
        scramble(part)
    outdated = f"default_scope = {config.default_scope!r}\nmodel = dict(type={config.model.type!r}, old=1)"
    torch.save(dict(state_dict=model.state_dict(), meta=dict(cfg=outdated)), buffer := io.BytesIO())
    return config, model, buffer.getvalue()


def serve(server, name, content):
    server.files[mirrored(shipped_weights()[name].source).removeprefix(server.url)] = content


@pytest.fixture(scope="module")
def stock():
    return published_file(MASK_RCNN, STOCK_TINY)


@pytest.fixture
def mirror(server, stock, tmp_path, monkeypatch):
    serve(server, MASK_RCNN, stock[2])
    monkeypatch.chdir(tmp_path)
    return server


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(75, 100, 3), dtype=np.uint8)).save(
        tmp_path / "photo.png"
    )
    return tmp_path / "photo.png"


@torch.no_grad()
def stock_prediction(config, model, photo):
    with scope_of(config):
        steps = [step for step in set_of(config)["pipeline"] if step["type"] != "LoadAnnotations"]
        sample = Compose(steps)(dict(img_path=str(photo), img_id=0))
    return model.test_step({key: [value] for key, value in sample.items()})[0]


def assert_same_objects(found, expected):
    assert found.labels.tolist() == expected.labels.tolist() and len(expected) > 0
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected.bboxes, atol=1e-2)
    if "masks" in expected:
        assert (np.stack(found.masks) != expected.masks.numpy()).mean() < 1e-4


def words(options):
    def flat(key, value):
        if isinstance(value, dict):
            return [pair for inner, item in value.items() for pair in flat(f"{key}.{inner}", item)]
        return [f"{key}={value}".replace(" ", "")]

    return ["--cfg-options", *(pair for key, value in options.items() for pair in flat(key, value))]


def write_as_coco(root, photo, found, split="val2017", file="instances_val2017.json"):
    """One image, with the detections for its ground truth. Without any, the file is like test-dev's."""
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir()
    (root / split / photo.name).write_bytes(photo.read_bytes())
    categories = [dict(id=2 * n + 1, name=name) for n, name in enumerate(CocoDataset.METAINFO["classes"])]
    content = dict(images=[dict(id=7, file_name=photo.name, width=100, height=75)], categories=categories)
    for (x, y, right, bottom), label in (
        zip(found.bboxes.tolist(), found.labels.tolist(), strict=True) if found else ()
    ):
        shape = dict(
            bbox=[x, y, right - x, bottom - y], segmentation=[[x, y, right, y, right, bottom, x, bottom]]
        )
        objects = content.setdefault("annotations", [])
        objects.append(dict(shape, id=len(objects) + 1, image_id=7, category_id=2 * label + 1))
    (root / "annotations" / file).write_text(json.dumps(content))
    return root


def test_the_listing_agrees_with_the_hosts_the_backbones_and_the_zoo():
    listed = shipped_weights()
    assert set(listed) <= set(shipped_configs())
    assert {name for name in listed if "openmmlab" in listed[name].source} == set(STOCK)
    for name, theirs in STOCK.items():
        found = metafile_weights(find_config(theirs))
        assert found.source == listed[name].source and listed[name].scores.items() <= found.scores.items()
    backbones = {family.imagenet[a].source for family, a in catalogue().values() if a in family.imagenet}
    assert {listed[n].source for n in listed if "imagenet" in n and "resnet" not in n} <= backbones
    zoo = (ROOT / "docs/model-zoo.md").read_text("utf-8").splitlines()
    for name in (name for name in shipped_configs() if name.endswith(("coco", "ade20k"))):
        [row] = [line for line in zoo if line.startswith(f"| `{name}` |")]
        figures, host = (cell.strip() for cell in row.split("|")[-3:-1])
        assert bool(host) == (name in listed), name
        assert not host or " / ".join(map(str, listed[name].scores.values())) in f"{figures} {host}", name


def test_a_mirror_has_a_file_for_each_address(monkeypatch):
    monkeypatch.setenv("DENSEVIT_MIRROR", "mirror")
    files = [mirrored(each.source) for each in shipped_weights().values() if "://" in each.source]
    assert len(set(files)) == len(files) and all(file.endswith(".pth") for file in files)


def test_only_the_shipped_file_stands_for_the_weights(tmp_path):
    assert published_weights(find_config(MASK_RCNN)) == shipped_weights()[MASK_RCNN]
    (tmp_path / f"{MASK_RCNN}.py").write_text("model = dict()")
    assert published_weights(tmp_path / f"{MASK_RCNN}.py") is None


def test_a_name_predicts_as_the_stock_model(mirror, stock, photo):
    expected = stock_prediction(*stock[:2], photo).pred_instances
    for model, options in (([MASK_RCNN], TINY), ([MASK_RCNN] * 2, TINY), ([STOCK[MASK_RCNN]], STOCK_TINY)):
        assert_same_objects(densevit.Predictor(*model, device="cpu", cfg_options=options)(photo), expected)
    cli.main(["predict", MASK_RCNN, str(photo), "--out", "out", *words(TINY)])
    scores = [each["score"] for each in json.loads(Path("out/results.json").read_bytes())]
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    assert len(mirror.requests) == 2  # its size, and its content


@pytest.mark.slow
def test_a_name_exports(mirror, stock, photo):
    densevit.export(MASK_RCNN, cfg_options=TINY)
    found = densevit.Predictor(f"{MASK_RCNN}.onnx", device="cpu")(photo)
    assert_same_objects(found, stock_prediction(*stock[:2], photo).pred_instances)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_each_hosts_file_at_its_whole_size(name, server, photo):
    """Only the image is smaller."""
    for config in map(load_config, (name, STOCK[name])):
        [size] = [step["scale"] for step in dicts_in(set_of(config)["pipeline"]) if "scale" in step]
        assert size == ((1333, 800) if name.endswith("coco") else (2048, 512))
    options = {"test_dataloader.dataset.pipeline.1.scale": (400, 224)}
    options |= {"model.test_cfg.rcnn": dict(max_per_img=10, score_thr=0)} if "maskrcnn" in name else {}
    options |= {"model.test_cfg.max_per_img": 10} if "dino" in name else {}
    config, model, content = published_file(name, options)
    serve(server, name, content)
    expected, predictor = (
        stock_prediction(config, model, photo),
        densevit.Predictor(name, cfg_options=options),
    )
    if task_of(config).name == "detection":
        return assert_same_objects(predictor(photo), expected.pred_instances)
    logits = stock_prediction(predictor.config, predictor.model, photo).seg_logits.data
    assert (logits - expected.seg_logits.data).norm() < 1e-5 * logits.norm()
    assert (predictor(photo).labels != expected.pred_sem_seg.data[0].numpy()).mean() < 1e-3


def test_scores_stand_beside_the_published_ones(mirror, stock, photo, capsys):
    root = write_as_coco(Path("coco"), photo, stock_prediction(*stock[:2], photo).pred_instances)
    assert densevit.test(MASK_RCNN, data_root=root, cfg_options=TINY)["coco/bbox_mAP"] == pytest.approx(1)
    table = " ".join(capsys.readouterr().out.split())
    assert "| measured here | published, on COCO val2017 |" in table and "| box AP | 100.00 | 42.7 |" in table
    assert [path.name for path in Path("work_dirs").iterdir()] == [f"{MASK_RCNN}_published"]

    timing = ["--only", "prediction", "--size", "64", "64", "--repeats", "1", "--device", "cpu", *words(TINY)]
    cli.main(["benchmark", MASK_RCNN, "--data-root", "coco", *timing])
    heading, _, row = (
        line.split("|")[-5:-1]
        for line in Path("work_dirs/benchmark/benchmark.md").read_text().splitlines()[:3]
    )
    cells = {title.strip(): cell.strip() for title, cell in zip(heading, row, strict=True)}
    assert (cells["box AP"], cells["box AP (published, COCO val2017)"]) == ("100.0", "42.7")

    mirror.requests.clear()
    cli.main(["benchmark", "swin_tiny_maskrcnn_3x_coco", *timing])
    assert not mirror.requests and "AP" not in Path("work_dirs/benchmark/benchmark.md").read_text()


def test_the_documented_test_dev_command(mirror, stock, photo):
    root = write_as_coco(Path("data/coco"), photo, None, "test2017", "image_info_test-dev2017.json")
    page = (ROOT / "docs/model-zoo.md").read_text("utf-8").replace("\\\n", "")
    [command] = [line for line in page.splitlines() if line.startswith("densevit") and "test-dev" in line]
    cli.main([*shlex.split(command)[1:], *words(TINY)])
    expected = stock_prediction(*stock[:2], photo).pred_instances
    for kind in ("bbox", "segm"):
        truth = COCO(root / "annotations/image_info_test-dev2017.json")
        truth.dataset["info"] = {}
        found = truth.loadRes(f"submission/detections.{kind}.json").anns.values()
        assert [each["category_id"] for each in found] == (2 * expected.labels + 1).tolist()
        np.testing.assert_allclose([each["score"] for each in found], expected.scores, atol=1e-4)


@pytest.mark.parametrize("command", ["test", "export", "predict photo.jpg", "benchmark --data-root ."])
def test_a_name_without_published_weights_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("photo.jpg")
    verb, *rest = command.split()
    with pytest.raises(
        SystemExit, match="No trained weights are published for the config pvt_upernet_ade20k"
    ):
        cli.main([verb, "pvt_upernet_ade20k", *rest])


def test_other_weights_are_never_replaced_by_the_published_ones(mirror, photo):
    Path("best.pth").touch()
    for weights, message in ((".", "no weights file"), ("pvt_upernet_ade20k", "no weights are published")):
        with pytest.raises(SystemExit, match=message):
            cli.main(["predict", MASK_RCNN, weights, str(photo)])
    assert not mirror.requests


def test_init_starts_from_the_published_model(tmp_path, capsys):
    write_pairs(tmp_path / "masks", bands([0, 7, 26]))
    write_coco(tmp_path / "boxes", coco())
    cases = [(UPERNET, "masks", {}), ("dino_r50_coco", "boxes", {})]
    cases += [
        (UPERNET, "masks", {"model.decode_head.channels": 8}),
        (UPERNET, "masks", {"distil.when": "always"}),
    ]
    for index, (name, data, options) in enumerate(cases):
        file = densevit.init(name, tmp_path / f"{index}.py", data_root=tmp_path / data, cfg_options=options)
        assert load_config(file).get("load_from") == (None if options else shipped_weights()[name].source)
    assert "No COCO detector" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "answer", [503, *(pytest.param(each, marks=pytest.mark.slow) for each in ("file", 404))]
)
def test_training_does_without_it_only_if_init_chose_it(answer, server, tmp_path, capsys):
    """At a rate of zero, the last checkpoint holds the start."""
    config, source = mask_rcnn_config(tmp_path), shipped_weights()[MASK_RCNN].source
    whole = torch.load(save_untrained(load_config(config), tmp_path / "whole.pth"))["state_dict"]
    torch.save({key: -whole[key] for key in whole if key.startswith("backbone.")}, tmp_path / "backbone.pth")
    serve(server, MASK_RCNN, (tmp_path / "whole.pth").read_bytes() if answer == "file" else answer)
    options = dict(load_from=source, optim_wrapper__optimizer__lr=0, val_cfg=None, val_dataloader=None)
    options |= dict(val_evaluator=None, train_cfg__max_epochs=1, model__backbone__init_cfg__type="Pretrained")
    options |= dict(model__backbone__init_cfg__checkpoint=tmp_path / "backbone.pth")
    state = train(config, tmp_path / "run", load_from_optional=True, **options)["state_dict"]
    stem, head = next(iter(whole)), "rpn_head.rpn_conv.weight"
    assert state[stem].equal(whole[stem] if answer == "file" else -whole[stem])
    assert state[head].equal(whole[head]) == (answer == "file")
    assert ("Only the backbone starts trained" in "".join(capsys.readouterr())) == (answer != "file")
    if answer == "file":
        assert train(config, tmp_path / "named", "--pretrained", MASK_RCNN, **options)["state_dict"][
            head
        ].equal(whole[head])
        return
    with pytest.raises(SystemExit, match="Could not download"):
        train(config, tmp_path / "named", "--pretrained", MASK_RCNN, load_from_optional=True, **options)
    with pytest.raises(SystemExit, match="Could not download"):
        train(config, tmp_path / "own", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side", "layers"), [("rfdetr_nano_coco", 384, 2), ("rfdetr_seg_nano_coco", 312, 4)]
)
def test_rfdetr_predicts_as_transformers_and_starts_a_fitted_config(name, side, layers, hub, tmp_path):
    import transformers

    masks, by_id = "seg" in name, dict(zip(COCO_ROWS, CocoDataset.METAINFO["classes"], strict=False))
    sizes = dict(hidden_size=384, num_attention_heads=6, image_size=side, out_indices=[3, 6, 9, 12])
    backbone = transformers.RfDetrDinov2Config(
        **sizes, patch_size=12 if masks else 16, num_windows=1 if masks else 2
    )
    options = dict(decoder_layers=layers, decoder_n_points=2, num_queries=100 if masks else 300)
    labels = {row: by_id.get(row, "N/A") for row in range(91)}
    kind = transformers.RfDetrForInstanceSegmentation if masks else transformers.RfDetrForObjectDetection
    peer = scramble(
        kind(transformers.RfDetrConfig(backbone_config=backbone, id2label=labels, **options))
    ).eval()
    for layer in (peer.model if masks else peer).modules():  # training silences the ids that name no class
        if isinstance(layer, torch.nn.Linear) and layer.out_features == 91:
            layer.bias.data[list(UNUSED_COCO_IDS)] = -100
    processor = transformers.RfDetrImageProcessor(size=dict(height=side, width=side))
    for part in (peer, processor):
        part.save_pretrained(tmp_path / "saved")
    repository = shipped_weights()[name].source.removeprefix("hf:")
    hub.files |= {
        f"/{repository}/resolve/main/{file.name}": file.read_bytes() for file in tmp_path.glob("saved/*")
    }

    pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    with torch.no_grad():
        outputs = peer(**processor(pixels, return_tensors="pt"))
    [wanted] = processor.post_process_object_detection(outputs, 0, [(side, side)])
    found = densevit.Predictor(name, device="cpu")(pixels)[:10]
    assert found.names == [labels[label] for label in wanted["labels"][:10].tolist()]
    np.testing.assert_allclose(found.scores, wanted["scores"][:10], atol=1e-4)
    np.testing.assert_allclose(found.boxes, wanted["boxes"][:10].clamp(0, side), atol=1e-2)

    write_coco(tmp_path / "boxes", coco())
    config = load_config(densevit.init(name, tmp_path / "own.py", data_root=tmp_path / "boxes", size=192))
    initialise(model := build_model(config), config.load_from, config)
    trained = peer.model if masks else peer
    assert model.decoder.heads.boxes[0].weight.equal(trained.bbox_embed.layers[0].weight)
