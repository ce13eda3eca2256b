"""The things in a session that a user can let go of: variables, stored outputs and the last traceback."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from greenprof._util.shells import running_shell
from greenprof.tracing.modules.scope import locals_of

TRACEBACK = "the last traceback"
_FORGET_IN_PYTHON = "sys.last_exc = sys.last_value = sys.last_traceback = None"
_FORGET_IN_IPYTHON = "get_ipython().InteractiveTB.tb = None"


class Holder(NamedTuple):
    name: str
    kind: Literal["variable", "output", "traceback"]
    type: str
    roots: list[object]


def holders_for(caller: FrameType) -> tuple[list[Holder], list[dict[str, Any]]]:
    """Those of the notebook, or outside one those that the caller can name. Also gives the namespaces."""
    shell = running_shell()
    is_ours = str(caller.f_globals.get("__name__")).startswith("greenprof.")
    namespaces = [shell.user_ns] if shell and is_ours else [caller.f_globals]
    variables = dict(namespaces[0]) | ({} if is_ours else locals_of(caller))
    outputs: dict[int, object] = {}
    if shell and namespaces[0] is shell.user_ns:
        outputs, hidden = dict(shell.history_manager.output_hist), shell.user_ns_hidden
        aliases = {"_", "__", "___", *(f"_{number}" for number in outputs)}
        shown = set(map(id, outputs.values()))
        variables = {
            name: value
            for name, value in variables.items()
            if hidden.get(name, hidden) is not value and not (name in aliases and id(value) in shown)
        }
    found = [_holder(name, "variable", value) for name, value in variables.items() if str(name).isidentifier()]
    found += [_holder(f"Out[{number}]", "output", value) for number, value in outputs.items()]
    if (error := getattr(sys, "last_value", None)) is not None:
        # After a syntax error, only IPython still has the traceback of the failure before it.
        roots = [error, getattr(sys, "last_traceback", None), shell and shell.InteractiveTB.tb]
        found.append(Holder(TRACEBACK, "traceback", _type_name(error), roots))
    return found, namespaces


def line_that_frees(holders: Sequence[Holder]) -> str:
    variables = [holder.name for holder in holders if holder.kind == "variable"]
    outputs = [f"_{holder.name[4:-1]}" for holder in holders if holder.kind == "output"]
    if len(holders) == len(outputs) == 1:
        return f"%xdel {outputs[0]}"
    statements = [f"del {', '.join(variables)}"] if variables else []
    statements += [f'get_ipython().del_var("{name}")' for name in outputs]
    if any(holder.kind == "traceback" for holder in holders):
        in_ipython = [_FORGET_IN_IPYTHON] if running_shell() else []
        statements += ["import gc, sys", _FORGET_IN_PYTHON, *in_ipython, "gc.collect()"]
    return "; ".join(statements)


def _holder(name: str, kind: Literal["variable", "output"], value: object) -> Holder:
    return Holder(name, kind, _type_name(value), [value])


def _type_name(value: object) -> str:
    return str(type.__dict__["__name__"].__get__(type(value)))
