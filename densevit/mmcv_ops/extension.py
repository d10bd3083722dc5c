"""The functions of `mmcv._ext`, by name."""

from collections.abc import Callable
from typing import Any, NoReturn

from densevit.errors import UserError

SUPPLIED: dict[str, Callable[..., Any]] = {}


def operation(name: str) -> Callable[..., Any]:
    """Our version of an extension function. mmcv looks all of them up on import, so others fail on use."""
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise UserError(
            f"This model needs mmcv's compiled operation {name}, which densevit does not supply. Install "
            "a compiled mmcv (conda-forge has one) and add densevit to it with `pip install --no-deps`."
        )

    return SUPPLIED.get(name, missing)
