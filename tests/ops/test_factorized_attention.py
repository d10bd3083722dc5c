"""Factorized attention against timm's CoaT, which shares no code with it."""

import pytest
import torch
from timm.models.coat import ConvRelPosEnc, FactorAttnConvRelPosEnc
from torch import nn

from densevit.ops import backend
from densevit.ops.factorized_attention import factorized_attention


@pytest.mark.parametrize("name", ["auto", "plain"])
@pytest.mark.parametrize(("height", "width", "paths", "heads", "depth"), [(5, 7, 3, 2, 9), (1, 2, 1, 3, 4)])
def test_each_path_is_timms_attention(name, height, width, paths, heads, depth):
    qkv = torch.randn(2, height, width, paths, 3, heads, depth, dtype=torch.float64, requires_grad=True)
    positions = nn.ModuleList(ConvRelPosEnc(depth, heads, 7) for _ in range(paths)).double()
    expected = []
    for path, position in enumerate(positions):
        peer = FactorAttnConvRelPosEnc(heads * depth, heads, shared_crpe=position)
        tokens = qkv[:, :, :, path].flatten(1, 2).flatten(2)
        # CoaT has a class token first. A key of minus infinity keeps it out of the others' context.
        unheard = tokens.new_zeros(2, 1, 3, heads * depth).index_fill(2, torch.tensor(1), -torch.inf)
        packed = torch.cat([unheard.flatten(2), tokens], 1)
        peer.qkv, peer.proj = nn.Identity(), nn.Identity()
        peer.qkv.register_forward_hook(lambda *_, packed=packed: packed)
        expected.append(peer(packed[..., : heads * depth], (height, width))[:, 1:])
    expected = torch.stack(expected, 2).view(2, height, width, paths, heads, depth)

    kernel, bias = (
        torch.cat([getattr(p.conv_list[0], key) for p in positions]) for key in ("weight", "bias")
    )
    with backend.using(name):
        actual = factorized_attention(qkv, kernel, bias)
    torch.testing.assert_close(actual, expected)
    inputs, weights = [qkv, *positions.parameters()], torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (actual, expected)))
