"""Works out how a caller would write the arguments that it passed, for code that is printed for it to paste."""

import ast
import contextlib
import itertools
import linecache
import re
from collections.abc import Mapping
from types import FrameType

from greenprof._util.stacks import locals_of

# Calls that make nothing new of note, and so can be made again.
_HARMLESS_CALLS = ("partial", "dict", "tuple", "list", "randn", "rand", "ones", "zeros", "eval")


def expressions(caller: FrameType, function: str, arguments: Mapping[str, object]) -> dict[str, str]:
    """Gives an expression for each of a call's first parameters: as it was written, or else a variable that holds it.

    Where neither is safe, a name such as YOUR_MODEL stands in.
    """
    written, found = _written_in(caller, function, list(arguments)), {}
    variables = [*locals_of(caller).items(), *caller.f_globals.items()]
    for parameter, value in arguments.items():
        holders = (name for name, held in variables if held is value and name.isidentifier() and name[0] != "_")
        owner = getattr(value, "__self__", caller)  # of a method, such as `generate`
        methods = (f"{name}.{getattr(value, '__name__', '')}" for name, held in variables if held is owner)
        found[parameter] = (
            "None"
            if value is None
            else written.get(parameter) or next(itertools.chain(holders, methods), f"YOUR_{parameter.upper()}")
        )
    return found


def unused_name(caller: FrameType, wanted: str) -> str:
    """Gives the wanted name, with a number if the caller has a variable of that name."""
    names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in locals_of(caller) and name not in caller.f_globals)


def _is_safe(expression: ast.expr) -> bool:
    """Says whether an expression can be run again, and shared: it makes no new model, and its only texts are keys."""
    nodes = list(ast.walk(expression))
    keys = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    keys += [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key]
    for node in nodes:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
        if is_text and node not in keys and not re.fullmatch(r"'[\w./-]+\.onnx'", ast.unparse(node)):
            return False
        if isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Call) and _callee(node) not in _HARMLESS_CALLS):
            return False
    return True


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _written_in(caller: FrameType, function: str, parameters: list[str]) -> dict[str, str]:
    code = caller.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), caller.f_lasti // 2, None))
    with contextlib.suppress(SyntaxError, TypeError, IndexError, ValueError):  # the source is gone, or has changed
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[(first or 0) - 1 : last]]
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
        if not isinstance(call, ast.Call) or _callee(call) != function:
            return {}
        if not any(isinstance(one, ast.Starred) for one in call.args):
            given = dict(zip(parameters, call.args, strict=False)) | {one.arg or "": one.value for one in call.keywords}
            return {name: ast.unparse(node) for name, node in given.items() if name in parameters and _is_safe(node)}
    return {}
