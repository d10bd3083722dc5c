import pytest
import torch
from real_processes import CONTEXT, PATIENCE
from sync_norm_checks import as_one_graph, by_inductor, compare, eagerly, join
from torch import distributed


@pytest.mark.parametrize("check", [eagerly, as_one_graph, pytest.param(by_inductor, marks=pytest.mark.slow)])
def test_two_processes_equal_batch_norm_on_the_joined_batch(tmp_path, check):
    store = (tmp_path / "store").as_uri()
    processes = [CONTEXT.Process(target=join, args=(check, rank, store), daemon=True) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
    assert [process.exitcode for process in processes] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_a_gpus_kernels_equal_batch_norm(layout, dtype, tolerance):
    distributed.init_process_group("gloo", store=distributed.HashStore(), world_size=1, rank=0)
    try:
        compare(0, (3, 0), (4, 5), "cuda", dtype=dtype, layout=layout, tolerance=tolerance)
    finally:
        distributed.destroy_process_group()
