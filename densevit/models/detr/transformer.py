"""DETR's encoder and decoder (Carion et al., 2020, section 3.2 and figure 10).

Tokens are (batch, length, width). Positions are added in every layer, to queries and keys but not to values.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from densevit.checkpoints.reading import State
from densevit.errors import UserError, unknown_name
from densevit.layers.dropout import Dropout
from densevit.layers.linear import Linear
from densevit.models.detr.positions import LearnedPositions, SinePositions
from densevit.ops.attention import attention
from densevit.registry import MODELS


class Attention(nn.Module):
    """Multi-head attention. `mask` is (batch, 1, 1, keys), with -inf on keys to leave out and 0 elsewhere."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.q, self.k, self.v, self.out = (Linear(width, width) for _ in range(4))
        # The paper draws q, k and v as one (3 * width, width) matrix, which narrows Xavier's range.
        for layer in (self.q, self.k, self.v, self.out):
            nn.init.xavier_uniform_(layer.weight, gain=1.0 if layer is self.out else 0.5**0.5)
            nn.init.zeros_(layer.bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for x in (self.q(query), self.k(key), self.v(value))
        )
        mixed = attention(q, k, v, mask, dropout=self.dropout if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = Linear(width, hidden)
        self.fc2 = Linear(hidden, width)
        self.dropout = Dropout(dropout)
        nn.init.xavier_uniform_(self.fc1.weight)
        nn.init.xavier_uniform_(self.fc2.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.fc1(x).relu()))


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward network."""

    compiled_methods = ("forward",)

    def __init__(self, width: int, heads: int, hidden: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.dropout = Dropout(dropout)
        self.attention = Attention(width, heads, dropout)
        self.attention_norm = nn.LayerNorm(width)
        self.ffn = FeedForward(width, hidden, dropout)
        self.ffn_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        x = self.self_attend(x, positions, mask)
        return self.add(x, self.ffn_norm, self.ffn)

    def self_attend(self, x: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            placed = x + positions
            return self.attention(placed, placed, x, mask)

        return self.add(x, self.attention_norm, branch)

    def add(self, x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """One residual step, normalised before the branch or after the sum."""
        if self.pre_norm:
            return x + self.dropout(branch(norm(x)))
        return norm(x + self.dropout(branch(x)))


class DecoderLayer(EncoderLayer):
    """An encoder layer that also attends to the image, between its two steps."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float, pre_norm: bool) -> None:
        super().__init__(width, heads, hidden, dropout, pre_norm)
        self.cross = Attention(width, heads, dropout)
        self.cross_norm = nn.LayerNorm(width)

    def forward(  # type: ignore[override]
        self, x: Tensor, queries: Tensor, keys: Tensor, memory: Tensor, mask: Tensor | None
    ) -> Tensor:
        x = self.self_attend(x, queries)
        x = self.add(x, self.cross_norm, lambda x: self.cross(x + queries, keys, memory, mask))
        return self.add(x, self.ffn_norm, self.ffn)


@MODELS.register_module()
class DETRTransformer(nn.Module):
    """Turns a feature map into one vector for each object query.

    Args:
        width: The channels of the feature map and of every token.
        hidden: The width inside the feed-forward networks.
        positions: "sine", or "learned" for maps of up to `learned_cells` rows and columns.
        pre_norm: Normalises before each branch, and once more after the encoder.
        auxiliary: Returns every decoder layer's output, for the auxiliary losses, and not only the last.
    """

    query_tables = ("queries.weight",)

    def __init__(
        self,
        width: int = 256,
        heads: int = 8,
        hidden: int = 2048,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        num_queries: int = 100,
        dropout: float = 0.1,
        positions: str = "sine",
        learned_cells: int = 50,
        pre_norm: bool = False,
        auxiliary: bool = True,
    ) -> None:
        super().__init__()
        if positions not in ("sine", "learned"):
            raise unknown_name("position encoding", positions, ("sine", "learned"))
        if width % heads or width % 4:
            raise UserError(f"The transformer's width={width} must be a multiple of 4 and of heads={heads}.")
        self.width = width
        self.auxiliary = auxiliary
        self.positions = (
            SinePositions(width) if positions == "sine" else LearnedPositions(width, learned_cells)
        )
        self.queries = nn.Embedding(num_queries, width)
        sizes = (width, heads, hidden, dropout, pre_norm)
        self.encoder = nn.ModuleList(EncoderLayer(*sizes) for _ in range(encoder_layers))
        self.encoder_norm = nn.LayerNorm(width) if pre_norm else nn.Identity()
        self.decoder = nn.ModuleList(DecoderLayer(*sizes) for _ in range(decoder_layers))
        self.decoder_norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, padding: Tensor | None = None) -> Tensor:
        """(batch, width, rows, columns) to (layers, batch, queries, width).

        `padding` is (batch, rows, columns) and true on cells outside the image.
        """
        batch, _, rows, columns = features.shape
        queries = self.queries.weight
        valid = queries.new_ones(1, rows, columns) if padding is None else (~padding).to(queries.dtype)
        mask = None if padding is None else valid.log().flatten(1)[:, None, None]
        positions = self.positions(valid).flatten(1, 2)

        memory = features.flatten(2).transpose(1, 2).to(queries.dtype)
        for layer in self.encoder:
            memory = layer(memory, positions, mask)
        memory = self.encoder_norm(memory)

        keys = memory + positions
        state = queries.new_zeros((batch, *queries.shape))
        states = []
        for layer in self.decoder:
            state = layer(state, queries, keys, memory, mask)
            states.append(state)
        return self.decoder_norm(torch.stack(states if self.auxiliary else states[-1:]))

    def convert_weights(self, state: State) -> State:
        """Refuses weights of another variant: they would fill every tensor and compute something else."""
        own = self.state_dict()
        for key, option in (
            ("encoder_norm.weight", "pre_norm=True"),
            ("positions.rows", "positions='learned'"),
        ):
            if key in state and key not in own:
                raise UserError(f"The weights were trained with {option}. Set it in model.transformer.")
        return state
