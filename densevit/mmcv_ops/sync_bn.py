"""The local steps of mmcv's `MMSyncBN`, on [N, C, pixels]. mmcv averages over processes between them."""

from torch import Tensor


def sync_bn_forward_mean(x: Tensor, mean: Tensor) -> None:
    mean.copy_(x.mean((0, 2), dtype=mean.dtype))


def sync_bn_forward_var(x: Tensor, mean: Tensor, var: Tensor) -> None:
    var.copy_((x - mean[:, None]).square_().mean((0, 2)))


def sync_bn_forward_output(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    norm: Tensor,
    std: Tensor,
    output: Tensor,
    eps: float,
    momentum: Tensor,
    group_size: int,
) -> None:
    std.copy_((var + eps).sqrt())
    norm.copy_(x).sub_(mean[:, None]).div_(std[:, None])
    output.copy_(bias[:, None].addcmul(norm, weight[:, None]))
    count = len(x) * x.shape[2] * group_size
    running_mean += momentum * (mean - running_mean)
    running_var += momentum * (var * (count / (count - 1) if count > 1 else 1) - running_var)


def sync_bn_backward_param(grad: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor) -> None:
    grad_weight.copy_((grad * norm).sum((0, 2)))
    grad_bias.copy_(grad.sum((0, 2), dtype=norm.dtype))


def sync_bn_backward_data(
    grad: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    norm: Tensor,
    std: Tensor,
    grad_x: Tensor,
) -> None:
    shared = grad_bias[:, None].addcmul(norm, grad_weight[:, None]).div_(len(grad) * grad.shape[2])
    grad_x.copy_((grad - shared).mul_((weight / std)[:, None]))
