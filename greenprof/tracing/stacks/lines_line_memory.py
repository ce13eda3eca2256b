"""Memory growth by statement, where readings of resident memory can show whose it is.

Between two readings, any line of a loop may have run, so a loop is one statement, on its first line. Growth between
readings in two different statements may belong to either, and makes both unknown unless it is small.
"""

import ast
import bisect
import sys
from collections import defaultdict
from types import FrameType

from greenprof._util.stacks import locals_of

_NOISE_BYTES = 1 << 20  # the allocator moves this much on its own
_TOLERANCE = 0.1  # of a statement's own growth
LARGE_BYTES = 4 << 20


class LineMemory:
    def __init__(self, statements: list[ast.stmt], rss_bytes: int) -> None:
        self._statements = statements
        self._starts = [statement.lineno for statement in statements]
        self._rss_bytes = rss_bytes
        self._place = 0  # of the statement that was running at the last reading
        # By the first and the last statement that it may belong to.
        self._growth: dict[tuple[int, int], int] = defaultdict(int)

    def growth_since_last(self, rss_bytes: int) -> int:
        return rss_bytes - self._rss_bytes

    def read_between(self, earliest_line: int, latest_line: int, rss_bytes: int) -> None:
        """A reading taken while one of these lines, or one between them, was running."""
        self._add(self._place_of(latest_line), rss_bytes)
        self._place = self._place_of(earliest_line)

    def read_before(self, line: int | None, rss_bytes: int) -> None:
        """A reading taken exactly as the statement on this line began, or with None, as the last one ended."""
        place = len(self._starts) if line is None else bisect.bisect_left(self._starts, line)
        self._add(max(self._place, place - 1), rss_bytes)
        self._place = place

    def explain_by_repetition(self, frame: FrameType, latest_line: int, rss_bytes: int) -> int | None:
        """The line of a statement such as `kept = [0] * n`, if the size of its variable is the latest growth.

        Python lets no other thread run during such a statement, so no reading can fall inside it.
        """
        growth = self.growth_since_last(rss_bytes)
        for place in range(self._place, min(self._place_of(latest_line) + 1, len(self._statements))):
            match self._statements[place]:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(op=ast.Mult())):
                    value = locals_of(frame).get(name)
                    is_builtin = type(value) in (bytes, bytearray, str, list, tuple)
                    if is_builtin and abs(sys.getsizeof(value) - growth) <= _TOLERANCE * growth:
                        self._place = place
                        self._add(place, rss_bytes)
                        return self._starts[place]
        return None

    def is_in_loop(self) -> bool:
        running = self._statements[self._place : self._place + 1]
        return all(isinstance(statement, ast.For | ast.AsyncFor | ast.While) for statement in running)

    def by_line(self) -> dict[int, int | None]:
        """Only the first line of each statement has an entry."""
        own: dict[int, int] = defaultdict(int)
        doubt: dict[int, int] = defaultdict(int)
        for (first, last), size in self._growth.items():
            places = range(first, min(last + 1, len(self._statements)))
            candidates = [place for place in places if _may_allocate(self._statements[place])] or list(places)
            for place in candidates:
                if len(candidates) == 1:
                    own[place] += size
                else:
                    doubt[place] += abs(size)
        growth: dict[int, int | None] = {}
        for place, line in enumerate(self._starts):
            is_known = doubt[place] <= max(_NOISE_BYTES, _TOLERANCE * abs(own[place]))
            so_far = growth.get(line, 0)  # several statements may share a line
            growth[line] = so_far + own[place] if is_known and so_far is not None else None
        return growth

    def _place_of(self, line: int) -> int:
        return max(0, bisect.bisect_right(self._starts, line) - 1)

    def _add(self, place: int, rss_bytes: int) -> None:
        # Python goes back to the first line of a `with` statement to leave it.
        self._growth[min(self._place, place), max(self._place, place)] += rss_bytes - self._rss_bytes
        self._rss_bytes = rss_bytes


def _may_allocate(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass() | ast.Try() | ast.Global() | ast.Nonlocal():
            return False
        case ast.Expr(value=ast.Call(func=function, args=[ast.Constant() | ast.Name()])):
            return ast.unparse(function) not in ("time.sleep", "sleep")
    return True
