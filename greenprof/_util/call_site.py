"""Works out how a caller would write the arguments that it passed, for code that is printed for it to paste."""

import ast
import contextlib
import itertools
import linecache
import re
from collections.abc import Mapping
from types import FrameType

from greenprof._util.stacks import locals_of

_MAY_BE_SECRET = re.compile(r"\b(token|\w*_token|\w*key|secret|password)\s*=|\w+://", re.IGNORECASE)


def expressions(caller: FrameType, arguments: Mapping[str, object]) -> dict[str, str]:
    """Gives an expression for each of a call's first parameters: as it was written, or else a variable that holds it.

    Where neither is known, the parameter's own name stands in.
    """
    written, found = _written_in(caller, list(arguments)), {}
    variables = [*locals_of(caller).items(), *caller.f_globals.items()]
    for parameter, value in arguments.items():
        holders = (name for name, held in variables if held is value and name.isidentifier() and name[0] != "_")
        owner = getattr(value, "__self__", caller)  # of a method, such as `generate`
        methods = (f"{name}.{getattr(value, '__name__', '')}" for name, held in variables if held is owner)
        found[parameter] = written.get(parameter) or next(itertools.chain(holders, methods), parameter)
    return found


def _written_in(caller: FrameType, parameters: list[str]) -> dict[str, str]:
    code = caller.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), caller.f_lasti // 2, None))
    with contextlib.suppress(SyntaxError, TypeError, IndexError, ValueError):  # the source is gone, or has changed
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[(first or 0) - 1 : last]]
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
        if isinstance(call, ast.Call) and not any(isinstance(one, ast.Starred) for one in call.args):
            given = dict(zip(parameters, call.args, strict=False)) | {one.arg or "": one.value for one in call.keywords}
            texts = {name: ast.unparse(node) for name, node in given.items() if name in parameters}
            return {name: text for name, text in texts.items() if not _MAY_BE_SECRET.search(text) and ":=" not in text}
    return {}
