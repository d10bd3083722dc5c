"""The exception for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Names the cause and the remedy. The command line prints it with no traceback."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with the nearest ones."""
    choices = list(choices)
    nearest = get_close_matches(str(name), choices)
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")
