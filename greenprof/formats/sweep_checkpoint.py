"""Writes and reads a running sweep's checkpoint: a saved sweep on the first line, and then a line for each event.

{"format": "greenprof", "format_version": 2, "kind": "sweep", ...}
{"begun": [0, 2]}
{"trial": {"position": [0, 2], "status": "ok", ...}}
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from greenprof.analysis import ranking
from greenprof.analysis.ranking import Goal
from greenprof.errors import FileError, GreenprofError
from greenprof.results import loading
from greenprof.results.result import FORMAT_VERSION, contents_of, notes_of
from greenprof.results.sweep import UNCOUNTED, Sweep, Trial

_VERSION = 2


def first_line(sweep: Sweep) -> str:
    return _line(contents_of(sweep) | {"format_version": _VERSION})


def begun_line(position: Sequence[int]) -> str:
    return _line({"begun": list(position)})


def trial_line(trial: Trial) -> str:
    return _line({"trial": Sweep.trials.plain_rows([trial])[0]})


def _line(content: dict[str, Any]) -> str:
    return json.dumps(content, allow_nan=False) + "\n"


def read(text: str, source: str) -> Sweep | None:
    """Gives the sweep so far, or None if the text is in another format. A last line that was cut short is left out."""
    if not re.search(rf'"format_version"\s*:\s*{_VERSION}\b', text[:1000]):  # or any result would be parsed twice
        return None
    first, *lines = text.strip().split("\n")
    head = _parsed(first)
    expected = {"format": "greenprof", "kind": "sweep", "format_version": _VERSION}
    if not head or not expected.items() <= head.items():
        return None
    events = [_parsed(line) for line in lines if line.strip()]
    if events and events[-1] is None:
        events.pop()
    try:
        trials = {tuple(trial["position"]): trial for trial in head["trials"]}
        attempts = {tuple(position): count for position, count in head["progress"]["unfinished"]}
        for event in events:
            assert event is not None, "a line in the middle is not JSON"
            if "begun" in event:
                attempts[tuple(event["begun"])] = attempts.get(tuple(event["begun"]), 0) + 1
            else:
                trials[tuple(event["trial"]["position"])] = event["trial"]
                attempts.pop(tuple(event["trial"]["position"]), None)
        progress = head["progress"] | {"unfinished": [[list(position), count] for position, count in attempts.items()]}
        whole = head | {"format_version": FORMAT_VERSION, "progress": progress}
        sweep = loading.from_dict(whole | {"trials": [trials[position] for position in sorted(trials)]}, source)
        assert isinstance(sweep, Sweep)
        if sweep.records.spent:
            counted = {tuple(trial["position"]) for trial in head["trials"]}
            sweep.progress[UNCOUNTED] = [list(position) for position in sorted(trials.keys() - counted)]
        return _judged(sweep)
    except FileError:
        raise
    except (AssertionError, LookupError, TypeError, ValueError, GreenprofError) as error:
        raise FileError(f"{source} is damaged: it is not a whole checkpoint ({error}).") from error


def _parsed(line: str) -> dict[str, Any] | None:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def _judged(sweep: Sweep) -> Sweep:
    """Ranks the trials anew, since the lines hold only their figures."""
    goal = Goal(sweep.objective, sweep.constraints)
    trials = ranking.judged(sweep.records.trials, goal, sweep.progress["tied"])
    own = [note for note in notes_of(sweep) if note.text in sweep.progress["notes"]]
    notes = [*ranking.nothing_feasible(trials, goal, sweep.space), *own, *ranking.caveats(trials, goal)]
    return dataclasses.replace(
        sweep, notes=[], records=dataclasses.replace(sweep.records, trials=trials, note_details=notes)
    )
