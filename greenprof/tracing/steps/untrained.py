"""Model calls and tokens that no backward pass uses, and how they are cut into steps of their own."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from greenprof.results.records.steps import StepKind
from greenprof.tracing.steps.table import Fetch, Moment, StepTable

_LONGEST_PATTERN = 32
_MOST_KEPT = 256  # calls of a stretch, before the earlier ones become rows


class Call(NamedTuple):
    """An outermost call of a model."""

    model: Hashable
    is_in_eval_mode: bool
    last_node: int | None  # of the autograd graph that it recorded, if it recorded one
    batch_size: int | None


class CallKind(NamedTuple):
    """What is alike in the calls that one line of a loop makes."""

    model: Hashable
    is_in_eval_mode: bool
    has_graph: bool


class TimedCall(NamedTuple):
    """A call or a token, with its times."""

    call: Call
    step_kind: StepKind
    opened: Moment  # when the work for it began, which may be a wait for its data
    ended: Moment
    fetch: Fetch | None  # of a batch since the call before

    @property
    def kind(self) -> CallKind:
        return CallKind(self.call.model, self.call.is_in_eval_mode, self.call.last_node is not None)


class Stretch:
    """Untrained calls in a row, in which no model changes its mode: an evaluation, a rollout or a teacher's call.

    Its steps are kept aside until it is known which of those it is.
    """

    def __init__(self, first: TimedCall) -> None:
        self.opened, self.ended, self.batch_size = first.opened, first.ended, first.call.batch_size
        self.counts: Counter[CallKind] = Counter()  # a generation counts once
        self.fetches = self.size = 0  # the second counts calls and tokens
        self._calls: list[TimedCall] = []
        self._cut_to: Moment | None = None
        self._aside: StepTable | None = None

    def changes_mode(self, call: Call) -> bool:
        return any(kind.model == call.model and kind.is_in_eval_mode != call.is_in_eval_mode for kind in self.counts)

    def add(self, timed: TimedCall) -> None:
        self._calls.append(timed)
        self.counts[timed.kind] += timed.step_kind != "decode"
        self.size += 1
        self.fetches += timed.fetch is not None
        self.ended = timed.ended
        if len(self._calls) > _MOST_KEPT:
            self._make_rows(self._steps_aside(), keep=_LONGEST_PATTERN)

    def add_plain(
        self, call: Call, starts: list[float], walls_s: list[float], forwards_s: list[float], ended: Moment
    ) -> None:
        """Adds many calls of one model, each of which is a step."""
        self._make_rows(self._steps_aside())
        self._steps_aside().add_plain_calls(starts, walls_s, forwards_s, call.batch_size or 0)
        self.counts[CallKind(call.model, call.is_in_eval_mode, False)] += len(starts)
        self.size += len(starts)
        self.ended = self._cut_to = ended

    def give_back(self, usual: Counter[CallKind]) -> Moment | None:
        """Drops the last calls, as far as they are those that every step makes. Gives when the first of them began."""
        left, opened = usual.copy(), None
        while self._calls and left[(last := self._calls[-1]).kind] > 0:
            left[last.kind] -= last.step_kind != "decode"
            opened = self._calls.pop().opened
        self.ended = self._calls[-1].ended if self._calls else self._cut_to or self.opened
        return opened

    def keep_steps(self, table: StepTable) -> None:
        """Puts its steps into the run's table."""
        self._make_rows(self._aside or table)
        if self._aside:
            table.absorb(self._aside)

    def __copy__(self) -> "Stretch":
        twin = object.__new__(Stretch)
        own = {"counts": self.counts.copy(), "_calls": self._calls.copy(), "_aside": self._aside and self._aside.copy()}
        vars(twin).update(vars(self) | own)
        return twin

    def _steps_aside(self) -> StepTable:
        self._aside = self._aside or StepTable()
        return self._aside

    def _make_rows(self, table: StepTable, keep: int = 0) -> None:
        """Makes steps of all the calls, apart from at least `keep` at the end."""
        start = 0
        for size in _step_sizes(self._calls):
            if start + size > len(self._calls) - keep and (start or not keep):
                break
            calls, start = self._calls[start : start + size], start + size
            first, last = calls[0], calls[-1]
            since = self._cut_to if self._cut_to and first.step_kind == "eval" else first.opened
            amounts = last.ended.since(since)
            table.add(first.step_kind, since.wall_s, amounts._replace(samples=first.call.batch_size or 0), first.fetch)
            if any(one.call.last_node for one in calls):
                table.note_unused_graph(amounts.forward_s)
            self._cut_to = last.ended
        del self._calls[:start]


def _step_sizes(calls: Sequence[TimedCall]) -> list[int]:
    """Counts the calls of each step, which ends at a token, at the next batch, or where the pattern repeats."""
    sizes: list[int] = []
    for is_token, group in itertools.groupby(calls, lambda one: one.step_kind != "eval"):
        alike = list(group)
        fetching = [place for place, one in enumerate(alike) if one.fetch]
        if is_token:
            sizes += [1] * len(alike)
        elif len(fetching) > 1:
            sizes += repeat_sizes([one.call.model for one in alike[: fetching[0]]])
            sizes += [end - start for start, end in itertools.pairwise([*fetching, len(alike)])]
        else:
            sizes += repeat_sizes([one.call.model for one in alike])
    return sizes


def repeat_sizes(items: Sequence[Hashable]) -> list[int]:
    """Cuts a sequence where its pattern repeats, and gives the length of each part.

    From each place, the pattern that goes on for longest wins. Items in no pattern form a part until one comes again.
    """
    sizes: list[int] = []
    start, loose = 0, list[Hashable]()
    while start < len(items):
        runs = {size: _length_of_run(items, start, size) for size in range(1, _LONGEST_PATTERN + 1)}
        size = max(runs, key=runs.__getitem__)
        if loose and (runs[size] or items[start] in loose):
            sizes.append(len(loose))
            loose = []
        if runs[size]:
            sizes += [size] * (runs[size] // size)
            start += runs[size] // size * size
        else:
            loose.append(items[start])
            start += 1
    return sizes + [len(loose)] * bool(loose)


def _length_of_run(items: Sequence[Hashable], start: int, size: int) -> int:
    """Gives how many items from `start` on follow a pattern of this size, or 0 if it does not come twice."""
    end = start + size
    while end < len(items) and items[end] == items[end - size]:
        end += 1
    return end - start if end - start >= 2 * size else 0
