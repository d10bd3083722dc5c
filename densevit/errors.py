"""The exception for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 12


class UserError(Exception):
    """Names the cause and the remedy. The command line prints it with no traceback."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with the nearest ones."""
    choices = list(choices)
    wanted = str(name).lower()
    lowered = {choice.lower(): choice for choice in choices}
    containing = sorted((choice for choice in lowered if wanted in choice), key=len)
    if nearest := [lowered[match] for match in get_close_matches(wanted, lowered) or containing[:3]]:
        hint = f"Did you mean {' or '.join(nearest)}?"
    elif len(choices) <= _MOST_LISTED:
        hint = f"Choose from: {', '.join(choices)}."
    else:
        hint = f"There are {len(choices)}, such as {', '.join(sorted(choices, key=len)[:4])}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote within a message."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def require_count(key: str, value: object) -> int:
    """`value` as an int, for a config's key that counts something."""
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise UserError(f"{key} must be a whole number of 1 or more, not {value!r}.")
    return int(value)
