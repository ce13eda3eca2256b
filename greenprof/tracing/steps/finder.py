"""Gathers one thread's events into pieces of training, with the untrained work that comes between them.

Nothing is decided here. loops.py looks at many pieces at once, and asks how often each kind of work comes.
"""

import copy
import operator
from collections.abc import Hashable, Set

from greenprof.results.records.steps import StepKind
from greenprof.tracing.events import PhaseLog
from greenprof.tracing.phases import BACKWARD, DATA, FORWARD, OPTIMIZER
from greenprof.tracing.steps.loops import MARK, LoopCutter, Piece
from greenprof.tracing.steps.table import Amounts, Fetch, Moment, StepTable
from greenprof.tracing.steps.untrained import Call, Stretch, TimedCall

_MOST_WAITING = 128  # calls that a backward pass may yet turn out to use
_MOST_WAITING_WITH_GRAPH = 8192  # an unrolled recurrent cell is called many times before its backward pass
_MOST_STRETCHES = 4  # between two pieces
_COLUMNS = ((BACKWARD, 2), (DATA, 4), (FORWARD, 1), (OPTIMIZER, 3))  # in `Amounts`, in the phases' order of priority
_FLOPS, _COUNTED, _COMPILE = map(Amounts._fields.index, ("flops", "counted_calls", "compile_s"))
_SAMPLED = Amounts._fields.index("sampled_calls")
_GENERATE = Call("generate", True, None, None)


class StepFinder(PhaseLog):
    """Splits one thread's work into training, evaluation and generation steps, which go to `table`.

    The tracer reports each model call, backward pass, update and wait for data in time order.
    """

    def __init__(self, table: StepTable, started_at: float) -> None:
        super().__init__()
        self.last_marked_at = started_at
        self._phases = 0
        self._totals = list(Amounts(started_at))
        self._cutter = LoopCutter(table, self._now())
        self._opened: Moment | None = None  # when the first phase since the last event began
        self._new_fetch: Fetch | None = None  # since the last event
        self._fetch: Fetch | None = None
        self._waiting: list[TimedCall] = []
        self._most_waiting = _MOST_WAITING
        self._stretches: list[Stretch] = []  # since the last piece
        self._piece: Piece | None = None  # whose backward pass is running
        self._generated_to: Moment | None = None
        self._call_has_generated = False

    def begin(self, started_at: float) -> None:
        self._totals[0] = self.last_marked_at = started_at
        self._cutter.start = self._now()

    def phases_change(self, phases: int, at: float) -> None:
        self._advance(at)
        if phases and self._opened is None:
            self._opened = self._now()
        self._phases = phases

    def add_flops(self, flops: int, *, was_counted: bool) -> None:
        self._totals[_FLOPS] += flops
        self._totals[_COUNTED] += was_counted

    def sampling_slowed(self) -> None:
        self._totals[_SAMPLED] += 1

    def compiled(self, wall_s: float, at: float) -> None:
        """Moves time that has just passed out of its phase, since a compiler took it."""
        self._advance(at)
        self._totals[_COMPILE] += wall_s
        if column := next((column for phase, column in _COLUMNS if self._phases & phase), None):
            self._totals[column] -= wall_s

    def fetched(self, fetch: Fetch | None) -> None:
        """Notes that a DataLoader has given a batch. With None it had run out, and no call follows from that wait."""
        if fetch:
            self._fetch = self._new_fetch = fetch
        else:
            self._opened = None

    def call_ended(self, call: Call) -> None:
        if self._call_has_generated:  # its tokens stand for it
            self._call_has_generated, self._opened = False, None
            return
        self._waiting.append(self._timed(call, "eval", self._opened))
        if call.last_node is not None:
            self._most_waiting = _MOST_WAITING_WITH_GRAPH
        if len(self._waiting) > self._most_waiting:
            self._settle(len(self._waiting) - _MOST_WAITING // 4)
            is_plain = all(one.call == call and not one.fetch for one in self._waiting) and call.last_node is None
            self.repeating = call.model if is_plain and not self._totals[_COUNTED] else None
            self.is_training = not call.is_in_eval_mode

    def backward_begins(self, models: Set[Hashable], first_node: int | None, *, trains: bool) -> None:
        """Begins a piece. The pass reaches these models, and goes back as far as this autograd node."""
        self._take_in_repeats()
        is_reached = (first_node is not None and (one.call.last_node or -1) > first_node for one in self._waiting)
        self._settle(next((place for place, is_so in enumerate(is_reached) if is_so), len(self._waiting)))
        self._piece = piece = self._new_piece()
        piece.models, piece.trains = frozenset(models), trains

    def backward_ended(self) -> None:
        if piece := self._piece:
            self._piece, self._opened, piece.ended = None, None, self._now()
            self._waiting = []
            self._cutter.add(piece)

    def update_ended(self, optimizer: Hashable) -> None:
        """Ends a piece with an optimizer's step, or with `MARK`."""
        self._take_in_repeats()
        if optimizer is MARK or not self._cutter.can_extend or self._stretches:
            self._settle(len(self._waiting))
            self._cutter.add(self._new_piece())
        self._cutter.extend(self._now(), optimizer)
        self._waiting, self._opened = [], None

    def mark(self, at: float) -> None:
        """Ends a step where the user says so."""
        self._advance(at)
        self.update_ended(MARK)
        self.last_marked_at, self._generated_to = at, self._generated_to and self._now()

    def generation_begins(self, at: float) -> None:
        self._advance(at)
        self._settle(len(self._waiting))
        self._generated_to = self._now()

    def token_came(self, kind: StepKind, at: float, batch_size: int) -> None:
        """Adds a token, which takes the place of the calls since the one before."""
        self._advance(at)
        token = self._timed(_GENERATE._replace(batch_size=batch_size), kind, self._generated_to)
        self._waiting = [token]
        self._settle(1)
        self._generated_to, self._call_has_generated = token.ended, bool(self._phases & FORWARD)

    def close(self) -> None:
        self._take_in_repeats()
        self._settle(len(self._waiting))
        self._cutter.close(self._stretches)
        self._stretches = []

    def add_steps_so_far(self, table: StepTable) -> None:
        """Adds to another table what closing would add now. Another thread may call it, since it changes nothing."""
        self._cutter.copy_for(table).close(list(map(copy.copy, self._stretches[:])))

    def make_room_for_repeats(self) -> None:
        model = self.repeating
        self._take_in_repeats()
        self.repeating = model

    def _take_in_repeats(self) -> None:
        """Takes the calls that the tracer only logged. The last ones wait as any do, since a backward pass may come."""
        times, self.repeating, self.repeats = self.repeats, None, []
        under_way_since = times.pop() if len(times) % 2 else None
        calls, call = list(zip(times[0::2], times[1::2], strict=True)), self._waiting[-1].call if times else _GENERATE
        if early := calls[: -_MOST_WAITING // 4]:
            self._settle(len(self._waiting))
            starts, ends = zip(*early, strict=True)
            edges, forwards_s = [self._totals[0], *ends[:-1]], list(map(operator.sub, ends, starts))
            self._totals[0], self._totals[1] = ends[-1], self._totals[1] + sum(forwards_s)
            self._stretches[-1].add_plain(call, edges, list(map(operator.sub, ends, edges)), forwards_s, self._now())
        for start, end in calls[len(early) :]:
            self.phases_change(FORWARD, start)
            self.phases_change(0, end)
            self._waiting.append(self._timed(call, "eval", self._opened))
        if under_way_since is not None:
            self.phases_change(FORWARD, under_way_since)

    def _timed(self, call: Call, kind: StepKind, opened: Moment | None) -> TimedCall:
        now, fetch = self._now(), self._new_fetch
        self._opened = self._new_fetch = None
        return TimedCall(call, kind, opened or now, now, fetch)

    def _settle(self, count: int) -> None:
        """Takes the first waiting calls as ones that no backward pass uses."""
        for timed in self._waiting[:count]:
            stretches = self._stretches
            if not stretches or (stretches[-1].changes_mode(timed.call) and len(stretches) < _MOST_STRETCHES):
                stretches.append(Stretch(timed))
            stretches[-1].add(timed)
        del self._waiting[:count]

    def _new_piece(self) -> Piece:
        """Makes a piece of the waiting calls, and of the untrained work before them."""
        waiting, now = self._waiting, self._now()
        piece = Piece(self._stretches, waiting[0].opened if waiting else self._opened or now, now, self._fetch)
        piece.samples = next((one.call.batch_size for one in waiting if one.call.batch_size), 0)
        self._waiting, self._stretches, self._new_fetch, self._most_waiting = [], [], None, _MOST_WAITING
        return piece

    def _now(self) -> Moment:
        return Moment(*self._totals)

    def _advance(self, at: float) -> None:
        if self.repeating is not None:
            self._take_in_repeats()
        totals = self._totals
        if at <= totals[0]:
            return
        for phase, column in _COLUMNS if self._phases else ():
            if self._phases & phase:
                totals[column] += at - totals[0]
                break
        totals[0] = at
