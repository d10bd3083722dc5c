"""A config means its values, whether they come from a file, a child, an option or an assignment."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config

from densevit.configure.loading import find_config, load_config, shipped_configs
from densevit.configure.overrides import SPLITS, dicts_in
from densevit.configure.writing import config_text, write_config
from densevit.errors import UserError

ADE, COCO = "mpvit_upernet_ade20k", "mpvit_maskrcnn_coco"
STOCK_ADE = "mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py"
STOCK_COCO = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
RTMDET = "mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py"
PIPELINE = [dict(type="LoadImageFromFile")]


def child(folder, base, text, name="child.py"):
    base = base if "::" in str(base) else str(find_config(base))
    (folder / name).write_text(f"_base_ = {base!r}\n{text}\n")
    return folder / name


@pytest.fixture(params=["child", "grandchild", "option", "assignment", "values"])
def changed(request, tmp_path):
    """Loads a config with some top-level values changed, in each of the ways that users have."""

    def load(base, **values):
        if request.param == "option":
            return load_config(base, values)
        if request.param == "values":  # as from a checkpoint
            return load_config(Config(load_config(base).to_dict()), values)
        if request.param == "assignment":
            config = load_config(base)
            config.merge_from_dict(values)
            return load_config(config)
        path = child(tmp_path, base, "\n".join(f"{name} = {value!r}" for name, value in values.items()))
        return load_config(path if request.param == "child" else child(tmp_path, path, "", "grandchild.py"))

    return load


def datasets(config, key):
    return [config[f"{split}_dataloader"].dataset[key] for split in SPLITS]


def everywhere(part, key):
    return [each[key] for each in dicts_in(part) if key in each]


def test_the_data_and_its_classes_follow(changed):
    config = changed(STOCK_COCO, data_root="mine/", metainfo=dict(classes=["cat"]), num_classes=1)
    assert datasets(config, "data_root") == ["mine"] * 3
    assert datasets(config, "metainfo") == [dict(classes=["cat"])] * 3
    assert config.test_evaluator.ann_file == "mine/annotations/instances_val2017.json"
    assert everywhere(config.model, "num_classes") == [1, 1]


@pytest.mark.parametrize("base", [ADE, STOCK_ADE])
def test_the_crop_and_the_norm_follow(changed, base):
    config = changed(base, crop_size=(64, 96), norm_cfg=dict(type="BN"))
    assert everywhere(config.train_dataloader, "crop_size") == [(64, 96)]
    assert config.model.data_preprocessor.size == (64, 96)
    assert {config.model[head].norm_cfg.type for head in ("decode_head", "auxiliary_head")} == {"BN"}


def test_pipelines_and_storage_follow(changed):
    config = changed(STOCK_COCO, test_pipeline=PIPELINE, backend_args=dict(backend="local", _delete_=True))
    train, *others = datasets(config, "pipeline")
    assert others == [PIPELINE] * 2 and len(train) == 5
    assert train[0].backend_args == config.val_evaluator.backend_args == dict(backend="local")


def test_testing_follows_validation_where_they_were_the_same(changed):
    config = changed(COCO, val_dataloader=dict(dataset=dict(ann_file="a")), val_evaluator=dict(metric="bbox"))
    assert (config.test_dataloader.dataset.ann_file, config.test_evaluator.metric) == ("a", "bbox")
    assert changed(COCO, val_dataloader=None).test_dataloader == load_config(COCO).test_dataloader
    apart = changed(COCO, val_evaluator=dict(metric="bbox"), test_evaluator=dict(format_only=True))
    assert apart.test_evaluator.metric == ["bbox", "segm"]


@pytest.mark.parametrize(
    ("base", "values", "message"),
    [
        ("demo", dict(crop_size=(64, 64)), "Nothing in the config reads crop_size"),
        (ADE, dict(train_cfg=dict(max_iter=5)), r"train_cfg.max_iter\. Did you mean max_iters"),
        (ADE, dict(model=dict(test_cfg=dict(mod="slide"))), r"model.test_cfg.mod\. Did you mean mode"),
        (ADE, dict(model=dict(decode_head=dict(num_class=5))), "Did you mean num_classes"),
        (ADE, dict(optim_wrapper=dict(accumulative_count=2)), "Did you mean accumulative_counts"),
        (ADE, dict(train_dataloder=dict(batch_size=1)), "Did you mean train_dataloader"),
        (ADE, dict(model=dict(test_cfg=dict(crop=(9, 9)))), "Did you mean crop_size"),
        (ADE, dict(data_preprocessor=dict(size=(9, 9))), "such as model.data_preprocessor"),
        (COCO, dict(model=dict(test_cfg=dict(rcnn=dict(score_th=0.3)))), "Did you mean score_thr"),
        (ADE, dict(max_iters=5), "such as train_cfg.max_iters"),
        (COCO, dict(model=dict(test_cfg=dict(score_thr=0.3))), "Did you mean rcnn.score_thr"),
    ],
)
def test_what_would_have_no_effect_is_refused(changed, base, values, message):
    with pytest.raises(UserError, match=message):
        changed(base, **values)


def test_what_a_child_sets_itself_stays(tmp_path):
    text = """
data_root = "mine"
val_dataloader = dict(dataset=dict(data_root=_base_.data_root))
norm_cfg = dict(type="BN")
batch_size, scale, my_setting, max_iters = 2, 3, "for a hook", 160000
train_dataloader = dict(batch_size=2 * batch_size)
model = dict(backbone=dict(norm_cfg=norm_cfg), test_cfg=dict(my_threshold=0.1 * scale))
val_pipeline = [dict(type="LoadImageFromFile")]
_base_.val_dataloader.dataset.pipeline = val_pipeline
"""
    config = load_config(child(tmp_path, ADE, text))
    assert config.val_dataloader.dataset.pipeline == PIPELINE
    assert datasets(config, "data_root")[:2] == ["mine", "data/ade/ADEChallengeData2016"]
    assert (config.model.backbone.norm_cfg.type, config.model.decode_head.norm_cfg.type) == ("BN", "SyncBN")


def test_neither_a_stale_variable_nor_an_equal_number_hides_a_change(tmp_path):
    stale = child(tmp_path, STOCK_COCO, "train_dataloader = dict(dataset=dict(data_root='other'))")
    config = load_config(stale, {"data_root": "data/coco/", "num_classes": 3, "train_cfg.max_epochs": 3})
    assert datasets(config, "data_root") == ["data/coco"] * 3
    assert everywhere(config.model, "num_classes") == [3, 3]


def test_changes_build_on_each_other(tmp_path):
    first = child(tmp_path, ADE, "crop_size = (64, 64)\n_base_.train_pipeline[-3].prob = 0.25", "first.py")
    config = load_config(child(tmp_path, first, "crop_size = (32, 32)"), {"crop_size": [16, 16]})
    steps = config.train_dataloader.dataset.pipeline
    assert (everywhere(steps, "crop_size"), steps[-3].prob) == ([(16, 16)], 0.25)


def test_a_number_that_may_be_equal_by_chance_is_not_guessed_at():
    values = dict(max_epochs=12, train_cfg=dict(max_epochs=12), param_scheduler=[dict(end=12)])
    with pytest.raises(UserError, match=r"param_scheduler\.0\.end"):
        load_config(Config(values), dict(max_epochs=24))


def test_a_typo_is_found_in_a_written_file_and_spared_in_a_checkpoints_values(tmp_path):
    (tmp_path / "a.py").write_text(config_text(load_config(ADE)).replace("val_interval", "val_intervall"))
    with pytest.raises(UserError, match="Did you mean val_interval"):
        load_config(tmp_path / "a.py")
    assert (
        load_config(Config.fromfile(tmp_path / "a.py"), {"train_cfg.max_iters": 5}).train_cfg.max_iters == 5
    )


def test_an_edit_of_a_written_variable_reaches_its_uses(tmp_path):
    (tmp_path / "a.py").write_text(config_text(load_config(ADE)).replace("(512, 512)", "(64, 64)", 1))
    config = load_config(tmp_path / "a.py")
    assert (
        everywhere(config.train_dataloader, "crop_size")
        == [config.model.data_preprocessor.size]
        == [(64, 64)]
    )


@pytest.mark.parametrize(("suffix", "text"), [("py", "a = 'é'"), ("json", '{"a": "é"}'), ("yaml", "a: é")])
def test_a_byte_order_mark_changes_nothing(tmp_path, suffix, text):
    (tmp_path / f"base.{suffix}").write_text(text, "utf-8-sig")
    (tmp_path / "child.py").write_text(f"_base_ = 'base.{suffix}'\r\nb = {{{{_base_.a}}}}\r\n", "utf-8-sig")
    assert load_config(tmp_path / "child.py").to_dict() == dict(a="é", b="é")


SCALARS = st.none() | st.integers(0, 2) | st.sampled_from(["x", (1, 2)])
TREES = st.recursive(SCALARS, lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=6)


@given(TREES, TREES)
def test_an_assignment_survives_loading_again(before, after):
    config = load_config(Config(dict(visualizer=before)))
    config.visualizer = after
    again = load_config(config)
    assert again.to_dict() == load_config(again).to_dict() == dict(visualizer=after)
    again.visualizer = "changed"
    assert config.visualizer == after


def test_shipped_configs_mean_the_same_to_mmengine():
    for name, path in shipped_configs().items():
        assert load_config(name).to_dict() == Config.fromfile(path).to_dict(), name


@pytest.mark.parametrize("stride", [60, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stock", [STOCK_ADE, STOCK_COCO])
def test_stock_configs_load_as_they_are_and_once_written(stock, stride, tmp_path):
    paths = [
        path for path in sorted(find_config(stock).parents[1].glob("*/*.py")) if "_base_" not in path.parts
    ]
    for number, path in enumerate(paths[::stride]):
        try:
            theirs = Config.fromfile(path).to_dict()
        except (ImportError, OSError, RuntimeError):  # it needs another library, or the host left a base out
            continue
        ours = load_config(path)
        assert ours.to_dict() | dict(auto_scale_lr=None) == theirs | dict(auto_scale_lr=None), path
        write_config(ours, Path(tmp_path, f"{number}.py"))
        assert load_config(tmp_path / f"{number}.py").to_dict() == ours.to_dict(), path


@pytest.mark.parametrize("way", ["child", "option", "assignment"])
def test_computed_values_follow_and_so_do_their_copies(tmp_path, way):
    def load(base, **values):
        if way == "child":
            return load_config(child(tmp_path, base, "\n".join(f"{k} = {v!r}" for k, v in values.items())))
        config = load_config(base, values if way == "option" else None)
        config.merge_from_dict(values)
        return load_config(config)

    yolox = load("mmdet::yolox/yolox_s_8xb8-300e_coco.py", img_scale=(320, 256))
    assert everywhere(yolox.train_dataloader, "border") == [(-160, -128)]
    rtmdet = load(RTMDET, base_lr=0.2)
    assert (rtmdet.optim_wrapper.optimizer.lr, rtmdet.param_scheduler[1].eta_min) == (0.2, 0.2 * 0.05)
    panoptic = "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic.py"
    assert load(panoptic, num_stuff_classes=3).model.panoptic_head.loss_cls.class_weight == [1.0] * 83 + [0.1]


def test_a_computed_value_that_was_set_since_stays():
    own = {"param_scheduler.1.eta_min": 0.003}
    for config in (
        load_config(RTMDET, own | dict(base_lr=0.2)),
        load_config(load_config(RTMDET, own), dict(base_lr=0.2)),
    ):
        assert config.param_scheduler[1].eta_min == 0.003
