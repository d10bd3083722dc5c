"""The dropout layer of our transformers."""

from torch import Tensor, nn

from densevit.ops.dropout import dropout


class Dropout(nn.Dropout):
    """nn.Dropout on the fastest path for its input."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x
