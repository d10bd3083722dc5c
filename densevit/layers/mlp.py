"""The transformer's two-layer perceptron."""

from torch import Tensor, nn
from torch.nn import functional as F

from densevit.ops.linear import linear


class MLP(nn.Module):
    """Linear, GELU, Linear on the last axis."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(F.gelu(linear(x, self.fc1.weight, self.fc1.bias)))
        return self.dropout(linear(hidden, self.fc2.weight, self.fc2.bias))


def init_linears(model: nn.Module) -> None:
    """Gives every Linear truncated normal weights of deviation 0.02 and a zero bias."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            # The papers' code truncates at +-2, which is 100 deviations: a plain normal, only slower.
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
