"""mmcv's `MMSyncBN` on our steps, against torch's BatchNorm on the whole batch."""

from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from op_checks import assert_float32_rounded_once, devices, output_and_gradients
from torch import nn
from torch.testing import assert_close


def synchronised(processes, device, **options):
    with mock.patch("torch.distributed.get_world_size", return_value=processes):
        return ops.SyncBatchNorm(3, **options).to(device)


@devices
@given(
    shape=st.tuples(st.integers(2, 3), st.just(3), st.integers(2, 5), st.integers(1, 5)),
    mode=st.sampled_from(["default", "N"]),
    processes=st.integers(1, 3),
)
def test_it_is_batch_norm_over_all_processes(device, shape, mode, processes):
    """Every process has the same batch here, so a sum over them is a product."""
    x = (3 + 2 * torch.randn(shape)).to(device).contiguous(memory_format=torch.channels_last)
    inputs, results = (x, torch.randn(3).to(device), torch.randn(3).to(device)), []
    for norm, copies in (
        (synchronised(processes, device, stats_mode=mode), 1),
        (nn.BatchNorm2d(3).to(device), processes),
    ):

        def run(x, weight, bias, norm=norm, copies=copies):
            y = torch.func.functional_call(norm, dict(weight=weight, bias=bias), torch.cat([x] * copies))
            return y[: len(x)]

        with mock.patch("torch.distributed.all_reduce", lambda tensor, group: tensor.mul_(processes)):
            results.append([output_and_gradients(run, *inputs), norm.running_mean, norm.running_var])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@devices
def test_an_empty_batch_leaves_the_statistics(device):
    norm = synchronised(1, device, stats_mode="N")
    output, _ = output_and_gradients(norm, torch.zeros(0, 3, 2, 2, device=device))
    assert output.shape == (0, 3, 2, 2)
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)


@devices
def test_float16_is_computed_in_float32(device):
    x = (1000 * torch.randn(2, 3, 9, 9)).to(device, torch.float16)
    assert_float32_rounded_once(synchronised(1, device), torch.float16, x)
