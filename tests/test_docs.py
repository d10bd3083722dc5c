"""The commands, links and snippets of the README and docs/. tests/cli/test_walk.py runs the commands."""

import re
import shutil
import sys
import time
from itertools import count
from types import ModuleType, SimpleNamespace

import pytest
import torch
from labelled import bands, photo, write_pairs
from manual import PAGES, ROOT, anchors, blocks, command_lines, mentions, prose
from mmengine.registry import DATASETS, DefaultScope
from tiny_backbones import FAMILIES, TINY
from tiny_classifiers import CLASSES, classifier_config, tiny_backbone, write_patterns
from tiny_exports import checkpoint
from tiny_light import options as light_options
from tiny_runs import detr_config, segmentation_config
from untrained import save_untrained

from densevit import create_backbone, export
from densevit.adapt.probing import build_on_meta
from densevit.analysis.loading import split_model
from densevit.benchmark.speed.catalogue import select
from densevit.cli import build_parser
from densevit.configure import loading
from densevit.configure.loading import find_config, is_model_file, load_config
from densevit.configure.writing import config_text
from densevit.data.scenes import write_scenes
from densevit.engine.training import pacing
from densevit.models.backbones import catalogue
from densevit.registry import MODELS


def for_pages(wanted):
    pages = [page for page in PAGES if wanted(page)]
    return pytest.mark.parametrize("page", pages, ids=[page.stem for page in pages])


@for_pages(command_lines)
def test_commands_parse_and_name_what_exists(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    written = set()
    for words in command_lines(page):
        args = vars(build_parser().parse_args(words))
        configs = [args.get("config"), *args.get("configs", [])]
        configs += [args["against"]] if words[0] == "benchmark" else []
        configs += [split_model(model)[0] for model in args.get("models", []) if not model.startswith("hf:")]
        for name in set(configs) - {None} - written:
            assert (
                (words[0] in ("export", "analyze", "benchmark") and name in catalogue())
                or is_model_file(name)
                or find_config(name)
            )
        assert args.get("backbone") in (None, *catalogue())
        assert not args.get("rows") or select(args["rows"])
        if words[0] == "init":
            written.add(str(args["out"]))


@for_pages(mentions)
def test_commands_in_sentences_have_those_flags(page, capsys):
    for command, *words in mentions(page):
        with pytest.raises(SystemExit) as stop:
            build_parser().parse_args([command, "--help"])
        assert stop.value.code == 0, command
        flags = re.compile(r"--[\w-]+")
        assert set(flags.findall(" ".join(words))) <= set(flags.findall(capsys.readouterr().out)), command


@for_pages(prose)
def test_links_and_test_files_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for name in re.findall(r"\b(?:tests|tools|configs)/[\w/]+\.(?:py|sh|pth)\b", page.read_text("utf-8")):
        assert (ROOT / name).is_file(), name


class StandIns:
    """Each method puts tiny models and files where the snippets of the page of its name look for real ones.

    It returns the config that the page's fragments of configs are changes to, if there is one.
    """

    def __init__(self, folder, patch):
        self.folder, self.patch = folder, patch
        self.weights = folder / "weights.pth"
        self.configs = loading.shipped_configs()
        patch.chdir(folder)
        patch.setattr(loading, "shipped_configs", lambda: self.configs)
        patch.setattr("huggingface_hub.hf_hub_download", lambda *names, **options: self.weights)

    def _shrink_swin(self):
        swin = FAMILIES["swin"]
        self.patch.setitem(swin.archs, "tiny", swin.sizes(TINY["swin"]))

    def readme(self):
        config = load_config("segmentation", light_options("segmentation"))
        self.configs["segmentation"] = path = self.folder / "segmentation.py"
        path.write_text(config_text(config), "utf-8")
        write_scenes(self.folder / "my_folder", train=6, val=2, size=(64, 56))
        photo().save("photo.jpg")
        ticks = count(time.monotonic(), 20)  # so that five minutes hold the fewest steps
        self.patch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: next(ticks)))

    def models(self):
        self._shrink_swin()
        torch.save(create_backbone("swin_tiny").state_dict(), self.weights)

    def analysis(self):
        self._shrink_swin()
        data = write_patterns(self.folder / "data" / "imagenet", train=1, val=1)
        config = classifier_config(self.folder / "recipe.py", data, tiny_backbone("swin"))
        self.configs["deit_small_imagenet"] = config
        save_untrained(load_config(config), self.weights, classes=CLASSES)

    def classification(self):
        return "deit_small_imagenet"

    def contributing(self):
        shutil.copy(self.configs["mpvit_upernet_ade20k"], self.folder)
        shutil.copytree(ROOT / "configs" / "_base_", self.folder / "_base_")

    def prediction(self):
        self.configs["detr_r50_coco"] = config = detr_config(self.folder)
        save_untrained(load_config(config), self.weights)
        photo().save("street.jpg")
        photo().save("street.mp4", "PNG")  # FFmpeg goes by the content

    def openmmlab(self):
        config = load_config(segmentation_config(self.folder))
        weights = torch.load(save_untrained(config, self.weights))
        torch.save(dict(weights, meta=dict(cfg=config_text(config))), "best.pth")
        photo().save("photo.jpg")
        self.patch.setattr(DefaultScope, "_instance_dict", DefaultScope._instance_dict.copy())
        return "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"

    def python(self):
        self.configs["mpvit_upernet_ade20k"] = config = segmentation_config(self.folder)
        # `init` keeps to its length, which the page shortens.
        config.write_text(config.read_text().replace("max_iters=4,", "max_iters=40,"))
        (self.folder / "data").rename("my_folder")

    def own_data(self):
        write_pairs("streets", bands([0, 7, 26]))

    def export(self):
        export(checkpoint("detr", self.folder), out="detr.onnx")
        photo().save("photo.jpg")


def build_fragment(code, base, folder):
    """Builds the data set, the backbone or the model that part of a config describes."""
    path = folder / "family" / "fragment.py"
    path.parent.mkdir(exist_ok=True)
    start = f"_base_ = {str(find_config(base))!r}" if base else ""
    path.write_text(f"{start}\n{code}", "utf-8")
    config = load_config(path)
    if "dataset" in config:
        with DefaultScope.overwrite_default_scope("mmseg"):
            assert DATASETS.build(config.dataset)[0]
    else:
        part = config.get("backbone") or config.model
        assert list(build_on_meta(part, config.get("default_scope")).parameters())


@for_pages(lambda page: blocks(page, "python"))
def test_snippets_run(page, tmp_path, monkeypatch):
    prepare = getattr(StandIns, page.stem.lower().replace("-", "_"), lambda self: None)
    base = prepare(StandIns(tmp_path, monkeypatch))
    module = ModuleType("densevit.models.backbones.snippet")  # where a new family would lie
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        for code in blocks(page, "python"):
            if code.startswith(("import ", "from ")):
                exec(compile(code, page.name, "exec", dont_inherit=True), vars(module))
            else:
                build_fragment(code, base, tmp_path)
        for name, (family, _) in catalogue().items():
            if family.__module__ == module.__name__:
                backbone = create_backbone(name)
                maps = backbone(torch.randn(1, 3, 64, 96))
                assert tuple(x.shape[1] for x in maps) == backbone.out_channels
                assert tuple(64 // x.shape[2] for x in maps) == backbone.out_strides
                assert list(backbone.units())
    finally:
        for name, component in list(MODELS.module_dict.items()):
            if component.__module__ == module.__name__:
                del MODELS.module_dict[name]
