from copy import deepcopy
from functools import partial

import pytest
import torch
from tiny_backbones import tiny
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.testing import assert_close

from densevit.benchmark.models import random_model
from densevit.configure.loading import load_config
from densevit.engine import compilation
from densevit.engine.compilation import can_compile, compile_model, compiled_parts
from densevit.engine.graphs import replay_as_graphs, replayed_parts
from densevit.engine.logs import quiet_logger
from densevit.engine.step import TrainStep
from densevit.layers.mlp import MLP
from densevit.layers.residual import TransformerBlock
from densevit.models.segmentation.losses import pixel_losses
from densevit.tasks import task_of

# Padded batches of multi-scale COCO: wide, tall and square, with and without whole windows.
COCO_SIZES = [(800, 1216), (800, 1088), (1216, 800), (768, 1344), (800, 800), (672, 896), (448, 448)]
STEADY = {
    "model.backbone.drop_path_rate": 0,
    "model.decode_head.dropout_ratio": 0,
    "model.auxiliary_head.dropout_ratio": 0,
}


@pytest.fixture(autouse=True)
def without_graph_breaks(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))


def blocks(*rates):
    return nn.Sequential(*(TransformerBlock(8, nn.Linear(8, 8), MLP(8, 16), rate) for rate in rates))


def counted(model, counter, **options):
    """Compiles, and leaves the trial of the host out of the count."""
    assert compile_model(model, backend=counter, **options)
    counter.frame_count = 0
    return model


def learn(model, batch):
    loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


def test_blocks_share_one_version_and_keep_their_own_drop_rates():
    counter = CompileCounterWithBackend("aot_eager")
    model = counted(blocks(0.1, 0.4, 0.7), counter, varying_sizes=False)
    x = torch.randn(4000, 8, requires_grad=True)
    untouched = [(block(x) == x).all(1).float().mean().item() for block in model]
    assert untouched == pytest.approx([0.01, 0.16, 0.49], abs=0.025)
    assert counter.frame_count == 1


@pytest.mark.parametrize("training", [True, False])
def test_only_the_chosen_kind_of_call_is_compiled(training):
    counter = CompileCounter()
    model = counted(blocks(0), counter, varying_sizes=False, training=training)
    for mode, frames in ((not training, 0), (training, 1)):
        with torch.set_grad_enabled(mode):
            model.train(mode)(torch.randn(2, 8))
        assert counter.frame_count == frames


def test_a_copy_runs_its_own_weights():
    model, other, x = blocks(0), blocks(0), torch.randn(2, 8)
    compile_model(model, varying_sizes=False, backend="eager")
    copy = deepcopy(model)
    copy.load_state_dict(other.state_dict())
    assert_close(copy(x), other(x))


def test_parts_are_blocks_and_heads_but_not_stages(upernet):
    model = random_model(load_config(upernet), (48, 48))
    names = {module: name for name, module in model.named_modules()}
    parts = {names[module] for module, _ in compiled_parts(model)}
    assert {"backbone.stages.1.blocks.0", "backbone.stages.1.local", "decode_head", "auxiliary_head"} <= parts
    assert "backbone.stages.1" not in parts
    assert {names[module] for module, _ in replayed_parts(model)} == {
        "backbone",
        "decode_head",
        "auxiliary_head",
    }


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("with_cp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_upernet_learns_the_same_and_keeps_its_keys(upernet, backend, with_cp):
    config = load_config(upernet, STEADY | {"model.backbone.with_cp": with_cp})
    batch = task_of(config).random_batch(config, 2, (64, 96), labelled=True)
    eager = random_model(config, (64, 96)).double()
    eager.data_preprocessor.double()
    compiled = deepcopy(eager)
    assert compile_model(compiled, varying_sizes=False, backend=backend)
    assert_close(learn(compiled, batch), learn(eager, batch))


def test_the_segmentation_loss_traces_whole(upernet):
    head = random_model(load_config(upernet), (48, 48)).decode_head
    logits, labels = torch.randn(2, 7, 9, 11, requires_grad=True), torch.randint(7, (2, 35, 43))
    labels[0, :5] = 255
    results = [
        loss(head, logits, labels)
        for loss in (torch.compile(pixel_losses, backend="aot_eager"), pixel_losses)
    ]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result["loss_ce"], logits) for result in results))


@pytest.mark.parametrize(
    "family", ["swin", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mpvit", "pvtv2"))]
)
def test_changing_image_sizes_need_few_versions(family):
    counter = CompileCounter()
    # The meta device takes the path of a GPU, and computes nothing.
    model = counted(
        tiny(family, drop_path_rate=0.2, out_indices=(0, 1)).to("meta"), counter, varying_sizes=True
    )
    model(torch.empty(2, 3, *COCO_SIZES[0], device="meta"))
    first = counter.frame_count
    for size in COCO_SIZES:
        model(torch.empty(2, 3, *size, device="meta"))
    assert 0 < first <= counter.frame_count <= 2 * first


def test_sizes_past_the_limit_run_eagerly(monkeypatch):
    monkeypatch.undo()  # users' code may break the graph
    monkeypatch.setattr(compilation, "VERSIONS_PER_METHOD", 2)
    counter, eager = CompileCounter(), blocks(0)
    with torch._dynamo.config.patch(recompile_limit=1):
        model = counted(deepcopy(eager), counter, varying_sizes=False)
        for length in range(2, 7):
            x = torch.randn(length, 8)
            assert_close(model(x), eager(x))
    assert counter.frame_count == 2


def test_a_host_that_cannot_compile_runs_eagerly_and_says_so_once(capsys):
    def broken(graph, inputs):
        raise RuntimeError("Failed to find C compiler.")

    quiet_logger("compilation")
    models = [blocks(0), blocks(0)]
    assert not any(compile_model(model, varying_sizes=False, backend=broken) for model in models)
    assert models[0](torch.randn(2, 8)).shape == (2, 8)
    (line,) = capsys.readouterr().out.splitlines()
    assert "runs eagerly" in line and "C compiler" in line


def test_a_block_that_does_not_compile_runs_eagerly_and_says_so_once(capsys, monkeypatch):
    def picky(graph, inputs):
        if len(inputs) > 1:
            raise RuntimeError("Too large.")
        return graph

    monkeypatch.setattr(compilation, "failed", set())
    quiet_logger("compilation")
    eager, x = blocks(0, 0), torch.randn(2, 8)
    model = deepcopy(eager)
    assert compile_model(model, varying_sizes=False, backend=picky)
    assert_close(model(x), eager(x))
    assert (
        capsys.readouterr().out
        == "Warning: TransformerBlock.forward does not compile, so it runs eagerly: Too large.\n"
    )


@pytest.mark.slow
def test_generated_code_serves_other_sizes():
    if not can_compile("cpu"):
        pytest.skip("needs a C++ compiler")
    eager = tiny("swin").stem
    compiled = deepcopy(eager)
    assert compile_model(compiled, varying_sizes=True)
    for size in ((96, 128), (53, 37)):
        x = torch.randn(2, 3, *size).permute(0, 2, 3, 1)
        assert_close(compiled(x), eager(x), rtol=1e-4, atol=1e-4)
    assert not compilation.failed


def test_graphs_are_refused_on_a_cpu(capsys):
    quiet_logger("compilation")
    assert not replay_as_graphs(blocks(0))
    assert "need a CUDA device" in capsys.readouterr().out


@pytest.mark.slow
def test_generated_code_computes_the_same():
    if not can_compile("cpu"):
        pytest.skip("needs a C++ compiler")
    eager = tiny("mpvit").stages[1]
    compiled = deepcopy(eager)
    assert compile_model(compiled, varying_sizes=False)
    x, results = torch.randn(2, 16, 13, 18), []
    for stage in (compiled, eager):
        out = stage(x, lambda block, *inputs: block(*inputs))
        results.append([out, *torch.autograd.grad(out.square().mean(), list(stage.parameters()))])
    assert_close(*results, rtol=1e-3, atol=1e-4)


def on_gpu(upernet):
    """An eager model, its twin, and their config. SGD keeps rounding errors small."""
    config = load_config(upernet, STEADY)
    config.optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01))
    eager = random_model(config, (64, 96)).cuda()
    return eager, deepcopy(eager), config


@pytest.mark.gpu
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("prepare", [partial(compile_model, varying_sizes=False), replay_as_graphs])
def test_training_on_a_gpu_follows_eager_training(upernet, prepare, passes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager, fast, config = on_gpu(upernet)
    assert prepare(fast)
    batches = [task_of(config).random_batch(config, 2, (64, 96), labelled=True) for _ in range(6 * passes)]
    for batch in batches:
        batch["inputs"] = [torch.randint_like(image, 256) for image in batch["inputs"]]
    torch._dynamo.utils.counters.clear()
    curves = []
    for model in (fast, eager):
        step = TrainStep(model, config.optim_wrapper, "fp32")
        curves.append([step(batches[first : first + passes]) for first in range(0, len(batches), passes)])
    assert_close([log["loss"] for log in curves[0]], [log["loss"] for log in curves[1]], rtol=1e-2, atol=0)
    assert_close(fast.state_dict(), eager.state_dict(), rtol=1e-2, atol=1e-2)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@torch.no_grad()
def test_replayed_predictions_outlive_later_replays(upernet, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager, fast, _ = on_gpu(upernet)
    assert replay_as_graphs(fast, training=False)
    images = torch.randn(5, 1, 3, 64, 96, device="cuda")
    torch._dynamo.utils.counters.clear()
    logits = [[model.eval()(image, mode="tensor") for image in images] for model in (fast, eager)]
    assert_close(*logits, rtol=1e-3, atol=1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
