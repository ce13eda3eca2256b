"""Keeps a sweep's trials so far, and the file from which the sweep can resume."""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import CodeType

from greenprof._util.files import PathLike, as_path, write_atomically
from greenprof.analysis import ranking
from greenprof.analysis.ranking import Goal
from greenprof.errors import FileError
from greenprof.formats import sweep_checkpoint
from greenprof.formats.load import load
from greenprof.results.records.notes import UNCODED, Note, info, warning
from greenprof.results.records.spending import Spending
from greenprof.results.result import notes_of, now
from greenprof.results.sweep import Sweep, SweepRecords, Trial
from greenprof.sweeps.search import Position, Space
from greenprof.system.machine import describe_system
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import is_module
from greenprof.totals.spending import of_trials, spendings_of

FINAL: Position = ()  # stands for the final round
_ATTEMPTS = 2
_LEFT_ALONE = "It was left as it is. Give another path, or delete it."


class Checkpoint:
    """The state of a sweep. With a path, it resumes from that file, and adds each trial to it."""

    def __init__(
        self, name: str, build: object, space: Space, goal: Goal, settings: Mapping[str, object], path: PathLike | None
    ) -> None:
        self.done: dict[Position, Trial] = {}
        self.attempts: dict[Position, int] = {}  # of what was begun and has not finished
        self.tied: list[list[int]] = []
        self.notes: list[Note] = []
        self.spent: list[Spending] = []
        self.is_complete = False
        self._on_resuming: list[Note] = []  # it is about this call alone, so it is not among the notes that resume
        self._resumed: set[Position] = set()
        self._name, self._space, self._goal, self._settings = name, space, goal, dict(settings)
        self._created, self._system, self._code = now(), describe_system(), _code_digest(build)
        self._models = _model_digest(build)
        self._file: _AppendOnlyFile | None = None
        self._path = None if path is None else as_path(path)
        if self._path and self._path.exists() and (self._path.is_dir() or self._path.stat().st_size):
            self._resume(self._path)
        if self.is_complete:
            self._path = None  # there is nothing to add, and the file may be read-only
        if self._path:  # a checkpoint that cannot be written shows before any trial
            self._file = _AppendOnlyFile(self._path, self.result())
            self._path = self._path.absolute()  # a trial may change the working folder

    def has_crashed_twice(self, position: Position) -> bool:
        return self.attempts.get(position, 0) >= _ATTEMPTS

    def begin(self, position: Position) -> None:
        """Records that a trial has begun, so that one which kills the process is not tried for ever."""
        self.attempts[position] = self.attempts.get(position, 0) + 1
        if self._file:
            self._file.append(sweep_checkpoint.begun_line(position), settles=False)

    def withdraw(self, position: Position) -> None:
        """Takes back an attempt that was interrupted, since that is not the trial's fault."""
        if self.attempts.get(position):  # it may have come before `begin`
            self.attempts[position] -= 1

    def finish(self, position: Position, trial: Trial) -> None:
        self.attempts.pop(position, None)
        self.done[position] = dataclasses.replace(trial, position=list(position))
        if self._file:
            self._file.append(sweep_checkpoint.trial_line(self.done[position]), settles=True)

    def spent_elsewhere(self) -> list[Spending]:
        """Gives the cost of the new trials on a cluster's other machines, which this one's sensors did not see."""
        new = [trial for position, trial in self.done.items() if position not in self._resumed]
        here = self._system.get("host")
        return of_trials(self._name, [trial for trial in new if (trial.machine or "").partition(" (")[0] != here])

    def close(self) -> None:
        """Replaces the file with an ordinary saved sweep. If that fails, the lines so far stay."""
        file, self._file = self._file, None
        if file and self._path:
            file.forget_unsettled()  # the process has not died
            file.close()
            self.result().save(self._path)

    def result(self) -> Sweep:
        goal, space = self._goal, self._space
        trials = ranking.judged([self.done[position] for position in sorted(self.done)], goal, self.tied)
        notes = [*ranking.nothing_feasible(trials, goal, space.labels), *self.notes, *ranking.caveats(trials, goal)]
        notes += self._on_resuming
        progress = {
            "settings": self._settings,
            "code": self._code,
            "models": self._models,
            "tied": list(self.tied),
            "notes": [note.text for note in self.notes],
            "unfinished": [[list(position), count] for position, count in self.attempts.items()],
        }
        return Sweep(
            name=self._name,
            created=self._created,
            space=space.labels,
            objective=goal.weights,
            constraints=[limit.text for limit in goal.limits],
            strategy=str(self._settings["strategy"]),
            complete=self.is_complete,
            progress=progress,
            system=self._system,
            records=SweepRecords(trials=trials, values=space.values, note_details=notes, spent=list(self.spent)),
        )

    def _resume(self, path: Path) -> None:
        try:
            saved = load(path)
        except FileError as error:
            raise FileError(f"{error} {_LEFT_ALONE}") from error
        if not isinstance(saved, Sweep):
            raise FileError(f"{path} holds a {saved.kind}, not a sweep's checkpoint. {_LEFT_ALONE}")
        try:
            if different := _first_difference(self.result(), saved):
                raise FileError(f"{path} is the checkpoint of another sweep: its {different} differs. {_LEFT_ALONE}")
            self.attempts = {tuple(position): int(count) for position, count in saved.progress["unfinished"]}
            for position in filter(None, self.attempts):
                self._space.at(position)  # checks that it lies in the space
            coded = {note.text: note for note in notes_of(saved)}
            self.notes = [coded.get(text) or warning(UNCODED, str(text)) for text in saved.progress["notes"]]
            self.tied = list(saved.progress["tied"])
        except (LookupError, TypeError, ValueError) as error:
            raise FileError(f"{path} is damaged. {_LEFT_ALONE}") from error
        self.done = {tuple(trial.position): trial for trial in saved.records.trials}
        again = [position for position, trial in self.done.items() if trial.raised]
        for position in again:
            del self.done[position]
            self.attempts[position] = 0
        self.spent, self._resumed = spendings_of(saved), set(self.done)
        self.is_complete, self._created = saved.complete and not again, saved.created
        self._on_resuming = [_note_on_resuming(len(self.done), len(again), is_complete=self.is_complete)]
        if saved.progress.get("code") != self._code:
            text = f"The code of build has changed since {len(self.done)} of these trials were measured."
            self.notes.append(warning("build_changed", text))


def _note_on_resuming(reused: int, retried: int, *, is_complete: bool) -> Note:
    if is_complete:
        text = f"Nothing ran: all {reused:,} trials come from the checkpoint. To measure them again, delete that file."
        return warning("trials_reused", text)
    text = f"Trials reused from the checkpoint: {reused:,}."
    return info("sweep_resumed", text + f" Trials that had raised, and were tried again: {retried:,}." * bool(retried))


def _first_difference(ours: Sweep, theirs: Sweep) -> str | None:
    """Names the first argument in which two sweeps differ."""

    def asked(sweep: Sweep) -> dict[str, object]:
        head = {"space": sweep.space, "objective": sweep.objective, "constraints": sweep.constraints}
        return head | sweep.progress["settings"]

    saved, models = asked(theirs), [sweep.progress.get("models") for sweep in (ours, theirs)]
    if all(models) and models[0] != models[1]:  # version 0.1 did not record them
        return "model or input"
    return next((key for key, value in asked(ours).items() if json.dumps(value) != json.dumps(saved.get(key))), None)


class _AppendOnlyFile:
    """A running sweep's file. It grows by lines, so that each trial costs the same however many came before."""

    def __init__(self, path: Path, so_far: Sweep) -> None:
        write_atomically(path, sweep_checkpoint.first_line(so_far))
        self._path = path
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}.") from error
        self._settled_size = os.fstat(self._file).st_size

    def append(self, line: str, *, settles: bool) -> None:
        """Writes a line to disk. One that says that a trial has begun is unsettled until a trial ends."""
        try:
            content = line.encode()
            while content:
                content = content[os.write(self._file, content) :]
            os.fsync(self._file)
            self._settled_size = os.fstat(self._file).st_size if settles else self._settled_size
        except OSError as error:
            self.forget_unsettled()
            raise FileError(f"Cannot write {self._path}: {error.strerror}.") from error

    def forget_unsettled(self) -> None:
        """Cuts off the trials that have not ended, which would look like crashes. This works on a full disk too."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._file, self._settled_size)

    def close(self) -> None:
        os.close(self._file)


def _code_digest(function: object) -> str:
    """Hashes a function's bytecode, to tell whether it has been edited."""

    def parts(code: CodeType) -> list[object]:
        constants = [constant for constant in code.co_consts if not isinstance(constant, frozenset)]
        return [code.co_code, code.co_names, [parts(c) if isinstance(c, CodeType) else c for c in constants]]

    code = getattr(function, "__code__", None)
    return _digest(parts(code)) if code else ""


def _model_digest(build: object) -> str:
    """Hashes the structure of a (model, inputs) pair, or of the modules that a build function refers to."""
    if isinstance(build, tuple):
        model, inputs = build
        return _digest([_described(model), list(map(_described, nested.leaves(inputs, nested.is_array_or_leaf)))])
    modules = [_described(value) for value in _referred_to(build) if is_module(value)]
    return _digest(modules) if modules else ""


def _described(value: object) -> object:
    if is_module(value):
        shapes = [tuple(weight.shape) for weight in value.parameters() if "Uninitialized" not in type(weight).__name__]
        return [type(module).__name__ for module in value.modules()], shapes
    if nested.is_array(value):
        return tuple(value.shape), str(value.dtype)  # type: ignore[attr-defined]
    if isinstance(value, str | os.PathLike) and str(value).lower().endswith(".onnx") and Path(value).is_file():
        return Path(value).name, Path(value).stat().st_size
    if isinstance(value, functools.partial):
        return _described(value.func), [_described(one) for one in (*value.args, *value.keywords.values())]
    if callable(value):
        return _code_digest(value), [_described(one) for one in _referred_to(value) if is_module(one)]
    return value if isinstance(value, bool | int | float) else type(value).__name__


def _referred_to(function: object) -> list[object]:
    """Gives the globals, the closure's values and the bound arguments that a function uses."""
    if isinstance(function, functools.partial):
        return [*_referred_to(function.func), *function.args, *function.keywords.values()]
    code = getattr(function, "__code__", None)
    instructions = dis.get_instructions(code) if code else ()
    names = dict.fromkeys(one.argval for one in instructions if one.opname == "LOAD_GLOBAL")
    found = [getattr(function, "__self__", None), *map(getattr(function, "__globals__", {}).get, names)]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # its variable has no value yet
            found.append(cell.cell_contents)
    return found


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
