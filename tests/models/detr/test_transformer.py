import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_detr import randomise
from torch import nn
from torch.nn import functional as F

import densevit
from densevit.checkpoints.detr import convert_detr
from densevit.errors import UserError
from densevit.models.detr.positions import SinePositions, padding_mask

SIZES = dict(width=16, heads=2, hidden=24, encoder_layers=2, decoder_layers=2, num_queries=7, dropout=0.0)
sides = st.integers(1, 1400)


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=3), st.sampled_from([16, 32]))
def test_the_padding_mask_equals_the_resized_full_mask(sizes, stride):
    padded = [max(side) for side in zip(*sizes, strict=True)]
    full = torch.ones(len(sizes), 1, *padded)
    for mask, (height, width) in zip(full, sizes, strict=True):
        mask[:, :height, :width] = 0
    grid = [-(-side // stride) for side in padded]
    assert torch.equal(
        padding_mask(torch.tensor(sizes), padded, grid), F.interpolate(full, grid)[:, 0].bool()
    )


def test_sine_positions_put_y_first_and_ignore_padding():
    plain = SinePositions(256)(torch.ones(1, 2, 2))
    torch.testing.assert_close(plain[0, :, :, 1], torch.tensor([[-1.0, -1.0], [1.0, 1.0]]))
    padded = SinePositions(256)(F.pad(torch.ones(1, 2, 2), (0, 3, 0, 1)))
    torch.testing.assert_close(padded[:, :2, :2], plain)


@pytest.mark.parametrize("positions", ["sine", "learned"])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_padding_a_feature_map_changes_nothing(positions, pre_norm):
    transformer = randomise(densevit.DETRTransformer(**SIZES, positions=positions, pre_norm=pre_norm))
    features = torch.randn(1, 16, 6, 9)
    padding = padding_mask(torch.tensor([[4, 5]]), (6, 9), (6, 9))
    torch.testing.assert_close(transformer(features, padding), transformer(features[..., :4, :5]))


@pytest.mark.parametrize("pre_norm", [False, True])
def test_without_positions_it_equals_torchs_transformer_whose_names_the_original_uses(pre_norm):
    reference = nn.Transformer(16, 2, 2, 2, 24, 0.0, batch_first=True, norm_first=pre_norm)
    if not pre_norm:
        reference.encoder.norm = None
    state = randomise(reference).state_dict(prefix="transformer.")
    zeros = {"query_embed.weight": torch.zeros(7, 16)}
    zeros |= {f"backbone.1.{axis}_embed.weight": torch.zeros(50, 8) for axis in ("row", "col")}
    ours = densevit.DETRTransformer(**SIZES, positions="learned", pre_norm=pre_norm, auxiliary=False)
    nn.ModuleDict(dict(transformer=ours)).load_state_dict(convert_detr(state | zeros, 80))
    features = torch.randn(2, 16, 3, 4)
    expected = reference(features.flatten(2).transpose(1, 2), torch.zeros(2, 7, 16))
    torch.testing.assert_close(ours(features), expected[None])


def test_attention_starts_with_the_spread_of_the_papers_packed_matrix():
    attention = densevit.DETRTransformer(encoder_layers=1, decoder_layers=1).encoder[0].attention
    packed = nn.init.xavier_uniform_(torch.empty(768, 256))
    assert attention.k.weight.std().item() == pytest.approx(packed.std().item(), rel=0.02)


def test_a_map_beyond_the_learned_positions_is_refused():
    with pytest.raises(UserError, match="learned_cells"):
        densevit.DETRTransformer(**SIZES, positions="learned", learned_cells=4)(torch.randn(1, 16, 3, 5))
