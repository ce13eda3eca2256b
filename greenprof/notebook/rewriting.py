"""Rewrites a `%%greenprofile` cell so that IPython itself runs the body, exactly as it would a plain cell."""

import ast
import linecache
import re
from collections.abc import Callable
from typing import Any

from IPython.core.inputtransformer2 import cell_magic, leading_indent

PROFILER = "get_ipython()._greenprof"
_HEADER = re.compile(r"%%greenprofile(?:[ \t]+(?P<flags>.*?))?\s*")


def rewrite_header(lines: list[str]) -> list[str]:
    """Swap the header for a call, on the same line. IPython calls this several times for one cell."""
    header = _HEADER.fullmatch(lines[0]) if lines else None
    if header is None:
        return lines
    blank = next((count for count, line in enumerate(lines[1:]) if line.strip()), len(lines) - 1)
    body = cell_magic(leading_indent(lines[1 + blank :]))  # a stacked %%magic
    return [f"{PROFILER}.start({header['flags'] or ''!r})\n", *["\n"] * blank, *body]


# Keeps it out of the terminal's check for a complete cell, which would run the header alone on Enter.
rewrite_header.has_side_effects = True  # type: ignore[attr-defined]


def restore_header(filename: str, flags: str) -> None:
    """Have tracebacks quote the user's header. As a comment, since they parse what they quote."""
    lines = linecache.getlines(filename)
    if lines and lines[0].startswith(f"{PROFILER}.start("):
        lines[0] = f"# %%greenprofile {flags}\n"


class StopAfterBody:
    """Marks where each statement begins, and stops the clock after the last, before its value is formatted."""

    def __init__(self, shell: Any, takes_next_cell: Callable[[], bool], takes_interrupt: Callable[[], bool]) -> None:
        self._shell, self._takes_next_cell, self._takes_interrupt = shell, takes_next_cell, takes_interrupt

    def visit(self, tree: ast.AST) -> ast.AST:
        if not isinstance(tree, ast.Module) or not tree.body:
            return tree
        if self._takes_interrupt():  # it came just before the cell, which must not run
            return ast.parse("raise KeyboardInterrupt")
        if self._takes_next_cell() and not _is_start(tree.body[0]):
            tree.body.insert(0, _call("start()", tree.body[0]))
        if not _is_start(tree.body[0]):
            return tree
        # These must come first in a module, and take no time.
        futures = [n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
        start, *statements = (node for node in tree.body if node not in futures)
        body = [*futures, start, *(part for node in statements for part in (_call(f"at({node.lineno})", node), node))]
        statement: Any = _call("stop()", body[-1])
        stop = statement.value
        if isinstance(last := body[-1], ast.Expr):
            stop.args, body = [last.value], body[:-1]
        elif isinstance(last, ast.Assign) and self._shell.ast_node_interactivity == "last_expr_or_assign":
            stop.args, last.value = [last.value], stop
            return ast.Module(body, tree.type_ignores)
        tree.body = [*body, statement]
        return tree


def _call(method: str, place: ast.stmt) -> ast.stmt:
    statement = ast.parse(f"{PROFILER}.{method}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_start(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
        return False
    return isinstance(node.value.func, ast.Attribute) and ast.unparse(node.value.func) == f"{PROFILER}.start"
