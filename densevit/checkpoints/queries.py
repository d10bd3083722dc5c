"""Keeps a detector's trained queries when their number changes."""

from collections.abc import Iterator

import torch
from torch import nn

from densevit.checkpoints.reading import State
from densevit.console import say


def keep_queries(model: nn.Module, given: State) -> State:
    """The tables of queries in `given` that differ in length, cut short or filled up from the model's own."""
    own, resized = model.state_dict(), {}
    for key in given.keys() & set(_tables(model)):
        new, trained = own[key], given[key]
        if new.shape != trained.shape and new[..., :1, :].shape == trained[..., :1, :].shape:
            kept, wanted = min(trained.shape[-2], new.shape[-2]), new.shape[-2]
            resized[key] = torch.cat([trained[..., :kept, :].to(new), new[..., kept:, :]], dim=-2)
    if resized:
        say(f"The file has another number of queries: {kept} of the model's {wanted} start trained.")
    return resized


def _tables(model: nn.Module) -> Iterator[str]:
    """A module names its own in `query_tables`, with a query in each row. mmdet's are known by name."""
    for name, part in model.named_modules():
        yield from (f"{name}.{table}" for table in getattr(part, "query_tables", ()))
        if name.endswith(("query_embedding", "query_embed", "query_feat")):
            yield f"{name}.weight"
