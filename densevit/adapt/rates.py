"""What learns faster than the rest: the layers that start new, and the classes that are rare."""

from mmengine import Config

from densevit.adapt.wishes import recipe_of
from densevit.checkpoints.published import name_of
from densevit.configure.overrides import dicts_in, is_pretrained
from densevit.tasks.base import Split

NEW_LAYERS = 10.0
MOST_WEIGHT = 3.0  # more would make a rare class win wherever it is merely possible


def weigh_classes(config: Config, split: Split, changes: list[str]) -> None:
    pixels, power = split.survey.amounts, recipe_of(config).balance
    losses = [part for part in dicts_in(config.model) if part.get("type") == "CrossEntropyLoss"]
    if power and pixels and losses and not any(loss.get("class_weight") for loss in losses):
        shares = (max(pixels.values()) / max(pixels[label], 1) for label in range(len(split.dataset.classes)))
        weights = [round(min(share**power, MOST_WEIGHT), 2) for share in shares]
        for loss in losses:
            loss["class_weight"] = weights.copy()
        changes.append(f"A pixel of a rare class counts up to {max(weights):g} times in the loss.")


def raise_new_rates(config: Config, changes: list[str]) -> None:
    """A config that sets rates by layer, or starts from a whole model, knows better.

    A shipped config's published model does not count, since training goes on without it if it cannot be had.
    """
    wrapper, model = config.optim_wrapper, config.model
    rules = (wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    parts = [name for name in model if name.endswith(("neck", "_head")) and model[name]]
    if (
        parts
        and is_pretrained((model.get("backbone") or {}).get("init_cfg"))
        and (not config.get("load_from") or name_of(config.load_from))
        and wrapper.get("optimizer", {}).get("type") in ("Adam", "AdamW")
        and not wrapper.get("constructor")
        and all(rule.get("lr_mult", 1) == 1 for rule in rules.values())
    ):
        rules = dict(rules, **{name: dict(lr_mult=NEW_LAYERS) for name in parts})
        wrapper["paramwise_cfg"] = dict(wrapper.get("paramwise_cfg") or {}, custom_keys=rules)
        changes.append(f"The layers on the backbone ({', '.join(parts)}) get {NEW_LAYERS:g} times its rate.")
