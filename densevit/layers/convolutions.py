"""ResNet's convolutions."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from densevit.ops.cpu.bands import is_hooked
from densevit.ops.cpu.packed import Convolution, pack

# Each layer's weights' versions, and its form for each shape. These cannot be copied, so no layer holds them.
_PACKED: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


def conv(channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    """Without bias, padded to keep the size, and with He's initialisation."""
    layer = nn.Conv2d(channels, width, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class FoldedConv(nn.Conv2d):
    """A convolution and a frozen BatchNorm, which is a fixed `scale` and `shift` of each channel.

    Scaling the weight instead of the output gives the same function and gradients, and keeps one map fewer.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self, channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__(channels, width, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
        self.register_buffer("scale", torch.ones(width, 1, 1, 1))
        self.register_buffer("shift", torch.zeros(width))

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight * self.scale, self.shift)

    def packed(self, x: Tensor) -> Any:
        """Its form in `ops.cpu.packed`, where `may_pack` allows one. The first shape to recur is packed."""
        source = x.dtype, [(each.data_ptr(), each._version) for each in (self.weight, self.scale, self.shift)]
        if _PACKED[self][0] != source:
            _PACKED[self] = source, {}
        forms = _PACKED[self][1]
        if form := forms.get(x.shape):
            return form
        weight, bias = (self.weight * self.scale).to(x.dtype), self.shift.to(x.dtype)
        settings: Any = self.padding, self.stride, self.dilation
        if not any(forms.values()):
            forms[x.shape] = pack(weight, bias, x.shape, *settings) if x.shape in forms else None
        return forms.get(x.shape) or Convolution(weight, bias, *settings)


def allow_packing(model: nn.Module) -> None:
    """For a model that only predicts. A change of weights through `.data`, as by an EMA, would go unseen."""
    for layer in model.modules():
        if type(layer) is FoldedConv and not layer.weight.is_inference():  # or it has no version
            _PACKED[layer] = None, None


def may_pack(modules: Iterable[nn.Module], passive: tuple[type, ...]) -> bool:
    """Whether none has a hook, and each is of a `passive` type or has been allowed to be packed."""
    return all((type(each) in passive or each in _PACKED) and not is_hooked(each) for each in modules)
