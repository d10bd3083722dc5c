"""BatchNorm over the batches of all processes, which neither waits for the host nor breaks a compiled graph.

A layer gathers each process's mean, variance and count in the forward pass, and adds up two sums in the
backward pass. The passes over the map are plain operations, which the compiler fuses with their neighbours.
Eagerly on a GPU they are the kernels of torch's own SyncBatchNorm.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

# The Python wrappers of these operators change their names between releases.
_collectives = torch.ops._c10d_functional
# Stands for 0, by which joining would divide. torch drops such rows instead, and waits to find them.
_EMPTY_COUNT = 1e-20


class SyncBatchNorm(_BatchNorm):
    """Equals BatchNorm on the joined batch. A process may hold any number of values, even one or none.

    It is not an `nn.SyncBatchNorm`, which DDP refuses on a CPU. `synchronise` makes it from one.
    """

    group_name: str
    group_size: int

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"BatchNorm takes [B, C, ...], not {list(input.shape)}.")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        x = _dense(input)
        with torch.no_grad():
            own = _moments(x.detach(), self.eps)[None]
            rows = _collectives.all_gather_into_tensor(own, self.group_size, self.group_name)
            means, inverse_stds, counts = _collectives.wait_tensor(rows).split(x.shape[1], dim=1)
            mean, inverse_std = self._join(x.detach(), means, inverse_stds, counts)
        return _Normalise.apply(
            x, self.weight, self.bias, mean, inverse_std, counts, self.eps, self.group_name
        )

    def _join(self, x: Tensor, means: Tensor, inverse_stds: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The joined batch's statistics, from one row a process. It also updates the running ones."""
        buffers: Any = self.num_batches_tracked, self.running_mean, self.running_var
        batches, running_mean, running_var = buffers
        if self.track_running_stats:
            batches.add_(1)
            if _is_native(x) and self.momentum is not None and running_mean.dtype == means.dtype:
                return torch.batch_norm_gather_stats_with_counts(
                    x, means, inverse_stds, running_mean, running_var, self.momentum, self.eps, counts[:, 0]
                )
        total = counts.sum()
        shares = counts / total
        mean = (means * shares).sum(0)
        # The variance within the processes plus that between them, so nothing cancels.
        variance = ((inverse_stds**-2 - self.eps + (means - mean) ** 2) * shares).sum(0).clamp(min=0)
        if self.track_running_stats:
            rate = total.clamp(max=1) * (1 / batches if self.momentum is None else self.momentum)
            unbiased = variance * total / (total - 1).clamp(min=1)
            for running, value in ((running_mean, mean), (running_var, unbiased)):
                running.lerp_(value.to(running.dtype), rate.to(running.dtype))
        return mean, (variance + self.eps).rsqrt()


def synchronise(model: nn.Module) -> None:
    """Turns each of torch's SyncBatchNorms into ours, in place. The process group must exist."""
    for module in model.modules():
        # A config's SyncBN is a subclass. One with a forward of its own may do more than normalise.
        if type(module).forward is nn.SyncBatchNorm.forward:
            norm: Any = module
            group: Any = vars(norm).pop("process_group") or distributed.group.WORLD
            norm.__class__ = SyncBatchNorm
            norm.group_name, norm.group_size = group.group_name, group.size()


def _moments(x: Tensor, eps: float) -> Tensor:
    """[2C + 1] in float32 or wider: each channel's mean, each one's inverse deviation, and their count."""
    dtype, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
    if x.numel() == 0:
        mean, inverse_std = x.new_zeros(channels, dtype=dtype), x.new_ones(channels, dtype=dtype)
        return torch.cat([mean, inverse_std, mean.new_full((1,), _EMPTY_COUNT)])
    if _is_native(x):
        mean, inverse_std = torch.batch_norm_stats(x, eps)
    else:
        if torch.compiler.is_compiling():
            variance, mean = torch.var_mean(x.to(dtype), _other_axes(x), correction=0)
        else:  # a CPU's var_mean is not vectorised
            mean = x.mean(_other_axes(x), dtype=dtype)
            variance = (x - _along(mean, x)).square_().mean(_other_axes(x))
        inverse_std = (variance + eps).rsqrt()
    return torch.cat([mean, inverse_std, mean.new_full((1,), x.numel() // channels)])


class _Normalise(torch.autograd.Function):
    """Normalises by the joined batch's statistics. The input's gradient includes the part through them.

    The gradients of the weight and the bias are this process's share, as any other layer's are.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        counts: Tensor,
        eps: float,
        group_name: str,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inverse_std, counts)
        ctx.group_name = group_name
        ctx.native = _is_native(x)
        if ctx.native:
            return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps)
        weight, bias = (None if part is None else part.to(mean.dtype) for part in (weight, bias))
        return F.batch_norm(x, mean, inverse_std**-2 - eps, weight, bias, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, counts = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if ctx.native:
            grad = _dense(grad)
            sums, products, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
                grad, x, mean, inverse_std, weight, *wanted[:3]
            )
        else:
            centred = x - _along(mean, x)
            sums, products = grad.sum(_other_axes(x), dtype=mean.dtype), (grad * centred).sum(_other_axes(x))
            grad_weight, grad_bias = products * inverse_std, sums
        grad_x = None
        if wanted[0]:
            both = _collectives.all_reduce(torch.stack([sums, products]), "sum", ctx.group_name)
            sums, products = _collectives.wait_tensor(both)
            weight = None if weight is None else weight.to(mean.dtype)
            if ctx.native:
                grad_x = torch.batch_norm_backward_elemt(
                    grad, x, mean, inverse_std, weight, sums, products, counts.int()
                )
            else:
                total = counts.sum()
                slope = _along(products * inverse_std**2 / total, x)
                scale = _along(inverse_std if weight is None else inverse_std * weight, x)
                through_statistics = torch.addcmul(_along(sums / total, x), centred, slope)
                grad_x = ((grad - through_statistics) * scale).to(x.dtype)
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None, *[None] * 5


def _is_native(x: Tensor) -> bool:
    """Whether torch's own kernels run. They need a GPU and some values, and the compiler cannot fuse them."""
    return x.is_cuda and x.numel() > 0 and not torch.compiler.is_compiling()


def _dense(x: Tensor) -> Tensor:
    """In one of the two layouts that torch's kernels are given. The compiler chooses its own."""
    kept = torch.compiler.is_compiling() or x.is_contiguous(memory_format=torch.channels_last)
    return x if kept else x.contiguous()


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along(vector: Tensor, x: Tensor) -> Tensor:
    """`vector`, laid along the channels of `x`."""
    return vector.view(-1, *[1] * (x.ndim - 2))
