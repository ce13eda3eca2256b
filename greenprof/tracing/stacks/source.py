"""Finds the lines of a cell, a block or a function, and the frame that runs them."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from greenprof._util.stacks import Call
from greenprof.errors import warnings_ignored

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass
class Source:
    """The text of the profiled lines, and the frame or the code that runs them, if that is known."""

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
        """Finds the body of the `with` statement that `frame` is entering."""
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

    def call_in(self, stack: Sequence[Call]) -> Call | None:
        """Finds the outermost call that runs these lines, so that a line's time includes what it calls."""
        if self.frame is not None:
            frame_id = id(self.frame)
            return next((call for call in reversed(stack) if call[2] == frame_id), None)
        if self.code is not None:
            return next((call for call in reversed(stack) if call[0] is self.code), None)
        return next((call for call in reversed(stack) if call[0].co_filename == self.filename), None)

    def statements(self) -> list[ast.stmt]:
        """Lists the statements that run at most once, in order.

        A loop is one statement, and `with`, `if` and `try` are looked into.
        """
        tree = _parsed("".join(linecache.getlines(self.filename)))
        return list(self._statements_in(tree))

    def _statements_in(self, node: ast.AST) -> Iterator[ast.stmt]:
        last = self.first + len(self.lines) - 1
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.ExceptHandler | ast.match_case):
                yield from self._statements_in(child)
            if not isinstance(child, ast.stmt) or child.lineno > last or (child.end_lineno or 0) < self.first:
                continue
            is_ours = self.code is not None and getattr(child, "name", None) == self.code.co_name
            is_inside = child.lineno >= self.first and not is_ours
            if is_inside:
                yield child
            if not is_inside or not isinstance(child, _LOOPS + _DEFINITIONS):
                yield from self._statements_in(child)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings_ignored():  # Python gave them when it compiled the file
            return ast.parse(text)
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return ast.Module([], [])


@functools.lru_cache(maxsize=16)
def _with_bodies(text: str) -> dict[int, range]:
    """Maps each line of a `with` statement's header to the lines of its body."""
    bodies: dict[int, range] = {}
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.With | ast.AsyncWith):
            header_end = max(item.context_expr.end_lineno or 0 for item in node.items)
            body = range(min(header_end + 1, node.body[0].lineno), (node.end_lineno or 0) + 1)
            bodies |= dict.fromkeys(range(node.lineno, header_end + 1), body)
    return bodies
