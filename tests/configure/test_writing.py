import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mmengine import Config

from densevit.configure.loading import load_config
from densevit.configure.writing import write_config
from densevit.errors import UserError

TEXT = st.lists(
    st.sampled_from(["{", "}", "{{", "}}", "fileDirname", "$HOME:x", "_base_.a", *"'\"\\\n é"])
).map("".join)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | st.text()
KEYS = st.sampled_from(["a", "class", "b.c", "{{fileDirname}}", 3])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner), max_leaves=12
)


@given(VALUES, TEXT)
@example(
    ["{{fileDirname}}", "{{$HOME:x}}", "{{'$PATH:x'}}", "{{ _base_.model }}", "{{{a}}}"], "\nb = 1 {{$NONE:}}"
)
def test_any_value_loads_back_unchanged(tmp_path_factory, value, comment):
    path = tmp_path_factory.mktemp("config") / "a.py"
    write_config(Config(dict(a=value)), path, [comment])
    assert load_config(path).to_dict() == dict(a=value)


@pytest.mark.parametrize(
    "name",
    ["mpvit_upernet_ade20k", "detr_r50_coco", "mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py"],
)
def test_a_whole_config_stands_alone(tmp_path, name):
    config = load_config(name)
    write_config(config, tmp_path / "a.py")
    text = (tmp_path / "a.py").read_text()
    assert load_config(tmp_path / "a.py").to_dict() == config.to_dict()
    assert "_base_" not in text
    assert max(map(len, text.splitlines())) <= 110


def test_an_edit_at_the_top_reaches_every_loader(tmp_path):
    write_config(load_config("mpvit_maskrcnn_coco"), tmp_path / "a.py")
    (tmp_path / "a.py").write_text((tmp_path / "a.py").read_text().replace("'data/coco'", "'moved'", 1))
    config = load_config(tmp_path / "a.py")
    assert {config[f"{split}_dataloader"].dataset.data_root for split in ("train", "val", "test")} == {
        "moved"
    }


def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "a.py").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        write_config(Config(dict(a=1)), tmp_path / "a.py")
    with pytest.raises(UserError, match="plain data"):
        write_config(Config(dict(a=object())), tmp_path / "b.py")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
