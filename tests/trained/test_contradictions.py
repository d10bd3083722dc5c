"""A config that contradicts the weights is overruled or refused."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mmengine import Config
from tiny_runs import detr_config

from densevit.checkpoints.filling import load_start, under
from densevit.checkpoints.normalisation import normalisation_of
from densevit.checkpoints.statements import stored_config
from densevit.configure.loading import load_config
from densevit.engine.session import session
from densevit.engine.training.starting import initialise
from densevit.errors import UserError
from densevit.models.build import build_model
from densevit.trained import load_trained

PIXELS = torch.randint(256, (3, 56, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PREPROCESSOR = "model.data_preprocessor"


@pytest.fixture
def config(model):
    def changed(options=None):
        own = Config(stored_config(torch.load(model)))
        own.merge_from_dict(options or {})
        return own

    return changed


@torch.no_grad()
def logits(config, weights):
    with session():
        model = load_trained(config, weights).model
    inputs = model.data_preprocessor(dict(inputs=[PIXELS]))["inputs"]
    return model.predict(inputs)[0].seg_logits.data


@pytest.mark.parametrize(
    "options",
    [
        {f"{PREPROCESSOR}.bgr_to_rgb": False},
        {f"{PREPROCESSOR}.mean": None, f"{PREPROCESSOR}.std": None},
        {f"{PREPROCESSOR}.mean": [128, 128, 128], f"{PREPROCESSOR}.std": [64, 64, 64]},
        {"model.decode_head.align_corners": True},
        {"model.decode_head.act_cfg": dict(type="GELU")},
        {"model.decode_head.pool_scales": (2, 3)},
        {"model.decode_head.type": "UPerHead", "model.decode_head.align_corners": True},
    ],
    ids=lambda options: " ".join(key.rpartition(".")[2] for key in options),
)
def test_the_file_overrules_and_says_so(options, config, model, capsys):
    expected = logits(config(), model)
    assert capsys.readouterr().out.count("\n") == 1  # what was loaded
    torch.testing.assert_close(logits(config(options), model), expected, atol=1e-4, rtol=1e-4)
    assert list(options)[-1].rpartition(".")[2] in capsys.readouterr().out


def test_what_only_training_reads_may_differ_in_silence(config, model, capsys):
    options = {
        "model.backbone": dict(drop_path_rate=0.4, with_cp=True, norm_cfg=dict(type="BN")),
        "model.decode_head.dropout_ratio": 0.5,
        f"{PREPROCESSOR}.rgb_to_bgr": False,  # the default, spelled out
    }
    logits(config(options), model)
    assert capsys.readouterr().out.count("\n") == 1


def test_a_test_setting_stays_and_is_printed(config, model, capsys):
    own = config({"model.test_cfg": dict(mode="slide", crop_size=(32, 32), stride=(32, 32))})
    own.test_dataloader.dataset.pipeline.insert(1, dict(type="Resize", scale=(192, 192)))
    assert not torch.allclose(logits(own, model), logits(config(), model))
    printed = capsys.readouterr().out
    assert "model.test_cfg.mode is 'slide'" in printed and "[192, 192]" in printed


def test_a_pipeline_that_changes_values_is_refused(config, model):
    own = config()
    own.test_dataloader.dataset.pipeline.insert(1, dict(type="Normalize", mean=[0] * 3, std=[255] * 3))
    with pytest.raises(UserError, match=r"treats pixels with.*Normalize"):
        load_trained(own, model)


def test_a_strangers_value_does_not_enter_the_users_config(config, edited):
    with pytest.raises(UserError, match="Use the config that it was trained with"):
        load_trained(config(), edited({"model.neck": dict(type="os.mkdir", path="ran")}))
    assert not Path("ran").exists()


def test_whole_numbers_normalise_as_floats_do(config, edited):
    def stating(kind):
        stated = dict(mean=[kind(120)] * 3, std=[kind(60)] * 3)
        return edited(lambda checkpoint: checkpoint["meta"].update(normalisation=stated))

    whole = config({f"{PREPROCESSOR}.mean": [120] * 3, f"{PREPROCESSOR}.std": [60] * 3})
    torch.testing.assert_close(logits(whole, stating(int)), logits(config(), stating(float)))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_diverged_weights_are_refused(config, edited, value):
    file = edited(lambda checkpoint: checkpoint["state_dict"]["decode_head.conv_seg.bias"][:1].fill_(value))
    with pytest.raises(UserError, match=r"NaN or infinite weights, such as decode_head\.conv_seg\.bias"):
        load_trained(config(), file)
    with pytest.raises(UserError, match="NaN or infinite"):
        load_start(build_model(config()), file)


def test_a_file_without_the_auxiliary_head_keeps_the_rest(config, model, edited):
    head = dict(type="FCNHead", in_channels=8, channels=8, num_classes=7)
    own = config({"model.auxiliary_head": head})
    assert torch.equal(logits(own, model), logits(config(), model))
    other = build_model(config({"model.auxiliary_head": dict(head, channels=16)})).state_dict()
    with_another = edited(lambda checkpoint: checkpoint.update(state_dict=other | checkpoint["state_dict"]))
    expected = under(torch.load(model)["state_dict"], "decode_head.")
    for file in (model, with_another):
        started = build_model(own)
        load_start(started, file)
        torch.testing.assert_close(started.decode_head.state_dict(), expected, atol=0, rtol=0)
        assert started.with_auxiliary_head


@pytest.mark.parametrize("in_config", [False, True])
def test_the_weights_of_an_init_cfg_bring_their_normalisation(config, edited, in_config):
    stated = dict(mean=[10.0, 20.0, 30.0], std=[50.0] * 3)

    def restate(checkpoint):  # as our checkpoints do, or as mmseg's
        meta = checkpoint["meta"]
        meta["normalisation"] = None if in_config else stated
        meta["cfg"] += f"model = dict(data_preprocessor={dict(stated, bgr_to_rgb=True)})" * in_config

    start = {"model.backbone.init_cfg": dict(type="Pretrained", checkpoint=str(edited(restate)))}
    started = build_model(config(start))
    initialise(started, None)
    assert normalisation_of(started) == stated
    for options, message in [
        (dict(bgr_to_rgb=False), "bgr_to_rgb=True"),
        (dict(mean=None, std=None), r"mean=\[10.0, 20.0, 30.0\]"),
    ]:
        with pytest.raises(UserError, match=message):
            initialise(build_model(config(start | {PREPROCESSOR: options})), None)


def test_transformers_config_says_whether_detr_is_dilated(tmp_path):
    path = detr_config(tmp_path)
    plain = build_model(load_config(path))
    state = {key: value.contiguous() for key, value in plain.state_dict().items()}
    safetensors.torch.save_file(state, "model.safetensors")
    heads = load_config(path).model.transformer.heads
    Path("config.json").write_text(json.dumps(dict(model_type="detr", encoder_attention_heads=heads)))
    wrong = load_config(path, {"model.backbone.dilated": True, "model.transformer.heads": 1})
    trained = load_trained(wrong, "model.safetensors")
    assert trained.model.backbone.out_strides == (32,)
    assert trained.config.model.transformer.heads == heads != 1
