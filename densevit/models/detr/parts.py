"""Parts that a config describes, or that the caller has built already."""

from collections.abc import Mapping
from typing import Any

from mmengine.registry import Registry


def build_part(part: Any, registry: Registry) -> Any:
    return registry.build(dict(part)) if isinstance(part, Mapping) else part
