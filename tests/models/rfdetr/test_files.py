"""RF-DETR's files and transformers' folders, as users bring them."""

import json

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from safetensors.torch import load_file
from tiny_rfdetr import BACKBONE, SIDE, tiny_rfdetr, transformers_rfdetr
from transformers import RfDetrImageProcessor

from densevit import Predictor
from densevit.checkpoints.detr import COCO_ROWS
from densevit.checkpoints.filling import load_model, load_start
from densevit.errors import UserError

NAMES = ["cat", "dog", "bird: small", "fish", "N/A"]


def saved(folder, masks=False, names=NAMES, **options):
    peer = transformers_rfdetr(masks, len(names), **options).eval()
    peer.config.id2label = dict(enumerate(names))
    processor = RfDetrImageProcessor(size=dict(height=SIDE, width=SIDE), image_mean=[0.5] * 3)
    for part in (peer, processor):
        part.save_pretrained(folder)
    return peer, processor


@pytest.mark.parametrize("masks", [False, True])
def test_a_folder_is_a_model(masks, tmp_path):
    peer, processor = saved(tmp_path, masks, stage_ends=(1, 3, 5, 7), layer_norm_eps=1e-2)
    photo = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    found = Predictor(tmp_path, device="cpu")(photo)
    with torch.no_grad():
        outputs = peer(**processor(photo, return_tensors="pt"))
    [wanted] = processor.post_process_object_detection(outputs, 0, [(SIDE, SIDE)])
    assert [found.classes[label] for label in found.labels] == [NAMES[label] for label in wanted["labels"]]
    np.testing.assert_allclose(found.scores, wanted["scores"], atol=1e-4)
    np.testing.assert_allclose(found.boxes, wanted["boxes"].clamp(0, SIDE), atol=1e-2)
    assert (found.masks is not None) == masks


def test_classes_listed_by_coco_id_lose_their_gaps(tmp_path):
    by_id = dict(zip(COCO_ROWS, CocoDataset.METAINFO["classes"], strict=False))
    peer, _ = saved(tmp_path, names=[by_id.get(row, "N/A") for row in range(91)])
    predictor = Predictor(tmp_path / "model.safetensors", device="cpu")
    assert predictor.classes == CocoDataset.METAINFO["classes"]
    assert predictor.model.decoder.heads.classes.weight[11].equal(peer.class_embed.weight[13])  # stop sign


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(architectures=["ViTForImageClassification"]), "can be used alone"),
        (dict(activation_function="relu"), "only 'silu'"),
        (dict(id2label=["cat"]), "not as transformers writes them"),
        (dict(num_queries="many"), "TypeError"),
        (dict(decoder_layers=1), "more blocks"),
    ],
)
def test_a_folder_that_says_something_else_is_refused(change, words, tmp_path):
    saved(tmp_path)
    stated = tmp_path / "config.json"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | change))
    with pytest.raises(UserError, match=words):
        Predictor(tmp_path, device="cpu")


def test_weights_for_another_patch_are_refused(tmp_path):
    saved(tmp_path)
    with pytest.raises(UserError, match="patch_embed"):
        load_model(tiny_rfdetr(backbone=dict(BACKBONE, patch=4)), tmp_path)


def test_other_classes_renew_only_the_class_layers(tmp_path):
    saved(tmp_path)
    whole, other = tiny_rfdetr(), tiny_rfdetr(num_classes=2)
    load_model(whole, tmp_path)
    load_start(other, tmp_path)
    differing = [key for key, x in whole.state_dict().items() if not x.equal(other.state_dict()[key])]
    assert len(differing) == 6
    assert all(".heads.classes." in key for key in differing)


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_more_queries_and_fewer_groups_keep_the_trained_ones(groups, tmp_path):
    peer, _ = saved(tmp_path)
    model = tiny_rfdetr(num_queries=15, groups=groups)
    load_start(model, tmp_path)
    assert model.decoder.queries[:, :10].equal(peer.model.query_feat.weight.view(3, 10, -1)[:groups])
    joined = torch.cat([stage.heads.classes.weight for stage in model.decoder.proposals])
    assert joined.equal(torch.cat([layer.weight for layer in peer.model.enc_out_class_embed[:groups]]))


def test_a_hosts_loader_converts_and_verifies(tmp_path):
    saved(tmp_path)
    state, model = load_file(tmp_path / "model.safetensors"), tiny_rfdetr()
    model.load_state_dict(dict(state))
    assert model.decoder.queries.flatten(0, 1).equal(next(state[k] for k in state if "query_feat" in k))
    with pytest.raises(UserError, match="do not fit"):
        tiny_rfdetr(decoder_layers=3).load_state_dict(state, strict=False)
