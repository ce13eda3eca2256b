"""Parses the arguments of `%%greenprofile`, `%greenprofile` and `%greenreport`."""

import argparse
import keyword
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from IPython.core.error import UsageError

from greenprof.profiling.instruments import ProfileOptions

_FLAGS = (
    "[-o VARIABLE] [--memory] [--exact] [--no-layers] [--no-energy] [--ops] [--roofline] [--items N] [--idle] "
    "[--autosave PATH] [--quiet]"
)
USAGE = f"%%greenprofile [NAME] {_FLAGS}\n       %greenprofile {_FLAGS} STATEMENT"
_LEADING_FLAGS = re.compile(
    r"(?:\s*(?:(?:-o|--items|--autosave)[\s=]+(?:\"[^\"]*\"|'[^']*'|\S+)|--[a-z][\w=-]*|-[a-z](?=\s+\w))(?=\s|$))*"
)


@dataclass(frozen=True)
class Flags:
    """Holds the parsed arguments of one `greenprofile` magic."""

    name: str | None
    variable: str | None
    is_quiet: bool
    options: ProfileOptions


class _Parser(argparse.ArgumentParser):
    """Raises IPython's usage error where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Nothing was run.\nusage: {str(self.usage).replace('%%', '%')}")


_parser = _Parser(usage=USAGE.replace("%", "%%"), add_help=False, allow_abbrev=False)
_parser.add_argument("name", nargs="*")
_parser.add_argument("-o", dest="variable")
_parser.add_argument("--items", type=float)
_parser.add_argument("--autosave")
for _switch in ("--memory", "--exact", "--no-layers", "--no-energy", "--ops", "--roofline", "--idle", "--quiet"):
    _parser.add_argument(_switch, action="store_true")


def parse(line: str) -> Flags:
    """Parses the arguments of a `greenprofile` magic, and refuses those that contradict each other."""
    given = _parser.parse_intermixed_args(_words(line))
    if given.variable is not None and (not given.variable.isidentifier() or keyword.iskeyword(given.variable)):
        _parser.error(f"-o needs a variable's name, not {given.variable!r}")
    if given.idle and given.no_energy:
        _parser.error("--idle measures energy, so it cannot go with --no-energy")
    if given.exact and given.no_layers:
        _parser.error("--exact times layers, so it cannot go with --no-layers")
    if given.roofline and given.no_layers:
        _parser.error("--roofline follows the calls of models, so it cannot go with --no-layers")
    if given.memory and given.no_layers:
        _parser.error("--memory gives tensors to layers, so it cannot go with --no-layers")
    if given.items is not None and not 0 < given.items < math.inf:
        _parser.error(f"--items needs a number above zero, not {given.items:g}")
    name = " ".join(map(_unquoted, given.name))
    options = ProfileOptions(
        layers="exact" if given.exact else not given.no_layers,
        energy=not given.no_energy,
        ops=given.ops,
        idle=given.idle,
        items=given.items,
        roofline=given.roofline,
        memory=given.memory,
        autosave=_unquoted(given.autosave) if given.autosave else None,
    )
    return Flags(name or None, given.variable, given.quiet, options)


def split_statement(line: str) -> tuple[str, str]:
    """Gives the flags of a line magic, and the statement that follows them."""
    match = _LEADING_FLAGS.match(line)
    end = match.end() if match else 0
    parse(line[:end])
    if not line[end:].strip():
        _parser.error("There is no statement to profile")
    return line[:end], line[end:].strip()


def parse_report(line: str) -> tuple[Path | None, Path | None]:
    """Gives the report's path and the notebook's, where they are given."""
    parser = _Parser(usage="%%greenreport [FILE.html] [--notebook PATH]", add_help=False)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--html", "-o")
    parser.add_argument("--notebook")
    given = parser.parse_args(_words(line))
    target, notebook = (
        text and Path(_unquoted(text)).expanduser() for text in (given.file or given.html, given.notebook)
    )
    if target and target.suffix.lower() == ".ipynb":
        parser.error("The report would overwrite a notebook")
    return target, notebook


def _words(line: str) -> list[str]:
    # Not POSIX rules: an apostrophe, a backslash or a # inside a name is part of the name.
    try:
        words = shlex.split(line, posix=False)
    except ValueError as error:
        _parser.error(str(error))
    return words[: words.index("#")] if "#" in words else words


def _unquoted(word: str) -> str:
    return word[1:-1] if word[0] in "\"'" else word
