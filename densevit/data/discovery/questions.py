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
        """With a whole command for each option. `given` holds the flags that the user gave."""
        lines = [f"{self.problem} Run the command for the one that you mean."]
        for description, chosen in self.options[:_MOST_SHOWN]:
            words = list(command)
            for key, value in {**given, **chosen}.items():
                values = (
                    [*map(str, value)] if isinstance(value, list | tuple) else [str(value)] if value else []
                )
                flag = f"--{key.replace('_', '-')}"
                words += [flag, *(f"./{v}" if v.startswith("-") else v for v in values)] if values else []
            lines += ["", f"  {printable(description)}", f"    {shlex.join(words)}"]
        if (rest := len(self.options) - _MOST_SHOWN) > 0:
            lines += ["", f"  There are {rest:,} more. Point --data-root at the folder of one data set."]
        return "\n".join(lines)
