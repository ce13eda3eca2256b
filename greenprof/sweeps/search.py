"""A sweep's search space, and the strategies that choose which configuration to try next."""

import itertools
import math
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from greenprof._util.names import distinct
from greenprof.analysis.ranking import Goal
from greenprof.errors import ArgumentError, require, suggestion
from greenprof.results.sweep import Sweep, Trial, parameters_at

Position = tuple[int, ...]  # which value of each parameter

_MOST_VALUES = 100_000


_LARGEST_GRID = 100_000
_PLATEAU_GAIN, _PLATEAU_STEPS = 0.05, 2


class Space:
    """The checked values of each parameter. A configuration is a `Position` among them."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise ArgumentError('A space maps names to lists of values, as in {"batch_size": [1, 8, 32]}.')
        if taken := given.keys() & (Sweep.trials.fields.keys() - {"position", "metrics"}):
            raise ArgumentError(
                f"A parameter cannot be called {taken.pop()!r}, because the sweep's table has a column of that name."
            )
        self.values = {name: _distinct_values(name, values) for name, values in given.items()}
        self.labels = {name: _labels(values) for name, values in self.values.items()}
        self.sizes = [len(values) for values in self.values.values()]
        self.size = math.prod(self.sizes)

    def at(self, position: Sequence[int]) -> dict[str, object]:
        return parameters_at(self.values, position)

    def numbers(self, name: str) -> list[float] | None:
        """Gives a parameter's values if all of them are numbers."""
        found = [value for value in self.values[name] if isinstance(value, int | float) and not isinstance(value, bool)]
        return found if len(found) == len(self.values[name]) else None


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _distinct_values(name: str, given: object) -> list[object]:
    if isinstance(given, str | bytes | Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise ArgumentError(f"The values of {name!r} must be a list, not {given!r:.60}.")
    found: dict[object, object] = {}
    for count, value in enumerate(given):
        if count >= _MOST_VALUES:
            raise ArgumentError(f"{name!r} has more than {_MOST_VALUES:,} values.")
        value = value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
        found.setdefault((type(value), value) if _is_plain(value) else id(value), value)
    if not found:
        raise ArgumentError(f"{name!r} has no values.")
    return list(found.values())


def _labels(values: list[object]) -> list[object]:
    """Gives what is saved in place of each value. It holds no address, so it is the same in the next process."""
    others = [value for value in values if not _is_plain(value)]
    texts = (getattr(value, "__name__", None) or re.sub(r" at 0x\w+|\s*\n\s*", "", repr(value)) for value in others)
    labels = iter(distinct(str(text)[:80] for text in texts))
    return [value if _is_plain(value) else next(labels) for value in values]


class Strategy(Protocol):
    """Chooses up to `most` configurations. It works from the trials so far, so that any sweep can resume."""

    most: int

    def next(self, done: dict[Position, Trial], running: Collection[Position]) -> Position | None:
        """Gives the next configuration, or None if nothing more can be begun now."""


def choose_strategy(name: object, space: Space, goal: Goal, trials: int | None) -> Strategy:
    kinds: dict[str, Callable[[Space, Goal], Strategy]] = {"grid": _Grid, "doubling": _Doubling, "optuna": _Optuna}
    if not isinstance(name, str) or name not in kinds:
        raise ArgumentError(f"There is no strategy {name!r}. {suggestion(name, kinds)}")
    strategy = kinds[name](space, goal)
    strategy.most = min(space.size, trials) if trials else strategy.most
    if strategy.most > _LARGEST_GRID:
        raise ArgumentError(f'That is {strategy.most:,} trials. Use strategy="optuna", or set trials=.')
    return strategy


class _Grid:
    """Tries every combination in order."""

    def __init__(self, space: Space, goal: Goal) -> None:
        self.most, self._positions = space.size, itertools.product(*map(range, space.sizes))

    def next(self, done: dict[Position, Trial], running: Collection[Position]) -> Position | None:
        return _first_untried(self._positions, done, running)


class _Doubling:
    """Doubles one numeric parameter until that stops paying off, for each combination of the others."""

    def __init__(self, space: Space, goal: Goal) -> None:
        names = [name for name in space.values if min(space.numbers(name) or [0]) > 0]
        if not names:
            raise ArgumentError("Doubling needs a parameter whose values are numbers above zero.")
        name = max(
            names, key=lambda n: (len(space.values[n]) > 1, n == "batch_size", n == "concurrency", len(space.values[n]))
        )
        values, self._steps = space.numbers(name) or [], list[int]()
        for place in sorted(range(len(values)), key=values.__getitem__):
            if not self._steps or values[place] >= 2 * values[self._steps[-1]] or values[place] == max(values):
                self._steps.append(place)
        self._space, self._goal, self._axis = space, goal, list(space.values).index(name)
        self.most = space.size // len(values) * len(self._steps)

    def _series(self) -> Iterator[list[Position]]:
        axes = [range(1 if axis == self._axis else size) for axis, size in enumerate(self._space.sizes)]
        for start in itertools.product(*axes):
            yield [(*start[: self._axis], step, *start[self._axis + 1 :]) for step in self._steps]

    def next(self, done: dict[Position, Trial], running: Collection[Position]) -> Position | None:
        for series in self._series():
            tried = [done[position] for position in itertools.takewhile(done.__contains__, series)]
            if len(tried) < len(series) and series[len(tried)] not in running and not self._has_ended(tried):
                return series[len(tried)]
        return None

    def _has_ended(self, trials: list[Trial]) -> bool:
        costs = [cost for trial in trials if (cost := self._goal.cost(trial)) is not None]
        is_flat = len(costs) > _PLATEAU_STEPS and min(costs) > min(costs[:-_PLATEAU_STEPS]) - _PLATEAU_GAIN
        # With nothing feasible yet, go on for as long as the constraints come nearer.
        misses = [sum(self._goal.overshoots(trial)) for trial in trials if trial.status == "ok"]
        is_nearing = len(misses) > 1 and 0 < misses[-1] < misses[-2]
        return (is_flat and not is_nearing) or any(trial.out_of_memory for trial in trials)


class _Optuna:
    """Asks Optuna's TPE sampler, in a study that is rebuilt from the trials so far."""

    def __init__(self, space: Space, goal: Goal) -> None:
        self._optuna = require("optuna", "greenprof[sweep]")
        self.most, self._space, self._goal = min(space.size, max(25, min(200, space.size // 10))), space, goal
        kinds = self._optuna.distributions
        self._axes = {
            name: kinds.IntDistribution(0, size - 1)
            if space.numbers(name)
            else kinds.CategoricalDistribution(range(size))
            for name, size in zip(space.values, space.sizes, strict=True)
        }

    def next(self, done: dict[Position, Trial], running: Collection[Position]) -> Position | None:
        optuna, seed = self._optuna, len(done) + len(running)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=8))
            for position, trial in done.items():
                chosen = dict(zip(self._axes, position, strict=True))
                record = optuna.trial.create_trial(params=chosen, distributions=self._axes, value=self._loss(trial))
                study.add_trial(record)
            asked = (tuple(map(study.ask(self._axes).params.get, self._axes)) for _ in range(10))
            generator = random.Random(seed)  # for when it proposes only what has been tried
            drawn = (tuple(map(generator.randrange, self._space.sizes)) for _ in itertools.count())
            return _first_untried(itertools.chain(asked, drawn), done, running)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _loss(self, trial: Trial) -> float:
        """Scores a trial so that any feasible one beats any other, and a near miss beats a far one."""
        if (cost := self._goal.cost(trial)) is None:
            return 1e9
        return 1e4 + min(miss, 1e8) if (miss := sum(self._goal.overshoots(trial))) else cost


def _first_untried(positions: Iterable[Position], *tried: Collection[Position]) -> Position | None:
    return next((position for position in positions if not any(position in some for some in tried)), None)
