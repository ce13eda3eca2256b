"""Cuts a loop at its updates, and asks of each kind of work how often it comes.

What comes with every update is part of the step, with or without gradients. What comes only now and then is a pause
between the steps: an evaluation, or the rollout before a round of updates. What comes before the first step is set-up.
"""

import copy
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from greenprof.results.records.steps import PauseKind, StepKind
from greenprof.tracing.steps.table import Fetch, Moment, StepTable
from greenprof.tracing.steps.untrained import CallKind, Stretch, repeat_sizes

MARK = object()  # stands for the optimizer where the user ended a step

_WINDOW, _OVERLAP = 2048, 128  # how many pieces are judged together, and how many of those are judged again
_MOST_CALLS = 40_000  # in a window, which holds them in memory
_MOST_FOLLOWERS = 8  # more updates than these, with none by the leading optimizer, are steps of their own
_AS_OFTEN = 0.75  # an optimizer with this share of another's updates may lead it
_MOST_ACTING = 4
_RARELY = 0.3  # work that this share of the steps lack does not come with every update
_MOST_SKIPPED = 2  # batches in a row whose backward pass was left out, as after a loss of NaN
_LONG_EVALUATION = 8  # calls, where there is no other step to compare with
_PLACES = 8  # in a step, that are told apart


@dataclass(eq=False)
class Piece:
    """Some calls, their backward pass, and the update that follows, if one does. `before` is the untrained work."""

    before: list[Stretch]
    opened: Moment
    ended: Moment
    fetch: Fetch | None  # the latest
    samples: int = 0
    models: frozenset[Hashable] = field(default_factory=frozenset)
    trains: bool = False  # whether its backward pass gives the gradients of weights
    optimizer: Hashable = None


Step = list[Piece]


class _Habit(NamedTuple):
    """The untrained calls that come at one place of every step, and the most that are still no pause."""

    usual: Counter[CallKind]
    most: Counter[CallKind]


class LoopCutter:
    """Turns one thread's pieces into the table's steps and pauses, a window of them at a time."""

    def __init__(self, table: StepTable, start: Moment) -> None:
        self.table, self.start = table, start
        self._pieces: list[Piece] = []
        self._cut_to: Moment | None = None  # the end of the last step
        self._steps_done = self._calls = 0
        self._trained: set[Hashable] = set()
        self._is_marked = False
        self._rollout_kinds: set[CallKind] = set()

    @property
    def can_extend(self) -> bool:
        """Whether the latest piece is still waiting for its update."""
        return bool(self._pieces) and self._pieces[-1].optimizer is None

    def add(self, piece: Piece) -> None:
        if len(self._pieces) >= _WINDOW or (self._calls > _MOST_CALLS and len(self._pieces) > _PLACES):
            self._cut(None)
            self._calls = 0
        self._calls += sum(stretch.size for stretch in piece.before)
        self._pieces.append(piece)
        self._trained |= piece.models if piece.trains else set()

    def extend(self, ended: Moment, optimizer: Hashable) -> None:
        """Ends the latest piece with an update."""
        self._pieces[-1].ended, self._pieces[-1].optimizer = ended, optimizer
        if optimizer is MARK and not self._is_marked:  # the user's steps replace those that were found inside them
            self._is_marked, self._cut_to, self._steps_done = True, self.start, 0
            self.table.keep_only_marked()

    def close(self, last: list[Stretch]) -> None:
        """Cuts all that is left. `last` is the untrained work after the last piece."""
        if self._pieces:
            self._cut(last)
        else:
            for stretch in last:
                stretch.keep_steps(self.table)

    def copy_for(self, table: StepTable) -> "LoopCutter":
        twin = copy.copy(self)
        twin.table = table
        twin._pieces = [replace(piece, before=list(map(copy.copy, piece.before))) for piece in self._pieces[:]]
        return twin

    def _cut(self, last: list[Stretch] | None) -> None:
        """Without `last` the loop goes on, and so the latest steps wait for the next window."""
        kind, steps = self._steps()
        habits = _habits_of(steps)
        rest = self._pieces[sum(map(len, steps)) :]
        if last is None:
            while len(rest) < min(_OVERLAP, len(self._pieces) // 4) and len(steps) > 1:
                rest[:0] = steps.pop()
        if steps and not self._steps_done:
            self._rollout_kinds = self._kinds_of_rollout(steps[0][0], habits.get(0), last or [])
        for step in steps:
            self._add_step(kind, step, habits)
        if last is None:
            self._pieces = rest if steps else [_joined(rest)]
            return
        self._pieces = []
        for place, stretches in enumerate([*(piece.before for piece in rest), last]):
            for stretch in stretches:
                if self._is_pause(stretch, habits.get(place) or _Habit(Counter(), Counter())):
                    self._add_pause(stretch, stretch.opened, stretch.ended)

    def _steps(self) -> tuple[StepKind, list[Step]]:
        """Groups the pieces into whole steps: by the user's marks, or the updates, or else the pattern of models."""
        pieces = self._pieces
        if self._is_marked:
            return "marked", list(_up_to_each(pieces, [piece.optimizer is MARK for piece in pieces]))
        if updates := list(_up_to_each(pieces, [piece.optimizer is not None for piece in pieces])):
            return "train", _by_leading_optimizer(updates)
        remaining = iter(pieces)
        steps = [list(itertools.islice(remaining, size)) for size in repeat_sizes([one.models for one in pieces])]
        return "train" if any(piece.trains for piece in pieces) else "eval", steps

    def _add_step(self, kind: StepKind, step: Step, habits: dict[int, _Habit]) -> None:
        since = self._cut_to
        paused: list[Moment] = []
        late_s = 0.0  # by which a pause before its first piece delayed the step
        for place, piece in enumerate(step):
            habit, opened = habits.get(min(place, _PLACES)), piece.opened
            pauses = [stretch for stretch in piece.before if self._is_pause(stretch, habit)]
            if pauses and pauses[-1] is piece.before[-1]:
                opened = (pauses[-1].give_back(habit.usual) if habit else None) or opened
            elif piece.before:
                opened = piece.before[piece.before.index(pauses[-1]) + 1 if pauses else 0].opened
            for stretch in pauses:
                start, end = stretch.opened, stretch.ended
                if self._is_rollout(stretch):  # the environment takes a step after its last call too
                    end = end._replace(wall_s=min(opened.wall_s, end.wall_s + _time_between_calls_s(stretch)))
                is_set_up = since is None and habit is not None and stretch.counts.keys() <= habit.usual.keys()
                self._add_pause(stretch, start, end, "setup" if is_set_up else None)
                paused += [end.since(start)] if since else []
                late_s += paused[-1].wall_s if since and not place else 0.0
            since = since or opened
        assert since is not None
        amounts = step[-1].ended.since(since)
        for pause in paused:
            amounts = amounts.since(pause)
        first_update = next((place for place, piece in enumerate(step) if piece.optimizer is not None), len(step))
        updates = sum(piece.optimizer is not None for piece in step)
        samples = _samples_in(step[: first_update + 1])
        amounts = amounts._replace(samples=samples, updates=updates)
        self.table.add(kind, since.wall_s + late_s, amounts, step[-1].fetch)
        self._cut_to, self._steps_done = step[-1].ended, self._steps_done + 1

    def _add_pause(self, stretch: Stretch, start: Moment, end: Moment, kind: PauseKind | None = None) -> None:
        kind = kind or ("rollout" if self._is_rollout(stretch) else "evaluation")
        if kind == "evaluation":
            stretch.keep_steps(self.table)
        elif kind == "rollout":
            self.table.add("rollout", start.wall_s, end.since(start))
        self.table.add_pause(kind, self._steps_done, start.wall_s, end.since(start))

    def _is_pause(self, stretch: Stretch, habit: _Habit | None) -> bool:
        if not self._trained and self._is_marked:  # calls are all that such steps are made of
            return False
        if _has_own_batches(stretch):
            return True
        if habit is None:
            is_evaluation = any(kind.is_in_eval_mode and kind.model in self._trained for kind in stretch.counts)
            return is_evaluation or max(stretch.counts.values()) >= _LONG_EVALUATION
        return any(
            count > max(habit.most[kind], _MOST_SKIPPED * (kind.has_graph and not kind.is_in_eval_mode))
            for kind, count in stretch.counts.items()
        )

    def _is_rollout(self, stretch: Stretch) -> bool:
        return not stretch.fetches and not self._rollout_kinds.isdisjoint(stretch.counts)

    def _kinds_of_rollout(self, first: Piece, habit: _Habit | None, last: list[Stretch]) -> set[CallKind]:
        """Gives the calls that make a rollout. One comes before the first update, and none comes after the last.

        So may an evaluation, but that only calls a model in eval mode, on batches that are as large as training's.
        """
        if not first.before or not self._is_pause(stretch := first.before[-1], habit):
            return set()
        kinds = stretch.counts.keys() - (habit.usual.keys() if habit else set())
        amounts = stretch.ended.since(stretch.opened)
        is_in_train_mode = any(not kind.is_in_eval_mode and kind.model in self._trained for kind in kinds)
        is_unlike_evaluation = (
            (is_in_train_mode and amounts.forward_s < 0.9 * amounts.wall_s)
            or any(kind.model == "generate" for kind in kinds)
            or ((stretch.batch_size or 1) == 1 and amounts.forward_s < amounts.wall_s / 2)
            or (stretch.batch_size or first.samples) < first.samples
        )
        comes_last = any(one.counts[kind] >= stretch.counts[kind] for one in last for kind in kinds)
        return kinds if is_unlike_evaluation and not comes_last else set()


def _up_to_each(pieces: Sequence[Piece], is_last: Sequence[bool]) -> Iterator[Step]:
    """Cuts the pieces after each one that is a last. Any that follow the final cut are left out."""
    ends = [place + 1 for place, is_so in enumerate(is_last) if is_so]
    return (list(pieces[start:end]) for start, end in itertools.pairwise([0, *ends]))


def _by_leading_optimizer(updates: list[Step]) -> list[Step]:
    """Makes a step of each update of the leading optimizer, with the other optimizers' updates that follow it."""
    optimizers = [pieces[-1].optimizer for pieces in updates]
    leaders = _leaders_among(optimizers)
    steps: list[Step] = []
    for leads, group in itertools.groupby(updates, lambda pieces: pieces[-1].optimizer in leaders):
        alike = list(group)
        if leads or len(alike) > _MOST_FOLLOWERS:
            steps += alike
        elif steps:
            steps[-1] = steps[-1] + [piece for pieces in alike for piece in pieces]
        else:
            steps.append([piece for pieces in alike for piece in pieces])
    return steps


def _leaders_among(optimizers: list[Hashable]) -> set[Hashable]:
    """Of optimizers that take turns, the one that steps most often leads, or else the one that stepped first."""
    counts = Counter(optimizers)
    lasts = {optimizer: place for place, optimizer in enumerate(optimizers)}
    firsts = {optimizer: place for place, optimizer in reversed(list(enumerate(optimizers)))}
    repeated = [optimizer for optimizer, count in counts.items() if count > 1]

    def follows(one: Hashable, other: Hashable) -> bool:
        takes_turns = firsts[other] < lasts[one] and firsts[one] < lasts[other]
        is_earlier = firsts[other] < firsts[one] and counts[other] >= _AS_OFTEN * counts[one]
        return takes_turns and (is_earlier or counts[one] < _AS_OFTEN * counts[other])

    return {one for one in repeated if not any(follows(one, other) for other in repeated)}


def _habits_of(steps: list[Step]) -> dict[int, _Habit]:
    """Finds the untrained calls that come before the first piece of every step, before the second, and so on."""
    seen: dict[int, list[Counter[CallKind]]] = defaultdict(list)
    for step in steps:
        for place, piece in enumerate(step):
            counts = [stretch.counts for stretch in piece.before if not _has_own_batches(stretch)]
            seen[min(place, _PLACES)].append(counts[0] if len(counts) == 1 else sum(counts, _NO_CALLS))
    habits = {}
    for place, gaps in seen.items():
        usual, most = Counter[CallKind](), Counter[CallKind]()
        for kind in {kind for gap in gaps for kind in gap}:
            ordered = sorted(gap[kind] for gap in gaps)
            if count := ordered[int(_RARELY * len(ordered))]:
                is_fixed = 2 * ordered.count(count) >= len(ordered)  # or else it varies, as episodes do
                usual[kind], most[kind] = count, count * (2 if is_fixed else 10)
            elif ordered[-1] <= _MOST_ACTING and ordered[int(0.8 * len(ordered))] and len(gaps) >= 10:
                most[kind] = ordered[-1]  # a few calls in many of the steps, as an agent's that often acts at random
        if len(gaps) > 1:
            habits[place] = _Habit(usual, most)
    return habits


_NO_CALLS = Counter[CallKind]()


def _time_between_calls_s(stretch: Stretch) -> float:
    amounts = stretch.ended.since(stretch.opened)
    return (amounts.wall_s - amounts.forward_s) / max(1, max(stretch.counts.values()) - 1)


def _has_own_batches(stretch: Stretch) -> bool:
    """Whether it goes through a DataLoader of its own, which makes it an evaluation however often it comes."""
    return stretch.fetches > 1 + _MOST_SKIPPED


def _samples_in(pieces: Sequence[Piece]) -> int:
    """Gives the batch size of a step, over all of its accumulated batches."""
    if not (samples := sum(piece.samples for piece in pieces if piece.trains) or pieces[0].samples):
        return next((stretch.batch_size or 0 for piece in pieces for stretch in piece.before), 0)
    return samples


def _joined(pieces: list[Piece]) -> Piece:
    """Makes one piece of very many that no update has ended yet."""
    first, last = pieces[0], pieces[-1]
    samples, trains = sum(map(operator.attrgetter("samples"), pieces)), any(piece.trains for piece in pieces)
    return Piece(first.before, first.opened, last.ended, last.fetch, samples, last.models, trains)
