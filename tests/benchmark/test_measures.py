import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from densevit.benchmark.memory import peak_memory, saved_activations
from densevit.benchmark.operations import count_operations
from densevit.benchmark.profiling import top_kernels
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.engine.hardware.timing import time_alternately
from densevit.layers.recompute import recompute

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (nn.Linear(7, 3), 2 * 4 * 5 * 7 * 3),
        (nn.Conv2d(4, 6, 3, padding=1, groups=2), 2 * 6 * 5 * 7 * 2 * 9),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), 2 * 4 * 5 * 7 * 6 * 4),
    ],
)
def test_macs_forward_and_backward(layer, macs, mode):
    x = torch.randn(2, 4, 5, 7, requires_grad=True)
    with mode():
        assert count_operations(lambda: layer(x)).macs.total() == macs
    assert count_operations(lambda: layer(x).sum().backward()).macs.total() == 3 * macs


@pytest.mark.parametrize("device", DEVICES)
def test_fused_attention_counts_as_plain_attention(device):
    q, k, v = (torch.randn(2, 3, n, 8, device=device, requires_grad=True) for n in (16, 32, 32))

    def attend():
        F.scaled_dot_product_attention(q, k, v).sum().backward()

    fused = count_operations(attend).macs
    with sdpa_kernel(SDPBackend.MATH):
        plain = count_operations(attend).macs
    assert all("scaled_dot_product" in name for name in fused)
    assert fused.total() == plain.total() == 3 * 2 * (2 * 3 * 16 * 32 * 8)


def test_native_attention_counts_as_its_parts():
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    parts = count_operations(lambda: attention(x, x, x)).macs
    with torch.no_grad():
        assert count_operations(lambda: attention(x, x, x)).macs.total() == parts.total()


def test_views_are_counted_apart():
    x = torch.randn(4, 6)
    counts = count_operations(lambda: (x.t()[1:] + 1).relu())
    assert (counts.calls, counts.views) == ({"add": 1, "relu": 1}, {"t": 1, "slice": 1})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: [int(value) for value in x.cpu() * 2], 1),
        (lambda x: (x.cpu(), x.tolist()), 2),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.new_tensor([1.0]), 1),
        (lambda x: torch.tensor([1.0], device=x.device), 1),
        (lambda x: torch.from_numpy(np.ones(3)).to(x.device), 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True).tolist(), 1),
        (lambda x: torch.from_numpy(np.ones(3)).nonzero().tolist(), 0),
        (lambda x: torch.arange(3).sum().item(), 0),
        (lambda x: x.__setitem__(x > 0, 0), 0),
        (lambda x: F.one_hot(x.argsort(), 5), 0),
        (lambda x: torch.where(x > 0, x, 0)[x.argsort()].to(x.device), 0),
    ],
)
def test_synchronisations(work, waits, device):
    x = torch.randn(5, device=device)
    counted = count_synchronisations(lambda: work(x), device)
    assert counted.total() == waits
    assert all(line.startswith("test_measures.py:") for line in counted)


def test_synchronisations_are_those_of_the_path_for_a_gpu():
    x = torch.randn(5, requires_grad=True)

    def branching(x):
        return x[x > 0].exp() if x.is_cpu else x.exp().exp()

    assert not count_synchronisations(lambda: recompute(branching, x).sum().backward())
    assert x.is_cpu


def test_top_kernels_agree_with_torch():
    x = torch.randn(64, 64)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        F.linear(x, x).softmax(0)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    ours = {kernel["name"]: kernel["time"] * 1e6 for kernel in top_kernels(events, on_gpu=False)}
    theirs = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    assert ours == pytest.approx(theirs, abs=0.01)


def test_an_optimiser_step_does_not_wait():
    layer = nn.Linear(3, 3)
    optimiser = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(3)).sum().backward()
    optimiser.step()
    assert not count_synchronisations(optimiser.step)


@pytest.mark.parametrize("device", DEVICES)
def test_peak_memory_sees_what_is_freed(device):
    def work():
        for _ in range(3):
            torch.ones(2**20, device=device).neg()

    assert peak_memory(work, device) == pytest.approx(8 * 2**20, rel=0.01)


def test_saved_activations_leave_out_weights_and_repeats():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    x = torch.randn(10, 8)
    assert saved_activations(lambda: model(x), model.parameters()) == 4 * 10 * (8 + 16)


def test_timing_alternates_and_leaves_out_the_warmup(monkeypatch):
    order = []
    clock = itertools.accumulate(step for took in [100, 200, 1, 10, 3, 30, 2, 20] for step in (0, took))
    works = {name: lambda name=name: order.append(name) for name in "ab"}
    monkeypatch.setattr("densevit.engine.hardware.timing.perf_counter", clock.__next__)
    timings = time_alternately(works, repeats=3, warmup=1)
    assert order == list("abababab")
    assert (timings["a"].low, timings["a"].median, timings["a"].high) == (1.5, 2, 2.5)
    assert timings["b"].median == 20
