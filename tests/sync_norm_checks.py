"""What each of two processes checks: our SyncBatchNorm beside plain BatchNorm on the joined batch."""

from copy import deepcopy
from datetime import timedelta

import torch
from torch import distributed, nn

from densevit.layers.recompute import recompute
from densevit.layers.sync_batch_norm import SyncBatchNorm, synchronise

CHANNELS = 3
# The batch of each process, the other axes, and what else differs from the usual.
CASES = [
    ((2, 2), (4, 5), {}),
    ((1, 3), (4, 5), dict(layout=torch.channels_last)),
    ((1, 1), (1, 1), {}),
    ((0, 3), (2, 2), {}),
    ((3, 2), (), dict(affine=False)),
    ((3, 2), (4,), dict(momentum=None)),
    ((2, 1), (2, 3, 2), dict(track_running_stats=False)),
    ((2, 3), (4, 5), dict(recomputed=True)),
    ((2, 3), (4, 5), dict(input_grad=False)),
    # E[x^2] - E[x]^2 would be wrong by as much as the variance itself.
    ((2, 3), (8, 8), dict(dtype=torch.float32, offset=3000, tolerance=2e-3)),
    ((2, 3), (8, 8), dict(dtype=torch.bfloat16, offset=30, tolerance=2e-2)),
]


def compare(
    rank,
    batches,
    axes,
    device="cpu",
    backend=None,
    dtype=torch.float64,
    layout=torch.contiguous_format,
    offset=0,
    tolerance=1e-9,
    recomputed=False,
    input_grad=True,
    **options,
):
    torch.manual_seed(0)
    plain = nn.SyncBatchNorm(CHANNELS, **options).double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    ours = deepcopy(plain).to(device, torch.promote_types(dtype, torch.float32))
    synchronise(ours)
    ours = deepcopy(ours)  # as a weight average does
    assert type(ours) is SyncBatchNorm
    plain.__class__ = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}[len(axes)]

    def run(x):
        return recompute(ours, x) if recomputed else ours(x)

    if backend:
        torch._dynamo.reset()
        run = torch.compile(run, fullgraph=True, backend=backend, dynamic=batches[0] != batches[1])

    def close(actual, expected, tolerance=tolerance):
        torch.testing.assert_close(actual.cpu().to(expected.dtype), expected, rtol=tolerance, atol=tolerance)

    for training in (True, True, False):
        joined, direction = torch.randn(2, sum(batches), CHANNELS, *axes)
        joined[: batches[0]] += 2  # the processes' means differ
        joined, direction = (joined + offset).to(dtype).double().requires_grad_(), direction.to(dtype)
        x = joined.detach().split(batches)[rank].to(device, dtype).contiguous(memory_format=layout)
        ours.train(training)
        if not training and not ours.track_running_stats:
            continue
        expected, actual = plain.train(training)(joined), run(x.requires_grad_(input_grad))
        assert actual.dtype == dtype and actual.is_contiguous(memory_format=layout)
        close(actual, expected.split(batches)[rank])
        expected.backward(direction.double())
        actual.backward(direction.split(batches)[rank].to(device))
        if input_grad:
            close(x.grad, joined.grad.split(batches)[rank])
        for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
            total = mine.grad.cpu().clone()
            distributed.all_reduce(total)
            close(total, theirs.grad, 10 * tolerance)
        assert list(ours.state_dict()) == list(plain.state_dict())
        for mine, theirs in zip(ours.buffers(), plain.buffers(), strict=True):
            close(mine, theirs, min(tolerance, 1e-4))  # bfloat16 maps have float32 statistics


def eagerly(rank):
    for batches, axes, options in CASES:
        compare(rank, batches, axes, **options)
    norm = nn.SyncBatchNorm(CHANNELS)
    synchronise(norm)
    norm(torch.empty(0, CHANNELS, 2, 2, requires_grad=True)).sum().backward()
    assert norm.running_mean.tolist() == [0] * CHANNELS
    assert norm.running_var.tolist() == [1] * CHANNELS and norm.weight.grad.tolist() == [0] * CHANNELS


def as_one_graph(rank, backend="aot_eager"):
    for batches, axes, options in (CASES[2], CASES[7], CASES[-1]):
        compare(rank, batches, axes, backend=backend, **options)


def by_inductor(rank):
    as_one_graph(rank, "inductor")


def join(check, rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    check(rank)
    distributed.destroy_process_group()
