"""Charges time and memory growth to the lines of a cell or a block, from the stack sampler's samples."""

import ast
import bisect
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType

from greenprof._util.clocks import Clock
from greenprof._util.stacks import Call, call_of, find_frame, locals_of, stack_of
from greenprof.results.records.layers import LineRow
from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import devices
from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.stacks.source import Source

_MOST_LINES = 1000
_GROWING_BYTES_PER_S = 300e6
_NOISE_BYTES = 1 << 20  # the allocator moves this much on its own
_TOLERANCE = 0.1  # of a statement's own growth
_LARGE_BYTES = 4 << 20


class LineTimes:
    """Charges time and memory growth to the lines of a block. With a GPU, a line gets the time of its queued work."""

    def __init__(self, source: Source, read_rss: Callable[[], int | None], clock: Clock, gpu: GpuTimeline) -> None:
        self._now, self._rss_reader, self._gpu = clock.now, read_rss, gpu
        self._has_memory = True
        self._source: Source | None = source
        self._frame = source.frame  # the one that last ran the block's lines
        self.file = source.filename
        self._text = dict(enumerate(source.lines, source.first))
        self._owner = threading.get_ident()
        self._times_s: dict[int, float] = defaultdict(float)
        self._line = next((number for number, text in self._text.items() if text.strip()), source.first)
        self._line_before_gpu_work = self._line
        self._lock = threading.RLock()
        self.is_growing = self._has_gpu = False  # the first is true while a statement fills memory
        self._memory = LineMemory(source.statements(), self._read_rss())
        self._read_at = self._credited_to = self._now()

    def begin(self, now: float) -> None:
        self._read_at = self._credited_to = now

    def call_in(self, stack: Sequence[Call]) -> Call | None:
        """Picks the call that runs the block's lines."""
        return source.call_in(stack) if (source := self._source) else None

    def follow(self, call: Call | None, waiting: list[FrameType]) -> None:
        """Finds the frame of the call that now runs the block's lines. It may be one of the `waiting` coroutines'."""
        with self._lock:
            if self._source and self._source.frame is None and (call is None or call[2] != id(self._frame)):
                self._frame = find_frame(call, waiting + stack_of(self._owner)) if call else None

    def add_sample(self, call: Call | None, taken_at: float, changed_at: float, reading_s: float = 0.0) -> None:
        """Charges the time and the growth since the last sample. The line of `call` has it from `changed_at` on.

        Reading memory is the costliest part, so within one statement it is done only once in `reading_s`.
        """
        with self._lock:
            if self._source is None or taken_at < self._read_at:  # the call is that of a statement which has ended
                return
            line_before = self._line_of(self._frame) or self._line
            sampled = call[1] if call and call[1] in self._text else line_before
            is_due = taken_at - self._read_at >= reading_s or self._memory.has_left_statement(line_before)
            repeating = self._add_reading(line_before) if is_due else None
            self._credit(self._line, changed_at)
            self._credit(repeating or sampled, self._now())
            self._line = sampled

    def _add_reading(self, line_before: int) -> int | None:
        """Reads memory. Gives the line of a statement such as `[0] * n`, if that explains the growth."""
        # The work may go on while memory is read, so the reading lies somewhere between two lines.
        rss_bytes, frame = self._read_rss(), self._frame
        # A block that is being left, or is suspended, may have run any of its lines since the last sample.
        line = self._line_of(frame) or max(self._text, default=self._line)
        now, growth = self._now(), self._memory.growth_since_last(rss_bytes)
        is_large = growth > _LARGE_BYTES
        repeating = self._memory.explain_by_repetition(frame, line, rss_bytes) if frame and is_large else None
        self._memory.read_between(line_before, line, rss_bytes)
        is_fast = growth > max(1 << 19, _GROWING_BYTES_PER_S * (now - self._read_at))
        self.is_growing, self._read_at = is_fast and not self._memory.is_in_loop(), now
        return repeating

    def statement_begins(self, line: int) -> None:
        """Notes that a cell's next top-level statement begins, which makes the statements' totals exact."""
        with self._lock:
            if self._source is not None:
                self._credit_with_gpu(self._line, self._gpu.mark_all())
                self._memory.read_before(line, self._read_rss())
                self._line, self._read_at = line, self._now()

    def gpu_work(self, mark: Mark, begins: bool) -> None:
        """Notes that a forward pass or another phase begins or ends, so that its GPU time goes to the calling line."""
        with self._lock:
            if self._source is None:
                return
            self._credit_with_gpu(self._line, mark)
            if begins:
                self._line_before_gpu_work = self._line
                call = self.call_in(list(map(call_of, stack_of(self._owner))))
                self._line = call[1] if call and call[1] in self._text else self._line
            else:
                self._line = self._line_before_gpu_work

    def end(self, now: float) -> None:
        with self._lock:
            if self._source is not None:
                self._source = self._frame = None  # frames keep their variables alive
                self._credit(self._line, now)
                self._memory.read_before(None, self._read_rss())
                self._has_gpu = bool(devices.cuda_devices_in_use())
                self._rss_reader = int  # it refers back to the window

    def _read_rss(self) -> int:
        """Reads resident memory. After one reading has failed, no line's growth is known."""
        rss_bytes = self._rss_reader()
        self._has_memory &= rss_bytes is not None
        return rss_bytes or 0

    def _line_of(self, frame: FrameType | None) -> int | None:
        line = frame.f_lineno if frame else None
        return line if line in self._text or not self._text else None

    def _credit(self, line: int, until: float) -> None:
        """Gives a line the time up to `until`, once the GPU's earlier marks have been read."""
        self._gpu.then(functools.partial(self._advance, line, until))

    def _credit_with_gpu(self, line: int, mark: Mark) -> None:
        self._gpu.then(lambda: self._advance(line, mark.at))

    def _advance(self, line: int, until: float) -> None:
        if until > self._credited_to:
            self._times_s[line] += until - self._credited_to
            self._credited_to = until

    def rows(self) -> list[LineRow]:
        """Makes the table, once the GPU timeline has been read. The time of a line that no sample met is unknown."""
        whole_s = sum(self._times_s.values()) or 1
        numbers = list(self._text)[:_MOST_LINES]
        while numbers and not self._text[numbers[-1]].strip():
            numbers.pop()
        growth = self._memory.by_line() if self._has_memory else {}
        return [
            LineRow(
                line=number,
                source=self._text.get(number, "").rstrip()[:500],
                wall_s=self._times_s.get(number),
                share=self._times_s[number] / whole_s if number in self._times_s else None,
                rss_growth_bytes=growth.get(number),
            )
            for number in sorted({*numbers, *self._times_s})
        ]

    def notes(self) -> list[Note]:
        if not self._has_gpu or sum(bool(text.strip()) for text in self._text.values()) < 2:
            return []
        text = (
            "A GPU runs its work after the line that launches it. Time by line allows for that in calls of models, "
            "backward passes, optimizer steps and a cell's top-level statements. Other GPU work is charged to the "
            "next line that waits for it; call `torch.cuda.synchronize()` on the launching line to see it there."
        )
        return [warning("lines_on_gpu", text)]


class LineMemory:
    """Charges memory growth to statements, where readings of resident memory can show whose it is.

    Between two readings, any line of a loop may have run, so a loop is one statement, on its first line. Growth between
    readings in two different statements may belong to either, and makes both unknown unless it is small.
    """

    def __init__(self, statements: list[ast.stmt], rss_bytes: int) -> None:
        self._statements = statements
        self._starts = [statement.lineno for statement in statements]
        self._rss_bytes = rss_bytes
        self._index = 0  # of the statement that was running at the last reading
        # By the first and the last statement that it may belong to.
        self._growth: dict[tuple[int, int], int] = defaultdict(int)

    def growth_since_last(self, rss_bytes: int) -> int:
        return rss_bytes - self._rss_bytes

    def read_between(self, earliest_line: int, latest_line: int, rss_bytes: int) -> None:
        """Adds a reading that was taken while one of these lines, or one between them, was running."""
        self._add(self._index_of(latest_line), rss_bytes)
        self._index = self._index_of(earliest_line)

    def read_before(self, line: int | None, rss_bytes: int) -> None:
        """Adds a reading taken exactly as the statement on this line began, or with None, as the last one ended."""
        index = len(self._starts) if line is None else bisect.bisect_left(self._starts, line)
        self._add(max(self._index, index - 1), rss_bytes)
        self._index = index

    def explain_by_repetition(self, frame: FrameType, latest_line: int, rss_bytes: int) -> int | None:
        """Finds the line of a statement such as `kept = [0] * n`, if its variable's size is the latest growth.

        Python lets no other thread run during such a statement, so no reading can fall inside it.
        """
        growth = self.growth_since_last(rss_bytes)
        for index in range(self._index, min(self._index_of(latest_line) + 1, len(self._statements))):
            match self._statements[index]:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(op=ast.Mult())):
                    value = locals_of(frame).get(name)
                    is_builtin = type(value) in (bytes, bytearray, str, list, tuple)
                    if is_builtin and abs(sys.getsizeof(value) - growth) <= _TOLERANCE * growth:
                        self._index = index
                        self._add(index, rss_bytes)
                        return self._starts[index]
        return None

    def is_in_loop(self) -> bool:
        running = self._statements[self._index : self._index + 1]
        return all(isinstance(statement, ast.For | ast.AsyncFor | ast.While) for statement in running)

    def has_left_statement(self, line: int) -> bool:
        """Says whether this line is in another statement than the last reading was."""
        return self._index_of(line) != self._index

    def by_line(self) -> dict[int, int | None]:
        """Gives each statement's growth under its first line, or None where it is unknown."""
        own: dict[int, int] = defaultdict(int)
        ambiguous: dict[int, int] = defaultdict(int)
        for (first, last), size in self._growth.items():
            indexes = range(first, min(last + 1, len(self._statements)))
            candidates = [index for index in indexes if _may_allocate(self._statements[index])] or list(indexes)
            for index in candidates:
                if len(candidates) == 1:
                    own[index] += size
                else:
                    ambiguous[index] += abs(size)
        growth: dict[int, int | None] = {}
        for index, line in enumerate(self._starts):
            is_known = ambiguous[index] <= max(_NOISE_BYTES, _TOLERANCE * abs(own[index]))
            so_far = growth.get(line, 0)  # several statements may share a line
            growth[line] = so_far + own[index] if is_known and so_far is not None else None
        return growth

    def _index_of(self, line: int) -> int:
        return max(0, bisect.bisect_right(self._starts, line) - 1)

    def _add(self, index: int, rss_bytes: int) -> None:
        # Python goes back to the first line of a `with` statement to leave it.
        self._growth[min(self._index, index), max(self._index, index)] += rss_bytes - self._rss_bytes
        self._rss_bytes = rss_bytes


def _may_allocate(statement: ast.stmt) -> bool:
    """Says whether a statement could have taken memory, which `pass` or a sleep cannot."""
    match statement:
        case ast.Pass() | ast.Try() | ast.Global() | ast.Nonlocal():
            return False
        case ast.Expr(value=ast.Call(func=function, args=[ast.Constant() | ast.Name()])):
            return ast.unparse(function) not in ("time.sleep", "sleep")
    return True
