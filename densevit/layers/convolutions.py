"""Dense convolutions: on the fastest path for their input, and with a frozen norm folded in."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from densevit.ops import backend
from densevit.ops.convolutions import conv3x3
from densevit.ops.cpu.bands import is_hooked
from densevit.ops.cpu.packed import Convolution, pack

# Each layer's weights' versions, and its form for each shape. These cannot be copied, so no layer holds them.
_PACKED: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


class Conv2d(nn.Conv2d):
    """nn.Conv2d on the fastest path for its input."""

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        is_usual = settings == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        if is_usual and x.ndim == 4 and backend.is_eager_cpu(x) and x.stride(1) == 1:  # the layout is kept
            return conv3x3(x, weight, bias)
        return super()._conv_forward(x, weight, bias)


def adopt_convolutions(*parts: nn.Module | None) -> None:
    """Turns each nn.Conv2d in a host's modules into ours, with the same parameters and hooks."""
    for layer in nn.ModuleList(filter(None, parts)).modules():
        if type(layer) is nn.Conv2d and layer.kernel_size == (3, 3):
            layer.__class__ = Conv2d


def conv(channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    """Without bias, padded to keep the size, and with He's initialisation."""
    layer = Conv2d(channels, width, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class FoldedConv(Conv2d):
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

    def thaw(self) -> None:
        """Lets the shift learn, under the same key. The weight can make up for any scale."""
        self.shift = nn.Parameter(self.shift, self.weight.requires_grad)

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
