import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from densevit.benchmark.memory import peak_memory
from densevit.ops import backend
from densevit.ops import local_attention as module
from densevit.ops.attention import attention
from densevit.ops.local_attention import local_attention, unfolded_attention


def inputs(shape, window, relative=True, dtype=torch.float64, device="cpu"):
    def new(*shape):
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    return [
        new(*shape),
        new(*shape),
        new(*shape),
        new(shape[3], window, window, shape[4]) if relative else None,
    ]


def results(function, tensors, window, masked):
    out = function(*tensors[:3], window, tensors[3], masked)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return out, *torch.autograd.grad(out, [x for x in tensors if x is not None], direction)


@pytest.mark.parametrize("masked", [True, False])
def test_definition_is_the_papers_sum(masked):
    q, k, v, relative = inputs((1, 4, 3, 2, 3), 3)
    out = unfolded_attention(q, k, v, 3, relative, masked)
    keys, values = (F.pad(x[0], (0, 0, 0, 0, 1, 1, 1, 1)) for x in (k, v))
    for i, j, head in [(0, 0, 0), (2, 1, 1), (3, 2, 1)]:
        places = [(a, b) for a in range(3) for b in range(3)]
        places = [(a, b) for a, b in places if not masked or (0 < i + a <= 4 and 0 < j + b <= 3)]
        logits = [q[0, i, j, head] @ (keys[i + a, j + b, head] + relative[head, a, b]) for a, b in places]
        window = torch.stack([values[i + a, j + b, head] for a, b in places])
        torch.testing.assert_close(out[0, i, j, head], torch.stack(logits).softmax(0) @ window)


@given(
    shape=st.tuples(*(st.integers(1, most) for most in (3, 11, 11, 2, 5))),
    window=st.sampled_from([1, 3, 5, 7, 13]),
    relative=st.booleans(),
    masked=st.booleans(),
    budget=st.sampled_from([1, 20_000, 2**20]),
)
def test_tiles_equal_the_definition(shape, window, relative, masked, budget):
    tensors = inputs(shape, window, relative)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_CPU_BUDGET", budget)
        actual = results(local_attention, tensors, window, masked)
    torch.testing.assert_close(actual, results(unfolded_attention, tensors, window, masked))


def test_compiled_path_equals_the_definition():
    tensors = inputs((2, 5, 6, 2, 4), 3)
    compiled = torch.compile(local_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results(compiled, tensors, 3, True), results(unfolded_attention, tensors, 3, True)
    )


def test_zero_queries_give_a_box_mean():
    _, k, v, relative = inputs((2, 6, 9, 2, 3), 5)
    out = local_attention(torch.zeros_like(k), k, v, 5, relative)
    mean = F.avg_pool2d(v.flatten(3).permute(0, 3, 1, 2), 5, 1, 2, count_include_pad=False)
    torch.testing.assert_close(out.flatten(3).permute(0, 3, 1, 2), mean)


def test_window_of_one_gives_the_values():
    q, k, v, relative = inputs((1, 5, 3, 2, 3), 1)
    torch.testing.assert_close(local_attention(q, k, v, 1, relative), v)


def test_masked_window_over_the_whole_map_is_global_attention():
    q, k, v, _ = inputs((2, 4, 5, 2, 3), 9)
    everything = attention(*(x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)), scale=1.0)
    torch.testing.assert_close(local_attention(q, k, v, 9).flatten(1, 2).transpose(1, 2), everything)


def test_plain_backend_has_second_derivatives():
    q, k, v, relative = inputs((1, 2, 3, 1, 2), 3)
    with backend.using("plain"):
        assert torch.autograd.gradgradcheck(lambda q, r: local_attention(q, k, v, 3, r), (q, relative))


def test_takes_a_fifth_of_the_memory_of_unfolding():
    tensors = inputs((1, 28, 28, 8, 8), 7, dtype=torch.float32)
    ours, unfolding = (
        peak_memory(lambda f=f: results(f, tensors, 7, True)) for f in (local_attention, unfolded_attention)
    )
    assert ours < 0.2 * unfolding
