"""The linear layer of all our models."""

from torch import Tensor, nn

from densevit.ops.linear import linear


class Linear(nn.Linear):
    """nn.Linear on the fastest path for its input."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
