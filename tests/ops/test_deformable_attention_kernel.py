import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.models.detr.deformable import DeformableAttention
from densevit.ops import backend
from densevit.ops.deformable_attention import deformable_attention

SHAPES = [(3, 5), (2, 7), (1, 1)]


def call(shapes, batch, queries, heads, points, depth, device="cpu", dtype=torch.float32):
    """Strided inputs, with samples inside the maps, on their edges and far from them."""
    cells, size = sum(h * w for h, w in shapes), (batch, queries, heads, len(shapes), points)
    value = torch.randn(batch, heads, cells, depth, device=device, dtype=dtype).transpose(1, 2)
    locations = (torch.rand(2, *size, device=device) * 1.8 - 0.4).movedim(0, -1)
    locations[0, 0, 0, 0, 0, 0] = 1e12
    inputs = (x.requires_grad_() for x in (value, locations, torch.randn(size, device=device)))
    return lambda value, *samples: deformable_attention(value, shapes, *samples), *inputs


@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
@pytest.mark.parametrize("sizes", [(SHAPES, 2, 11, 2, 4, 32), (SHAPES[:1], 1, 3, 3, 3, 5)])
def test_kernel_equals_the_definition(sizes, device, dtype):
    assert_matches_definition(*call(*sizes, device, dtype))


def test_kernel_compiles():
    assert_compiles(*call(SHAPES, 2, 11, 8, 4, 32, dtype=torch.bfloat16))


@given(
    st.lists(st.tuples(*[st.integers(1, 6)] * 2), min_size=1, max_size=3), st.tuples(*[st.integers(1, 3)] * 5)
)
def test_the_torch_path_equals_the_definition(shapes, sizes):
    torch.manual_seed(0)
    assert_matches_definition(*call(shapes, *sizes), name="torch")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_path_equals_the_definition_on_a_gpu(dtype):
    assert_matches_definition(*call(SHAPES, 2, 11, 2, 4, 32, "cuda", dtype), name="torch")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_location_that_is_not_finite_spoils_only_its_own_query(value):
    attend, values, locations, weights = call(SHAPES, 1, 2, 1, 2, 4)
    locations.detach()[0, 1, 0, 1, 0] = value
    assert attend(values, locations, weights).isfinite().all(2).tolist() == [[True, False]]


@pytest.mark.parametrize("coordinates", [2, 4])
def test_the_layer_starts_and_computes_as_mmcvs(coordinates):
    from mmcv.ops import MultiScaleDeformableAttention

    ours, theirs = DeformableAttention(16, 4, 3, 2), MultiScaleDeformableAttention(16, 4, 3, 2, 1, 0.0, True)
    torch.testing.assert_close(ours.sampling_offsets.state_dict(), theirs.sampling_offsets.state_dict())
    theirs.load_state_dict({key: value.normal_(0, 0.3) for key, value in ours.state_dict().items()})
    query, memory, padding = torch.randn(2, 5, 16), torch.randn(2, 30, 16), torch.rand(2, 30) < 0.2
    references = torch.rand(2, 5, 3, coordinates)
    expected = theirs(query, None, memory, 0, None, padding, references, torch.tensor(SHAPES))
    torch.testing.assert_close(ours(query, references, memory, SHAPES, padding), expected)


def test_bfloat16_reads_the_right_cell_of_a_wide_map():
    layer = DeformableAttention(1, 1, 1, 1)  # which reads one cell to the right
    layer.load_state_dict(
        {"value_proj.weight": torch.ones(1, 1), "output_proj.weight": torch.ones(1, 1)}, False
    )
    memory, references = (torch.arange(2000.0) % 7).view(1, -1, 1), torch.tensor([[[[1800.5 / 2000, 0.5]]]])
    with torch.autocast("cpu"):
        assert layer(torch.zeros(1, 1, 1), references, memory, [(1, 2000)]).item() == 1801 % 7


@pytest.mark.filterwarnings("ignore")
def test_the_definition_exports_to_onnx_for_any_size():
    onnxruntime = pytest.importorskip("onnxruntime")

    class Reader(DeformableAttention):
        def forward(self, fine, references):
            maps = [fine, fine[:, :, ::2, ::2]]
            memory = torch.cat([x.flatten(2).transpose(1, 2) for x in maps], dim=1)
            return super().forward(memory[:, :3], references, memory, [x.shape[2:] for x in maps])

    layer, references, file = Reader(8, 2, 2, 2), torch.rand(1, 3, 1, 2), io.BytesIO()
    names = dict(input_names=["fine", "references"], dynamic_axes=dict(fine=[2, 3]))
    with backend.using("plain"):
        torch.onnx.export(layer, (torch.randn(1, 8, 4, 6), references), file, dynamo=False, **names)
    fine = torch.randn(1, 8, 7, 5)
    session = onnxruntime.InferenceSession(file.getvalue())
    (output,) = session.run(None, dict(fine=fine.numpy(), references=references.numpy()))
    torch.testing.assert_close(torch.from_numpy(output), layer(fine, references))
