"""`greenprof wizard` asks a few questions, and writes a suite file from the answers."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import typer

from greenprof._util.files import Destination, as_path, free_destination
from greenprof.cli.output import say
from greenprof.errors import ArgumentError, GreenprofError, suggestion
from greenprof.suites import output_folder, presets, suite_file
from greenprof.suites.backends import BACKENDS, RUNNABLE
from greenprof.suites.cases import FAMILY, PRECISIONS
from greenprof.suites.presets import PRESETS

Answer = TypeVar("Answer")


def write_suite() -> Path:
    chosen = _ask("Presets or operators, such as resnet_basic_block or matmul", "tiny_cnn", _among([*PRESETS, *FAMILY]))
    cases = [_case(name) for name in chosen if name in FAMILY]
    precisions = _ask(f"Precisions ({', '.join(PRECISIONS)})", "fp32, int8_sim", _among(PRECISIONS))
    backends = _ask(f"Backends ({', '.join(RUNNABLE)})", "cpu", _among(BACKENDS))
    runs = _ask("Timed runs", "5", _count)
    folder = _ask("Folder for the results", str(output_folder.usual()), _folder)
    target = _ask("Save the suite as", str(free_destination(Path("suite.yaml")).path), _destination)
    target.write(presets.text_of([n for n in chosen if n in PRESETS], cases, precisions, backends, runs, folder))
    return target.path


def _ask(question: str, default: str, read: Callable[[str], Answer]) -> Answer:
    """Asks until `read` accepts the answer."""
    while True:
        try:
            return read(typer.prompt(question, default))
        except GreenprofError as error:
            say(str(error), style="red")


def _among(known: Collection[str]) -> Callable[[str], list[str]]:
    """Makes a reader for a list of words, each of which must be known."""

    def read(text: str) -> list[str]:
        words = text.lower().replace(",", " ").split() or [""]
        for word in (word for word in words if word not in known):
            raise ArgumentError(f"There is no {word!r}. {suggestion(word, known)}")
        return words

    return read


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= 10**6:
        raise ArgumentError("Give a whole number from 1 to a million.")
    return int(text)


def _case(operator: str) -> dict[str, object]:
    def read(text: str) -> dict[str, object]:
        case = presets.case_of(operator, text)
        suite_file.parse(presets.text_of([], [case], ["fp32"], ["cpu"], 1, "."), "The suite", Path())
        return case

    meaning, usual = presets.usual_sizes(operator)
    return dict(_ask(f"Sizes for {operator} ({meaning})", usual, read))


def _destination(text: str) -> Destination:
    (destination := Destination(as_path(text))).check()
    return destination


def _folder(text: str) -> str:
    output_folder.check(as_path(text))
    return text
