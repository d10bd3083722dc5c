"""Gives a config the optimiser that a transformer backbone needs."""

from typing import Any

from mmengine import Config
from torch import nn

from densevit.configure.parts import as_list
from densevit.tasks import task_of

WARM_UP = dict(type="LinearLR", start_factor=1e-3, by_epoch=False, begin=0, end=500)
POSITION_NAMES = ("pos_embed", "cls_token", "register_tokens", "relative_bias", "relative_position")


def swap_optimiser(config: Config, backbone: nn.Module) -> list[str]:
    """Keeps a plain AdamW, replaces anything else, and returns the changes."""
    wrapper = config.get("optim_wrapper")
    if not wrapper or "optimizer" not in wrapper:
        return []
    changes = []
    if wrapper.optimizer.type != "AdamW" or "Decay" in wrapper.get("constructor", ""):
        changes += _use_adamw(config)
    return changes + _exempt_positions(wrapper, backbone)


def _use_adamw(config: Config) -> list[str]:
    wrapper, (rate, decay) = config.optim_wrapper, task_of(config).recipe.adamw
    old = wrapper.optimizer
    by_layer = " with rates by layer" if wrapper.pop("constructor", None) else ""
    wrapper.optimizer = dict(type="AdamW", lr=rate, weight_decay=decay)
    shares_weights = (wrapper.get("paramwise_cfg") or {}).get("bypass_duplicate")
    wrapper.paramwise_cfg = dict(norm_decay_mult=0.0, **{"bypass_duplicate": True} if shares_weights else {})
    changes = [
        f"Optimiser: {old.type} at lr {old.lr:g}{by_layer} -> AdamW at lr {rate:g} with weight decay "
        f"{decay:g}, none of it on norms. The old settings were made for the old backbone."
    ]

    schedule = as_list(config.get("param_scheduler"))
    for part in schedule:
        if floor := part.get("eta_min"):  # or the rate would rise towards it
            part["eta_min"] = float(f"{floor * rate / old.lr:.3g}")
            changes.append(
                f"{part['type']}.eta_min: {floor:g} -> {part['eta_min']:g}, in step with the rate."
            )
    if schedule and not any(_warms_up(part) for part in schedule):
        config.param_scheduler = [dict(WARM_UP), *schedule]
        changes.append(f"The learning rate now warms up over {WARM_UP['end']} steps.")
    return changes


def _warms_up(part: dict[str, Any]) -> bool:
    return any(name in str(part.get("type")) for name in ("Linear", "Constant", "Warmup", "OneCycle"))


def _exempt_positions(wrapper: dict[str, Any], backbone: nn.Module) -> list[str]:
    keys = dict((wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {})
    names = [f"backbone.{name}" for name, _ in backbone.named_parameters()]
    # A rule for a layer of the old backbone could match an unrelated layer of the new one.
    stale = [key for key in keys if key.startswith("backbone.") or "position_bias_table" in key]
    new = [key for key in POSITION_NAMES if key not in keys and any(key in name for name in names)]
    if not stale and not new:
        return []
    # Only the longest matching key applies, so these must repeat the backbone's own rate.
    keys |= {key: dict(keys.get("backbone", {}), decay_mult=0.0) for key in new}
    wrapper["paramwise_cfg"] = dict(
        wrapper.get("paramwise_cfg") or {},
        custom_keys={k: rule for k, rule in keys.items() if k not in stale},
    )
    return [
        *([f"Removed {len(stale)} optimiser rule(s) that named the old backbone's layers."] if stale else []),
        *([f"No weight decay on {', '.join(new)}."] if new else []),
    ]
