"""RF-DETR's configs under the commands."""

import pytest
import torch
from tiny_rfdetr import batch, tiny_rfdetr

from densevit.adapt.backbone_swap import swap_backbone
from densevit.adapt.probing import build_on_meta
from densevit.configure.loading import load_config
from densevit.engine.compilation import compile_model
from densevit.tasks.detection import TASK


def test_training_has_one_size_until_the_pipeline_keeps_ratios():
    config = load_config("rfdetr_seg_nano_coco")
    assert TASK.trains_at_one_size(config)
    assert TASK.usual_size(config) == (312, 312)
    config.train_dataloader.dataset.pipeline[3].keep_ratio = True
    assert not TASK.trains_at_one_size(config)


@pytest.mark.parametrize("name", ["swin_tiny", "dinov2_base"])
def test_init_gives_it_another_backbone(name):
    config = load_config("rfdetr_small_coco")
    swap_backbone(config, name)
    assert build_on_meta(config.model, "mmdet").decoder.projector.stride == 16


@pytest.mark.slow
def test_compiles_whole_and_once_for_any_number_of_objects():
    model, graphs = tiny_rfdetr(mask_head=True), []
    assert compile_model(model, varying_sizes=False, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    with torch._dynamo.error_on_graph_break(True):
        for objects in ((6, 5), (7, 6), (7, 7)):
            model.parse_losses(model(*batch(counts=objects), mode="loss"))[0].backward()
            counts.append(len(graphs))
    torch.compiler.reset()
    assert counts[0] == counts[-1]
