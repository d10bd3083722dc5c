"""Restates the torch functions that the exporter lacks, or ties to the traced size, while it traces."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from densevit.ops.pooling import adaptive_average


class Rewriting(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _FORMS.get(function, function)(*args, **kwargs or {})


def _product(sizes: Sequence[Any]) -> Any:
    return reduce(mul, sizes) if sizes else 1


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    """A rearranged weight becomes a constant, although the maps that it serves say how wide it is."""
    return (
        x.reshape([*map(int, shape[0] if isinstance(shape[0], Sequence) else shape)])
        if _is_weight(x)
        else x.reshape(*shape)
    )


def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, start, end = [*x.shape], start_dim % x.ndim, end_dim % x.ndim + 1
    return x.reshape(*shape[:start], _product(shape[start:end]), *shape[end:])


def _unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    shape, dim = [*x.shape], dim % x.ndim
    rest = shape[dim] // _product([size for size in sizes if int(size) != -1])
    return x.reshape(*shape[:dim], *(rest if int(size) == -1 else size for size in sizes), *shape[dim + 1 :])


def _split(x: Tensor, split_size: Any, dim: int = 0) -> Sequence[Tensor]:
    if _is_weight(x) and isinstance(split_size, list | tuple):
        return _tensor_split(x, [*accumulate(map(int, split_size[:-1]))], dim)
    return x.split(split_size, dim)


def _tensor_split(x: Tensor, places: Any, dim: int = 0) -> Sequence[Tensor]:
    """As slices, and not as a loop over a sequence."""
    if not isinstance(places, list | tuple):
        return x.tensor_split(places, dim)
    before = (slice(None),) * (dim % x.ndim)
    return [x[(*before, slice(*ends))] for ends in pairwise([0, *places, None])]


def _power(base: Tensor, exponent: Any) -> Any:
    """Attention's scale, from the width of a head, as the constant by which runtimes know attention."""
    is_scale = (
        base.ndim == 0 and base.dtype == torch.int64 and isinstance(exponent, float) and exponent == -0.5
    )
    return int(base) ** exponent if is_scale else base**exponent


def _to(x: Tensor, *target: Any, **options: Any) -> Tensor:
    """A Cast that changes nothing would still keep a narrower graph from having its type there."""
    return x if len(target) == 1 and target[0] is x.dtype and not options else x.to(*target, **options)


def _layer_norm(x: Tensor, normalized_shape: Sequence[Any], *rest: Any, **options: Any) -> Tensor:
    return F.layer_norm(x, [int(size) for size in normalized_shape], *rest, **options)


def _conv2d(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
    """The exporter must know the shape of a kernel that is computed from the weights."""
    known = weight if isinstance(weight, nn.Parameter) else weight.reshape([*map(int, weight.shape)])
    return F.conv2d(x, known, *rest, **options)


def _interpolate(x: Tensor, size: Any = None, **options: Any) -> Tensor:
    """Bicubic resizing as two products, since TensorRT does not list it."""
    if (
        options.get("mode") != "bicubic"
        or size is None
        or any(map(options.get, ("align_corners", "antialias")))
    ):
        return F.interpolate(x, size, **options)
    down, across = (_cubic_matrix(int(old), new) for old, new in zip(x.shape[2:], size, strict=True))
    return down @ x @ across.transpose(0, 1)


def _cubic_matrix(old: int, new: int) -> Tensor:
    """[new, old]: Keys' cubic with a = -0.75, where taps beyond the border read the border."""
    pixels = torch.arange(new).float() + 0.5
    position = (pixels * (old / (pixels[-1] + 0.5)) - 0.5)[:, None]
    taps = position.floor() + torch.arange(-1.0, 3.0)
    d = (position - taps).abs()
    weights = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, 0.75 * (1 - d) * (2 - d) * (2 - d))
    return (weights[..., None] * (taps.clamp(0, old - 1)[..., None] == torch.arange(old).float())).sum(1)


def _einsum(equation: str, *operands: Tensor) -> Tensor:
    """As a matrix product, which runtimes and quantisers treat far better."""
    for operand, term in zip(operands, equation.partition("->")[0].split(","), strict=False):
        if "..." in term:
            equation = equation.replace("...", "ABCDEFGH"[: operand.ndim - len(term) + 3])
            break
    terms, _, result = equation.replace(" ", "").partition("->")
    left, _, right = terms.partition(",")
    shared = [axis for axis in result if axis in left and axis in right]
    rows, columns = ([axis for axis in result if axis not in other] for other in (right, left))
    summed = [axis for axis in left if axis not in result]
    if len(operands) != 2 or sorted(shared + summed + columns) != sorted(right):
        return torch.einsum(equation, *operands)
    sizes = dict(zip(left + right, [*operands[0].shape, *operands[1].shape], strict=True))

    def matrices(x: Tensor, axes: str, down: list[str], across: list[str]) -> Tensor:
        groups = [*([axis] for axis in shared), down, across]
        x = x.permute([axes.index(axis) for group in groups for axis in group])
        return _reshape(x, [_product([sizes[axis] for axis in group]) for group in groups])

    product = matrices(operands[0], left, rows, summed) @ matrices(operands[1], right, summed, columns)
    axes = shared + rows + columns
    return product.reshape([sizes[axis] for axis in axes]).permute([axes.index(axis) for axis in result])


_FORMS: dict[Any, Callable[..., Any]] = {
    Tensor.mT.__get__: lambda x: x.transpose(-2, -1),  # type: ignore[attr-defined]
    Tensor.flatten: _flatten,
    Tensor.unflatten: _unflatten,
    Tensor.view: _reshape,
    Tensor.reshape: _reshape,
    Tensor.split: _split,
    Tensor.tensor_split: _tensor_split,
    Tensor.to: _to,
    Tensor.__pow__: _power,
    F.adaptive_avg_pool2d: adaptive_average,
    F.conv2d: _conv2d,
    F.interpolate: _interpolate,
    F.layer_norm: _layer_norm,
    torch.einsum: _einsum,
}
