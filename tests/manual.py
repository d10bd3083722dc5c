"""Reads the README and docs/, for the tests that hold them to the code."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What may stand before a command: variables, and the programs that launch it.
_COMMAND = re.compile(
    r"(?:\$ )?(?:\w+=\S+ )*(?:srun (?:--\S+ )*|torchrun .*-m |python (?:-m )?)?"
    r"(densevit |tools/\w+\.(?:py|sh) )(.*)"
)


def blocks(page, *languages):
    return [code for language, code in _FENCE.findall(page.read_text("utf-8")) if language in languages]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def command_lines(page):
    """The arguments of `densevit` for each command in the page's shell blocks."""
    lines = "".join(blocks(page, "", "sh", "console")).replace("\\\n", "").splitlines()
    return [arguments(*found.groups()) for line in lines if (found := _COMMAND.fullmatch(line))]


def mentions(page):
    """The same for commands within sentences, which may be parts of one."""
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page)))
    return [arguments(*found.groups()) for span in spans if (found := _COMMAND.fullmatch(span))]


def arguments(program, rest):
    words = shlex.split(rest, comments=True)
    if program == "densevit ":
        return words
    script = ROOT / program.strip()
    assert script.is_file(), f"there is no {program}"
    command = script.stem.removeprefix("dist_")
    if script.suffix == ".sh":
        assert words.pop(1 if command == "train" else 2).isdecimal(), "the number of GPUs is misplaced"
    return [command, *words]


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
