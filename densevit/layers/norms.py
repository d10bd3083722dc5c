"""Reads the `norm_cfg` of a model whose norms are all LayerNorm."""

from collections.abc import Mapping
from typing import Any

from densevit.errors import UserError


def layer_norm_eps(norm_cfg: Mapping[str, Any] | None, default: float) -> float:
    """The eps that `norm_cfg` sets, or else `default`."""
    options = {"type": "LN", "requires_grad": True, **(norm_cfg or {})}
    eps = options.pop("eps", default)
    if options != {"type": "LN", "requires_grad": True}:
        raise UserError(
            f"norm_cfg={norm_cfg} does not suit a backbone made of LayerNorms. "
            "Leave it out, or give dict(type='LN', eps=...)."
        )
    return eps
