"""A model says which of its arguments counts the classes."""

import pytest
from mmengine.registry import MODELS
from tiny_classifiers import CLASSES, classifier_config, tiny_backbone, write_patterns

import densevit
from densevit.configure.loading import load_config


class Tagger(densevit.Classifier):
    class_argument = "tags"

    def __init__(self, tags=11, **options):
        super().__init__(num_classes=tags, **options)


@pytest.mark.parametrize(
    ("kind", "key", "default"), [("densevit.Classifier", "num_classes", 1000), ("Tagger", "tags", 11)]
)
def test_a_count_that_the_config_leaves_out_is_checked_and_set(tmp_path, monkeypatch, kind, key, default):
    monkeypatch.setitem(MODELS.module_dict, "Tagger", Tagger)
    data = write_patterns(tmp_path / "data")
    config = load_config(classifier_config(tmp_path / "base.py", data, tiny_backbone("vit")))
    config.model.type = kind
    del config.model["num_classes"]
    with pytest.raises(densevit.UserError, match="faults"):
        densevit.check(config, tmp_path / "check")
    assert f"{key}={default}" in (tmp_path / "check" / "problems.txt").read_text()
    written = densevit.init(config, tmp_path / "my.py", data_root=data)
    assert load_config(written).model[key] == len(CLASSES)
    assert load_config(config, {"num_classes": 5}).model[key] == 5
