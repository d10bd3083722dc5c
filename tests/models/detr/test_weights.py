import re

import pytest
import torch
from mmengine.runner.checkpoint import load_state_dict
from tiny_detr import batch, mmdet_detr, randomise, tiny_detr
from tiny_rfdetr import tiny_rfdetr

from densevit.checkpoints.detr import COCO_ROWS
from densevit.checkpoints.filling import load_model, load_start
from densevit.errors import UserError


def saved(tmp_path, content):
    torch.save(content, tmp_path / "weights.pth")
    return tmp_path / "weights.pth"


def transformers_detr(positions="sine"):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=2, hidden_sizes=[8, 16, 32, 64], out_features=["stage4"])
    sizes = dict(encoder_layers=2, decoder_layers=3, d_model=16, num_queries=30, num_labels=91)
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_attention_heads": 2, f"{part}_ffn_dim": 24}
    config = DetrConfig(backbone_config=backbone, position_embedding_type=positions, init_std=0.3, **sizes)
    return randomise(DetrForObjectDetection(config)).eval()


def in_original_layout(state):
    """mmdet's state under the names of facebookresearch/detr."""
    rules = [
        (r"^backbone\.", "backbone.0.body."),
        (r"^neck\.convs\.0\.conv", "input_proj"),
        (r"^query_embedding", "query_embed"),
        (r"^(encoder|decoder)", r"transformer.\1"),
        (r"post_norm", "norm"),
        (r"self_attn\.attn", "self_attn"),
        (r"cross_attn\.attn", "multihead_attn"),
        (r"^bbox_head\.fc_cls", "class_embed"),
        (r"^bbox_head\.reg_ffn\.layers\.(\d)(\.0)?", r"bbox_embed.layers.\1"),
        (r"^bbox_head\.fc_reg", "bbox_embed.layers.2"),
        (r"ffn\.layers\.(\d)(\.0)?", lambda match: f"linear{int(match[1]) + 1}"),
        (r"norms\.(\d)", lambda match: f"norm{int(match[1]) + 1}"),
    ]
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


@pytest.mark.parametrize(("positions", "as_file"), [("sine", False), ("learned", True)])
@torch.no_grad()
def test_transformers_layouts_give_its_outputs(tmp_path, positions, as_file):
    reference = transformers_detr(positions)
    if as_file:  # transformers writes its earlier names
        reference.save_pretrained(tmp_path)
    source = tmp_path / "model.safetensors" if as_file else saved(tmp_path, reference.state_dict())
    images, samples = batch()
    expected = reference(images, (images[:, 0] != 0).long())
    for classes, rows in ((91, slice(None)), (80, COCO_ROWS)):
        model = tiny_detr(classes, positions=positions).eval()
        load_model(model, source)
        logits, boxes = model(images, samples)
        torch.testing.assert_close((logits[-1], boxes[-1]), (expected.logits[..., rows], expected.pred_boxes))


@pytest.mark.parametrize("original", [False, True])
@torch.no_grad()
def test_mmdets_and_the_originals_layouts_give_mmdets_outputs(tmp_path, original):
    stock, model = randomise(mmdet_detr()).eval(), tiny_detr().eval()
    state = stock.state_dict()
    load_model(
        model, saved(tmp_path, dict(model=in_original_layout(state)) if original else dict(state_dict=state))
    )
    images, samples = batch()
    torch.testing.assert_close(model(images, samples), stock(images, samples))


def test_the_kept_rows_are_cocos_category_ids(shared):
    from pycocotools.coco import COCO

    ids = COCO(shared / "data/coco/annotations/instances_val2017.json").getCatIds()
    assert [*sorted(ids), 91] == COCO_ROWS


def test_our_own_91_classes_are_not_taken_for_coco_ids(tmp_path):
    with pytest.raises(UserError, match=r"heads\.classes"):
        load_model(tiny_detr(80), saved(tmp_path, tiny_detr(91).state_dict()))


def test_other_classes_renew_only_the_class_layer(tmp_path):
    stock, coco = randomise(mmdet_detr()), tiny_detr()
    coco.load_state_dict(stock.state_dict())
    source = saved(tmp_path, stock.state_dict())
    for load in (
        lambda model: load_start(model, source),
        lambda model: load_state_dict(model, stock.state_dict()),
    ):
        model = tiny_detr(3)
        load(model)
        new = [key for key, value in model.state_dict().items() if not value.equal(coco.state_dict()[key])]
        assert new == ["heads.classes.weight", "heads.classes.bias"]


@pytest.mark.parametrize("count", [45, 20])
@pytest.mark.parametrize(
    "detector",
    [
        lambda n: tiny_detr(num_queries=n),
        lambda n: mmdet_detr(num_queries=n),
        lambda n: tiny_rfdetr(num_queries=n),
    ],
    ids=["ours", "mmdet", "rfdetr"],
)
def test_another_number_of_queries_keeps_the_trained_ones(tmp_path, detector, count):
    trained, model = randomise(detector(30)).state_dict(), detector(count)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    load_start(model, saved(tmp_path, trained))
    for key, value in model.state_dict().items():
        if value.shape == trained[key].shape:
            assert value.equal(trained[key])
        else:
            assert value[..., :30, :].equal(trained[key][..., :count, :])
            assert value[..., 30:, :].equal(before[key][..., 30:, :])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (dict(pre_norm=True), "pre_norm"),
        (dict(positions="learned"), "learned"),
        (dict(encoder_layers=3), "more blocks"),
    ],
)
def test_weights_of_another_variant_are_refused_even_by_a_lenient_loader(options, named):
    with pytest.raises(UserError, match=named):
        load_state_dict(tiny_detr(), tiny_detr(**options).state_dict())
