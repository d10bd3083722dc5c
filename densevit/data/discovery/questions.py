"""What `init` asks where the data has more than one reading."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from densevit.console import printable
from densevit.errors import UserError

_MOST_SHOWN = 12


class Question(UserError):
    """Each option is a description, and the arguments of `init` that choose it."""

    def __init__(self, problem: str, options: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        self.problem, self.options = problem, options
        super().__init__(self.asked([], {}))

    def asked(self, command: Sequence[str], given: Mapping[str, Any]) -> str:
        """With a whole command for each option. `given` holds the arguments of the user's call."""
        lines = [f"{self.problem} Run the command for the one that you mean."]
        for description, chosen in self.options[:_MOST_SHOWN]:
            flags = [word for flag in {**given, **chosen}.items() for word in _words(*flag)]
            lines += ["", f"  {printable(description)}", f"    {shlex.join([*command, *flags])}"]
        if (rest := len(self.options) - _MOST_SHOWN) > 0:
            lines += ["", f"  There are {rest:,} more. Point --data-root at the folder of one data set."]
        return "\n".join(lines)


def _words(key: str, value: Any) -> list[str]:
    """An argument of the API as the command line has it. A default has no words."""
    if not value or (value == "auto" and key in ("device", "precision", "compile", "backend")):
        return []
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    values = map(str, value if isinstance(value, list | tuple) else [] if value is True else [value])
    return [f"--{key.replace('_', '-')}", *(f"./{v}" if v.startswith("-") else v for v in values)]
