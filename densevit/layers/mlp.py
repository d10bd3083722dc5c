"""The transformer's two-layer perceptron."""

from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear
from densevit.layers.recompute import recompute
from densevit.ops import backend
from densevit.ops.cpu.bands import in_bands


class MLP(nn.Module):
    """Linear, GELU, Linear on the last axis."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = Linear(width, hidden)
        self.fc2 = Linear(hidden, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(F.gelu(self.fc1(x)))
        return self.dropout(self.fc2(hidden))


class NormedMLP(nn.Module):
    """LayerNorm, Linear, GELU, Linear. To save memory, it keeps neither the norm's output nor the GELU's."""

    def __init__(self, norm: nn.Module, fc1: nn.Linear, fc2: nn.Linear) -> None:
        super().__init__()
        self.norm, self.fc1, self.fc2 = norm, fc1, fc2

    @in_bands()
    def forward(self, x: Tensor) -> Tensor:
        if backend.is_exporting() and x.ndim == 4:  # OpenVINO fuses INT8's scaling only into products of rows
            return self.forward(x.flatten(1, 2)).reshape(x.shape)
        hidden = recompute(lambda x: self.fc1(self.norm(x)), x, cheap=True)
        return recompute(lambda hidden: self.fc2(F.gelu(hidden)), hidden, cheap=True)


def init_linears(model: nn.Module) -> None:
    """Gives every Linear truncated normal weights of deviation 0.02 and a zero bias."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            # The papers' code truncates at +-2, which is 100 deviations: a plain normal, only slower.
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
