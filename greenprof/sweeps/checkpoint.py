"""A sweep's trials so far, kept in its checkpoint."""

import hashlib
import json
from typing import Any

from greenprof.errors import FileError
from greenprof.files import PathLike, as_path
from greenprof.results.loading import load
from greenprof.results.result import now
from greenprof.results.schema import Row
from greenprof.results.sweep import Sweep
from greenprof.sweeps import objective as goals
from greenprof.sweeps.space import Position, Space
from greenprof.system import nvidia as nvml
from greenprof.system.machine import describe_system

FINAL: Position = ()  # stands for the final round
_ATTEMPTS = 2


def _code_of(build: Any) -> str:
    def parts(code: Any) -> list[Any]:
        return [
            code.co_code,
            code.co_names,
            [parts(c) if hasattr(c, "co_code") else c for c in code.co_consts if not isinstance(c, frozenset)],
        ]

    return hashlib.sha256(repr(parts(build.__code__)).encode()).hexdigest()[:16] if hasattr(build, "__code__") else ""


class Ledger:
    def __init__(self, name: str, build: Any, space: Space, goal: goals.Goal, settings: Row, path: PathLike | None):
        self.done: dict[Position, Row] = {}
        self.attempts: dict[Position, int] = {}  # of what was begun and has not finished
        self.tied: list[list[int]] = []
        self.notes: list[str] = []
        self.is_complete = False
        self._space, self._goal, self._path = space, goal, None if path is None else as_path(path)
        self._head: Row = {
            "name": name,
            "created": now(),
            "space": space.labels,
            "objective": goal.weights,
            "constraints": [limit.text for limit in goal.limits],
            "strategy": settings["strategy"],
            "system": describe_system(nvml.visible_gpus()),
        }
        self._settings, self._code = settings, _code_of(build)
        if self._path and self._path.exists() and (self._path.is_dir() or self._path.stat().st_size):
            self._resume()
        self.save()  # a checkpoint that cannot be written shows before any trial

    def _resume(self) -> None:
        advice = "It was left as it is: give another path, or delete it."
        try:
            saved = load(self._path or "")
        except FileError as error:
            raise FileError(f"{error} {advice}") from error
        if not isinstance(saved, Sweep):
            raise FileError(f"{self._path} holds a {saved._kind}, not a sweep's checkpoint. {advice}")
        try:
            ours = {key: self._head[key] for key in ("space", "objective", "constraints")} | self._settings
            theirs = saved.to_dict() | saved.progress["settings"]
            if unlike := [key for key, value in ours.items() if json.dumps(value) != json.dumps(theirs.get(key))]:
                raise FileError(f"{self._path} is the checkpoint of another sweep: its {unlike[0]} differs. {advice}")
            self.attempts = {tuple(position): int(count) for position, count in saved.progress["unfinished"]}
            self.tied, self.notes = list(saved.progress["tied"]), list(map(str, saved.progress["notes"]))
            list(map(self._space.at, filter(None, self.attempts)))
        except (LookupError, TypeError, ValueError) as error:
            raise FileError(f"{self._path} is damaged. {advice}") from error
        self.done = {tuple(row["position"]): row for row in saved._rows("trials")}
        self.is_complete, self._head["created"] = saved.complete, saved.created
        if saved.progress.get("code") != self._code:
            self.notes.append(f"build has changed since {len(self.done)} of these trials were measured.")

    def is_hopeless(self, position: Position) -> bool:
        return self.attempts.get(position, 0) >= _ATTEMPTS

    def begin(self, position: Position) -> None:
        self.attempts[position] = self.attempts.get(position, 0) + 1
        self.save()

    def withdraw(self, position: Position) -> None:
        """An interrupt is not the trial's fault."""
        self.attempts[position] -= 1

    def finish(self, position: Position, row: Row) -> None:
        self.attempts.pop(position, None)
        self.done[position] = {"out_of_memory": False, "remeasured": False} | row | {"position": list(position)}
        self.save()

    def save(self) -> None:
        if self._path:
            self.result().save(self._path)

    def result(self) -> Sweep:
        rows, notes = goals.judged([self.done[position] for position in sorted(self.done)], self._goal, self.tied)
        progress = {"settings": self._settings, "code": self._code, "tied": self.tied, "notes": self.notes}
        progress["unfinished"] = [[list(position), count] for position, count in self.attempts.items()]
        sweep = Sweep._from(
            self._head
            | {"trials": rows, "notes": self.notes + notes, "complete": self.is_complete, "progress": progress}
        )
        sweep._values = self._space.values
        if not any(row["feasible"] for row in rows) and (near := goals.closest(rows, self._goal)):
            sweep.notes.insert(0, f"Nothing is feasible. The closest is {sweep._label(near)}. {near['reason']}")
        return sweep
