"""The Hessian's eigenvalues of largest magnitude, pooled over mini-batches."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from densevit.analysis import plotting
from densevit.analysis.common import Loss, NotApplicable, Result, trainable, working_copy
from densevit.console import Progress
from densevit.ops import backend

LANCZOS_VECTORS, RESTARTS = 20, 30


def hessian_spectrum(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    weight_decay: float = 0.0,
    top: int = 5,
    tolerance: float = 1e-3,
) -> Result:
    """Of `loss(model, batch) + weight_decay / 2 * |w|²`, over the trainable weights.

    Returns:
        The `top` `eigenvalues` of each batch, largest in magnitude first; `nep`, the share of all that is
        negative; and `ape`, the mean of the positive ones, or None.
    """
    model = working_copy(model)
    weights = list(trainable(model).values())
    found = []
    with backend.using("plain"), sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        for batch in batches:
            product = _hessian_product(loss(model, batch), weights, weight_decay)
            found.append(_lanczos(product, weights, top, tolerance))
            del product  # and with it this batch's graph, before the next is made
    pooled = [value for values in found for value in values]
    if not pooled:
        raise NotApplicable("There are no batches.")
    positive = [value for value in pooled if value > 0]
    return dict(
        eigenvalues=found,
        nep=fmean(value < 0 for value in pooled),
        ape=fmean(positive) if positive else None,
        weight_decay=weight_decay,
    )


def _hessian_product(loss: Tensor, weights: list[nn.Parameter], decay: float) -> Callable[[Tensor], Tensor]:
    if not loss.isfinite():
        raise NotApplicable("The model's loss is not finite.")
    gradients = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
    curved = [index for index, part in enumerate(gradients) if part is not None and part.requires_grad]
    sizes = [weight.numel() for weight in weights]

    def product(vector: Tensor) -> Tensor:
        result = decay * vector
        for weight, part in zip(weights, result.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        parts = vector.split(sizes)
        try:
            # Not autograd.grad, which would silently skip an operation that has no second derivative.
            torch.autograd.backward(
                [gradients[i] for i in curved],
                [parts[i].view_as(weights[i]) for i in curved],
                retain_graph=True,
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the first derivative ran, so the fault lies in the second
            raise NotApplicable(f"An operation of the model has no second derivative: {error}") from error
        return result

    return product


def _lanczos(
    product: Callable[[Tensor], Tensor], weights: list[nn.Parameter], top: int, tolerance: float
) -> list[float]:
    size, like = sum(weight.numel() for weight in weights), weights[0]
    # scipy's solver indexes its vectors with 32 bits.
    vectors = min(max(LANCZOS_VECTORS, 2 * top + 1), size, (2**31 - 1) // size)
    if vectors <= top:
        raise NotApplicable(f"scipy's Lanczos cannot find {top} eigenvalues among {size:,} weights.")
    progress = Progress(None, "Hessian product")

    def multiply(vector: np.ndarray) -> np.ndarray:
        result = product(torch.from_numpy(vector).to(like).flatten())
        if not result.isfinite().all():
            raise NotApplicable("The model's second derivatives are not finite.")
        progress.update()
        return result.cpu().numpy()

    start = torch.randn(size, dtype=like.dtype, generator=torch.Generator().manual_seed(0)).numpy()
    operator = LinearOperator((size, size), multiply, dtype=start.dtype)
    try:
        values = eigsh(
            operator, top, v0=start, ncv=vectors, maxiter=RESTARTS, tol=tolerance, return_eigenvectors=False
        )
    except ArpackError as error:
        raise NotApplicable(f"The eigenvalues were not found: {error}") from error
    return sorted(values.tolist(), key=abs, reverse=True)


def draw(results: Mapping[str, Result]) -> Figure:
    figure, (row,) = plotting.panels(results)
    for result, axes in zip(results.values(), row, strict=True):
        values = np.ravel(result["eigenvalues"])
        ape = "none" if result["ape"] is None else f"{result['ape']:.3g}"
        span = (min(values.min(), 0), max(values.max(), 0))
        axes.hist(values, bins=30, range=span, density=True, label=f"NEP {result['nep']:.2f}, APE {ape}")
        axes.axvline(0, color="k", linewidth=0.8)
        axes.set(xlabel="eigenvalue", ylabel="density")
        axes.legend(fontsize="small")
    return figure
