"""Cuts one thread's work into steps.

A training step ends with an optimizer's step. A model's call waits until a backward pass shows whether it was part
of one, and otherwise it is evaluation. Each token that `generate` makes takes the calls since the one before.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Set
from typing import Generic, NamedTuple, TypeVar

from greenprof.results.records.steps import StepKind
from greenprof.tracing.events import PhaseLog
from greenprof.tracing.phases import BACKWARD, DATA, FORWARD, OPTIMIZER
from greenprof.tracing.steps.table import Amounts, StepTable

Moment = Amounts  # the running totals
_LONG_EVALUATION = 8  # rounds of calls in a row are evaluation, whichever model they are of
_MOST_SKIPPED = 2  # batches in a row whose backward pass was left out, as after a loss of NaN
_MOST_WAITING = 64
_MOST_WAITING_WITH_GRAPH = 8192  # an unrolled recurrent cell is called many times before its backward pass
_COLUMNS = ((BACKWARD, 2), (DATA, 4), (FORWARD, 1), (OPTIMIZER, 3))  # in `Amounts`, in the phases' order of priority


class EndedModelCall(NamedTuple):
    """An outermost call."""

    model: Hashable
    is_in_eval_mode: bool
    last_node: int | None  # of the autograd graph that it recorded, if it recorded one


class _Waiting(NamedTuple):
    call: EndedModelCall
    opened: Moment  # when the work for it began, which may be a wait for its data
    ended: Moment


class _Piece(NamedTuple):
    """Training up to one optimizer's step."""

    start: float
    amounts: list[float]
    optimizer: Callable[[], object]  # a weak reference


class StepFinder(PhaseLog):
    """Splits one thread's work into training, evaluation and generation steps, from events in time order."""

    def __init__(self, table: StepTable, started_at: float) -> None:
        super().__init__()
        self.phases = 0
        self.evaluations_with_graph, self.evaluation_with_graph_s = 0, 0.0
        self._table = table
        self._totals = list(Amounts(started_at))
        self._last_mark = self._now()
        self._trained: set[Hashable] = set()
        self._call_has_generated = False
        self._begin_afresh()

    def begin(self, started_at: float) -> None:
        self._totals[0] = started_at
        self._last_mark = self._now()

    @property
    def last_marked_at(self) -> float:
        return self._last_mark.wall_s

    @property
    def has_open_training(self) -> bool:
        """Whether a backward pass has run since the last optimizer's step."""
        return self._training is not None

    def _begin_afresh(self) -> None:
        self._opened: Moment | None = None  # when the first phase since the last event began
        self._waiting: list[_Waiting] = []
        self._most_waiting = _MOST_WAITING
        self._is_evaluating = False  # whether the waiting calls go on from ones that were evaluation
        self._evaluated_to: Moment | None = None
        self._trained_to: Moment | None = None
        self._training: tuple[float, list[float]] | None = None  # the start and the amounts since an optimizer's step
        self._pieces: Cycles[_Piece] = Cycles()
        self._generated_to: Moment | None = None

    def phases_change(self, phases: int, at: float) -> None:
        self._advance(at)
        if phases and self._opened is None:
            self._opened = self._now()
        self.phases = phases

    def add_flops(self, flops: int, *, was_counted: bool) -> None:
        self._totals[-2] += flops
        self._totals[-1] += was_counted

    def call_ended(self, call: EndedModelCall) -> None:
        if self._call_has_generated:  # its tokens were the steps
            self._call_has_generated, self._opened = False, None
            return
        now = self._now()
        self._waiting.append(_Waiting(call, self._opened or now, now))
        self._opened = None
        if call.last_node is not None:
            self._most_waiting = _MOST_WAITING_WITH_GRAPH
        if len(self._waiting) > self._most_waiting:
            *ended, last = _rounds(self._waiting)
            self._add_evaluation(ended)
            self._waiting, self._is_evaluating = last, True
            if len(last) == 1 and ended and len(ended[-1]) == 1 and call.last_node is None and not self._totals[-1]:
                self.repeating = call.model

    def make_room_for_repeats(self) -> None:
        model = self.repeating
        self._take_in_repeats()
        self.repeating = model

    def _take_in_repeats(self) -> None:
        """The last of them waits as any call does, since a loss or a metric may belong with it."""
        times, self.repeating, self.repeats = self.repeats, None, []
        under_way_since = times.pop() if len(times) % 2 else None
        if times:
            *starts, last_start = times[0::2]
            *ends, last_end = times[1::2]
            call = self._waiting[-1].call
            self._add_evaluation([self._waiting])
            self._waiting = []
            self._add_plain_calls(starts, ends)
            self.phases_change(FORWARD, last_start)
            self.phases_change(0, last_end)
            self.call_ended(call)
        if under_way_since is not None:
            self.phases_change(FORWARD, under_way_since)

    def _add_plain_calls(self, starts: list[float], ends: list[float]) -> None:
        if ends:
            edges, forwards_s = [self._totals[0], *ends[:-1]], list(map(operator.sub, ends, starts))
            self._table.add_plain_calls(edges, list(map(operator.sub, ends, edges)), forwards_s)
            self._totals[0], self._totals[1] = ends[-1], self._totals[1] + sum(forwards_s)
            self._evaluated_to = self._now()

    def backward_begins(self, models: Set[Hashable], first_node: int | None) -> None:
        """The pass reaches these models, and goes back as far as this node."""
        self._take_in_repeats()
        self._trained |= models
        waiting = self._waiting
        is_reached = (first_node is not None and (one.call.last_node or -1) > first_node for one in waiting)
        reached = next((place for place, is_so in enumerate(is_reached) if is_so), len(waiting))
        rounds = _rounds(waiting[:reached])
        evaluated = rounds[: self._count_evaluations(rounds, models)]
        self._add_evaluation(evaluated)
        rest = waiting[sum(map(len, evaluated)) :]
        now = self._now()
        since = self._trained_to or (rest[0].opened if rest else self._opened or now)
        start, amounts = self._training or (since.wall_s, list(Amounts()))
        self._training = start, list(map(operator.add, amounts, map(operator.sub, now, since)))
        self._trained_to, self._evaluated_to = now, None
        self._stop_waiting()

    def backward_ended(self) -> None:
        self.backward_begins(frozenset(), None)

    def optimizer_ended(self, optimizer: Callable[[], object], key: int) -> None:
        self.backward_ended()
        assert self._training is not None
        first = next(iter(self._pieces.open.values()), None)
        ended = self._pieces.close() if first and first.optimizer() is None else []  # it cannot come again
        self._add_training(ended + self._pieces.add(key, _Piece(*self._training, optimizer)))
        self._training = None

    def generation_begins(self, at: float) -> None:
        self._advance(at)
        self._add_waiting_as_evaluation()
        self._generated_to = self._now()

    def token_came(self, kind: StepKind, at: float) -> None:
        self._advance(at)
        now = self._now()
        if since := self._generated_to:
            self._table.add(kind, since.wall_s, list(map(operator.sub, now, since)))
        self._generated_to, self._trained_to, self._evaluated_to = now, None, None
        self._call_has_generated = bool(self.phases & FORWARD)
        self._stop_waiting()

    def mark(self, at: float) -> None:
        """The user's steps take the place of those that were found inside them."""
        self._advance(at)
        now, generated_to = self._now(), self._generated_to
        self._table.add("marked", self._last_mark.wall_s, list(map(operator.sub, now, self._last_mark)))
        self._table.keep_only_marked()
        self._last_mark = now
        self._begin_afresh()
        self._generated_to = generated_to and now

    def close(self) -> None:
        self._take_in_repeats()
        self._add_waiting_as_evaluation()
        self._add_training(self._pieces.close())

    def _now(self) -> Moment:
        return Moment(*self._totals)

    def _advance(self, at: float) -> None:
        if self.repeating is not None:
            self._take_in_repeats()
        totals = self._totals
        if at <= totals[0]:
            return
        for phase, column in _COLUMNS if self.phases else ():
            if self.phases & phase:
                totals[column] += at - totals[0]
                break
        totals[0] = at

    def _stop_waiting(self) -> None:
        self._waiting, self._opened = [], None
        self._most_waiting, self._is_evaluating = _MOST_WAITING, False

    def _count_evaluations(self, rounds: list[list[_Waiting]], training_now: Set[Hashable]) -> int:
        """Of the rounds of calls just before a piece of training. The rest belong to it, as a teacher's call does."""

        def evaluates(call: EndedModelCall) -> bool:
            is_between_steps = self._training is None and call.model in training_now
            return is_between_steps or (call.is_in_eval_mode and call.model in self._trained)

        calls = [one.call for calls in rounds for one in calls if one.call.model in training_now]
        is_like_training = calls and all(call.last_node and not call.is_in_eval_mode for call in calls)
        if is_like_training and len(rounds) <= _MOST_SKIPPED and not self._is_evaluating:
            return 0
        for count in range(len(rounds), 0, -1):
            if any(evaluates(one.call) for one in rounds[count - 1]):
                return count
        return len(rounds) if self._is_evaluating or len(rounds) >= _LONG_EVALUATION else 0

    def _add_waiting_as_evaluation(self) -> None:
        """Apart from the forward pass of a training step that was cut short."""
        rounds = _rounds(self._waiting)
        last = [one.call for one in rounds[-1]] if rounds else []
        if any(call.last_node and not call.is_in_eval_mode and call.model in self._trained for call in last):
            rounds.pop()
        self._add_evaluation(rounds)
        self._stop_waiting()

    def _add_evaluation(self, rounds: list[list[_Waiting]]) -> None:
        for calls in rounds:
            since, ended = self._evaluated_to or calls[0].opened, calls[-1].ended
            self._table.add("eval", since.wall_s, list(map(operator.sub, ended, since)))
            self._evaluated_to, self._trained_to = ended, None
            if any(one.call.last_node for one in calls):
                self.evaluations_with_graph += 1
                self.evaluation_with_graph_s += ended.forward_s - since.forward_s

    def _add_training(self, rounds: list[list[_Piece]]) -> None:
        for pieces in rounds:
            amounts = [sum(column) for column in zip(*(piece.amounts for piece in pieces), strict=True)]
            self._table.add("train", pieces[0].start, amounts)


def _rounds(waiting: list[_Waiting]) -> list[list[_Waiting]]:
    cycles: Cycles[_Waiting] = Cycles()
    rounds = [calls for one in waiting for calls in cycles.add(one.call.model, one)]
    for last in cycles.close():
        # A model that the round before did not call begins something new.
        usual = {one.call.model for one in (rounds[-1] if rounds else last)}
        place = next((place for place, one in enumerate(last) if place and one.call.model not in usual), len(last))
        rounds += filter(None, [last[:place], last[place:]])
    return rounds


# Groups things that take turns, such as a GAN's two optimizers or a model and its loss, into one round each.

Item = TypeVar("Item")


class Cycles(Generic[Item]):
    """A round is over when one of its members comes again."""

    def __init__(self) -> None:
        self.open: dict[Hashable, Item] = {}

    def add(self, member: Hashable, item: Item) -> list[list[Item]]:
        """Gives the rounds that this ends."""
        if member not in self.open:
            self.open[member] = item
            return []
        place, items = list(self.open).index(member), list(self.open.values())
        self.open = {member: item}
        # What came before the member was the end of another loop.
        return [items[:place], items[place:]] if place else [items]

    def close(self) -> list[list[Item]]:
        items, self.open = list(self.open.values()), {}
        return [items] if items else []
