"""A sweep's trials so far, and the file from which it resumes."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from greenprof._util.files import PathLike, as_path
from greenprof.analysis import ranking_ranking
from greenprof.analysis.ranking import Goal
from greenprof.errors import FileError
from greenprof.formats import sweep_checkpoint
from greenprof.formats.load import load
from greenprof.results.records.notes import UNCODED, Note, warning
from greenprof.results.records.spending import Spending
from greenprof.results.result import notes_of, now
from greenprof.results.sweep import Sweep, SweepRecords, Trial
from greenprof.sweeps import identity
from greenprof.sweeps.checkpoint_file import CheckpointFile
from greenprof.sweeps.space import Position, Space
from greenprof.system.machine import describe_system
from greenprof.totals.spending import of_trials, spendings_of

FINAL: Position = ()  # stands for the final round
_ATTEMPTS = 2
_LEFT_ALONE = "It was left as it is. Give another path, or delete it."


class Checkpoint:
    """Without a path, it only keeps the trials in memory."""

    def __init__(
        self, name: str, build: object, space: Space, goal: Goal, settings: Mapping[str, object], path: PathLike | None
    ) -> None:
        self.done: dict[Position, Trial] = {}
        self.attempts: dict[Position, int] = {}  # of what was begun and has not finished
        self.tied: list[list[int]] = []
        self.notes: list[Note] = []
        self.spent: list[Spending] = []
        self.is_complete = False
        self._resumed: set[Position] = set()
        self._name, self._space, self._goal, self._settings = name, space, goal, dict(settings)
        self._created, self._system, self._code = now(), describe_system(), identity.of_code(build)
        self._models = identity.of_models(build)
        self._file: CheckpointFile | None = None
        self._path = None if path is None else as_path(path)
        if self._path and self._path.exists() and (self._path.is_dir() or self._path.stat().st_size):
            self._resume(self._path)
        if self.is_complete:
            self._path = None  # there is nothing to add, and the file may be read-only
        if self._path:  # a checkpoint that cannot be written shows before any trial
            self._file = CheckpointFile(self._path, self.result())
            self._path = self._path.absolute()  # a trial may change the working folder

    def is_hopeless(self, position: Position) -> bool:
        return self.attempts.get(position, 0) >= _ATTEMPTS

    def begin(self, position: Position) -> None:
        self.attempts[position] = self.attempts.get(position, 0) + 1
        if self._file:
            self._file.append(sweep_checkpoint.begun_line(position), settles=False)

    def withdraw(self, position: Position) -> None:
        """An interrupt is not the trial's fault."""
        if self.attempts.get(position):  # it may have come before `begin`
            self.attempts[position] -= 1

    def finish(self, position: Position, trial: Trial) -> None:
        self.attempts.pop(position, None)
        self.done[position] = dataclasses.replace(trial, position=list(position))
        if self._file:
            self._file.append(sweep_checkpoint.trial_line(self.done[position]), settles=True)

    def spent_elsewhere(self) -> list[Spending]:
        """The new trials on a cluster's other machines, which this one's sensors did not see."""
        new = [trial for position, trial in self.done.items() if position not in self._resumed]
        here = self._system.get("host")
        return of_trials(self._name, [trial for trial in new if (trial.machine or "").partition(" (")[0] != here])

    def close(self) -> None:
        """Leaves an ordinary saved sweep. If that fails, the lines so far stay."""
        file, self._file = self._file, None
        if file and self._path:
            file.forget_unsettled()  # the process has not died
            file.close()
            self.result().save(self._path)

    def result(self) -> Sweep:
        goal, space = self._goal, self._space
        trials = ranking_ranking.judged([self.done[position] for position in sorted(self.done)], goal, self.tied)
        notes = [
            *ranking_ranking.nothing_feasible(trials, goal, space.labels),
            *self.notes,
            *ranking_ranking.caveats(trials, goal),
        ]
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
        self.spent, self._resumed = spendings_of(saved), set(self.done)
        self.is_complete, self._created = saved.complete, saved.created
        if saved.progress.get("code") != self._code:
            text = f"The code of build has changed since {len(self.done)} of these trials were measured."
            self.notes.append(warning("build_changed", text))


def _first_difference(ours: Sweep, theirs: Sweep) -> str | None:
    def asked(sweep: Sweep) -> dict[str, object]:
        head = {"space": sweep.space, "objective": sweep.objective, "constraints": sweep.constraints}
        return head | sweep.progress["settings"]

    saved, models = asked(theirs), [sweep.progress.get("models") for sweep in (ours, theirs)]
    if all(models) and models[0] != models[1]:  # version 0.1 did not record them
        return "model or input"
    return next((key for key, value in asked(ours).items() if json.dumps(value) != json.dumps(saved.get(key))), None)
