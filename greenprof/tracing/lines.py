"""Time and memory growth by line of a cell or block. It samples, so it sets no trace function and slows no loop."""

import ast
import functools
import inspect
import linecache
import re
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from greenprof.clocks import Clock
from greenprof.results.records.layers import LineRow

_MOST_LINES = 1000
# The shortest and longest intervals. A sample takes about 0.15 ms from a busy process, and nothing from one that waits.
_WAITING_S, _BUSY_S = (0.001, 0.02), (0.007, 0.1)
_BUSY_AT_ONE_SECOND_S = 0.07
_LOAD_S, _LONGEST_LOAD_S = 0.05, 0.5  # how often the process is judged busy or not, early and late
_REPETITION = re.compile(r"""[]"'] *\*|\* *(\[|b?["'])""")  # as in [0] * n


@dataclass
class Source:
    """Some lines of a file, and how to tell which of them is running."""

    filename: str
    first: int
    lines: list[str]
    frame: FrameType | None = None
    code: CodeType | None = None

    @classmethod
    def of_file(cls, filename: str, first: int = 1) -> "Source":
        return cls(filename, first, linecache.getlines(filename)[first - 1 :])

    @classmethod
    def of_block(cls, frame: FrameType) -> "Source | None":
        """The body of the `with` statement that `frame` is entering."""
        filename, line = frame.f_code.co_filename, frame.f_lineno
        if not (lines := linecache.getlines(filename, frame.f_globals)):
            return cls(filename, line, [], frame)
        body = _with_bodies("".join(lines)).get(line)
        if body is None or frame.f_globals.get("__name__") == "contextlib":
            return None
        return cls(filename, body.start, lines[body.start - 1 : body.stop - 1], frame)

    @classmethod
    def of_function(cls, function: Any) -> "Source | None":
        try:
            code, (lines, first) = inspect.unwrap(function).__code__, inspect.getsourcelines(function)
        except (AttributeError, OSError, TypeError):
            return None
        return cls(code.co_filename, first, lines, code=code)

    def running_line(self, thread: int) -> int | None:
        """In the outermost frame, so that a line's time includes what it calls."""
        if self.frame is not None:
            return self.frame.f_lineno
        frame, line = sys._current_frames().get(thread), None
        while frame is not None:
            if frame.f_code is self.code or (self.code is None and frame.f_code.co_filename == self.filename):
                line = frame.f_lineno
            frame = frame.f_back
        return line


@functools.lru_cache(maxsize=16)
def _with_bodies(text: str) -> dict[int, range]:
    """For each line of a `with` statement's header, the lines of its body."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled the file
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return {}
    bodies: dict[int, range] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.With | ast.AsyncWith):
            header_end = max(item.context_expr.end_lineno or 0 for item in node.items)
            body = range(min(header_end + 1, node.body[0].lineno), (node.end_lineno or 0) + 1)
            bodies |= dict.fromkeys(range(node.lineno, header_end + 1), body)
    return bodies


class LineSampler:
    """A sample gives the memory since the last one to the running line, and shares the time between their lines."""

    def __init__(self, source: Source, read_rss: Callable[[], int], clock: Clock) -> None:
        self._now = clock.now
        self._source: Source | None = source
        self._text = dict(enumerate(source.lines, source.first))
        self._repeating = [n for n, text in self._text.items() if "*" in text and _REPETITION.search(text)][::-1]
        self._read_rss, self._owner = read_rss, threading.get_ident()
        self._times_s: dict[int, float] = defaultdict(float)
        self._growth: dict[int, int] = defaultdict(int)
        self._line = next((number for number, text in self._text.items() if text.strip()), source.first)
        self._lock = threading.Lock()
        self._phase = self._planned_s = 0.0
        self._load = (0.0, time.process_time(), False)  # when it was last judged, the CPU time then, and the verdict
        self._rss, self._at = read_rss(), self._now()

    def begin(self, now: float) -> None:
        self._at = now

    def interval_s(self, elapsed_s: float) -> float:
        """It varies, or it could fall into step with a loop."""
        since_s, cpu_s, is_busy = self._load
        if elapsed_s - since_s > min(since_s, max(_LOAD_S, since_s / 5), _LONGEST_LOAD_S):
            now_cpu_s = time.process_time()
            self._load = (elapsed_s, now_cpu_s, is_busy := now_cpu_s - cpu_s >= (elapsed_s - since_s) / 2)
        self._phase = (self._phase + 0.618) % 1
        shortest_s, longest_s = _BUSY_S if is_busy else _WAITING_S
        # A root spreads the samples more evenly than a fixed share of the time would, so fewer tell as much.
        wanted_s = _BUSY_AT_ONE_SECOND_S * elapsed_s**0.5 if is_busy else elapsed_s / 100
        usual_s = min(max(wanted_s, shortest_s), longest_s)
        self._planned_s = usual_s * (0.75 + self._phase / 2)
        return self._planned_s

    def sample(self) -> None:
        if (source := self._source) is not None:
            with self._lock:
                line = source.running_line(self._owner)
                line = line if line and (line in self._text or not self._text) else self._line
                now = self._now()
                if line != self._line:  # on average it changed halfway; any delay was the new line's doing
                    earlier_s = max(0.0, min(now - self._at, self._planned_s) / 2)
                    self._times_s[self._line] += earlier_s
                    self._at += earlier_s
                self._line = (self._repeating and self._unseen_repetition(line)) or line
                self._credit(now)
                self._line = line

    def _unseen_repetition(self, line: int) -> int | None:
        """Python lets no thread in between `[0] * n` and the next call, whose line would get its time and memory."""
        found = next((number for number in self._repeating if self._line <= number <= line), None)
        return found if found and self._read_rss() - self._rss > 1 << 22 else None

    def statement_begins(self, line: int) -> None:
        """A cell says so between its statements, which makes their totals exact."""
        with self._lock:
            self._credit(self._now())
            self._line = line

    def end(self, now: float) -> None:
        with self._lock:
            self._credit(now)
            self._source = None  # it holds a frame

    def _credit(self, now: float) -> None:
        if self._source is not None and now > self._at:
            rss = self._read_rss()
            self._times_s[self._line] += now - self._at
            self._growth[self._line] += rss - self._rss
            self._at, self._rss = now, rss

    def rows(self) -> list[LineRow]:
        whole_s = sum(self._times_s.values()) or 1
        numbers = list(self._text)[:_MOST_LINES]
        while numbers and not self._text[numbers[-1]].strip():
            numbers.pop()
        return [
            LineRow(
                line=number,
                source=self._text.get(number, "").rstrip()[:500],
                wall_s=self._times_s.get(number, 0.0),
                share=self._times_s.get(number, 0.0) / whole_s,
                rss_growth_bytes=self._growth.get(number, 0),
            )
            for number in sorted({*numbers, *self._times_s})
        ]
