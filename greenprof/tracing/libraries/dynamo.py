"""Holds all that greenprof assumes about torch.compile: when it compiles, and how to say why in plain words."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from greenprof._util import stacks
from greenprof._util.names import shortened
from greenprof._util.origins import is_users
from greenprof._util.patching import Function, LibraryHooks, Wrappers, hide_this_frame
from greenprof.results.records.compilations import Cause, Compilation, CompilationKind
from greenprof.torch_utils import compat
from greenprof.tracing.compilations import CompileLog, users_line

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_SIZE = re.compile(r"tensor '(.+)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)")
_PROPERTY = re.compile(r"tensor '(.+)' (dtype|rank|device|requires_grad|stride) mismatch")
_VALUE = re.compile(r"(len\(.+\)|\S+) == (\S+)$")
_BREAKS = {
    r"\.item|item\(\)": "`.item()` needs the value in a tensor",
    r"data-dependent|dynamic control flow|generic_jump": "a branch depends on the values in a tensor",
    r"builtin(: | operator `)print": "`print` cannot be compiled",
    r"dynamic shape operator": "the size of a result depends on the values in a tensor",
}


class _Thread(threading.local):
    depth = 0  # of `_compile`
    began_at: list[float] = []  # noqa: RUF012 (it is replaced, never changed)


_thread = _Thread()


def _wrappers_for(module: ModuleType) -> Wrappers:
    frames, callbacks = compat.compiler_entry_points(module)
    return [
        (frames, compat.COMPILE_FRAME, _wrap_compile),
        (callbacks, "run_start_callbacks", functools.partial(_wrap_callbacks, _late_work_begins)),
        (callbacks, "run_end_callbacks", functools.partial(_wrap_callbacks, _late_work_ends)),
    ]


HOOKS: LibraryHooks[CompileLog] = LibraryHooks(compat.DYNAMO, _wrappers_for)


def _wrap_compile(original: Function, is_active: Callable[[], bool]) -> Function:
    def wrapper(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        frames = [_Frame(log, code) for log in HOOKS.listeners] if is_active() else []
        result = error = None
        _thread.depth += 1
        try:
            return (result := original(code, *args, **kwargs))
        except BaseException as raised:
            hide_this_frame(error := raised)
            raise
        finally:
            _thread.depth -= 1
            for frame in frames:
                with _contained(frame.log):
                    frame.end(result, error)
            error = None  # it would be in a cycle with this frame

    return wrapper


def _wrap_callbacks(tell: Callable[[], None], original: Function, is_active: Callable[[], bool]) -> Function:
    """Follows the work that comes after a frame's own: a backward pass's compilation, or recording a CUDA graph."""

    def wrapper(*args: Any) -> Any:
        if is_active() and not _thread.depth:
            tell()
        return original(*args)

    return wrapper


def _late_work_begins() -> None:
    _thread.began_at = [log.now() for log in HOOKS.listeners]


def _late_work_ends() -> None:
    for log, began_at in zip(HOOKS.listeners, _thread.began_at, strict=False):
        with _contained(log):
            log.add_time(log.now() - began_at)
            log.add_to_last()
    _thread.began_at = []


@contextlib.contextmanager
def _contained(log: CompileLog) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.failed(error)


class _Frame:
    """One frame that dynamo is compiling. What dynamo adds to its own lists meanwhile says why."""

    def __init__(self, log: CompileLog, code: CodeType) -> None:
        self.log, self._code, self._began_at = log, code, log.now()
        with _contained(log):
            self._guards_before, self._breaks_before = len(compat.failed_guards(code)), len(compat.graph_breaks())

    def end(self, result: object, error: BaseException | None) -> None:
        log, code = self.log, self._code
        log.add_time(log.now() - self._began_at)
        log.recompile_limit = compat.recompile_limit()
        guards, breaks = compat.failed_guards(code)[self._guards_before :], compat.graph_breaks()[self._breaks_before :]
        place = (code.co_filename, code.co_firstlineno) if is_users(code.co_filename) else users_line()
        row = functools.partial(Compilation, compiler="torch", function=_name_of(code), file=place[0], line=place[1])
        kind: CompilationKind = "recompile" if guards else "first"
        cause, reason = _why_guard_failed(guards[0]) if guards else (None, None)
        if error is not None and guards and "limit" in str(error):
            kind, cause = "fallback", "limit"
            reason = f"it reached torch's limit on recompilations when {reason}, so new inputs run uncompiled"
        elif error is not None:
            kind, cause, reason = "fallback", "other", f"{_why_graph_broke(str(error))}, so it runs uncompiled"
        elif not compat.has_compiled_code(result) and not breaks:  # it had no tensor work, or dynamo gave up
            log.add_to_last()
            return
        log.add(row(kind=kind, reason=reason, cause=cause))
        for text, stack in breaks:
            own = [entry for entry in stack if is_users(entry.filename)]
            file, line = (own[-1].filename, own[-1].lineno) if own else place
            name = _RESUMED.sub(r"\1", stack[-1].name) if stack else _name_of(code)
            log.add(row(kind="graph break", function=name, file=file, line=line, reason=_why_graph_broke(text)))


def _name_of(code: CodeType) -> str:
    """Names a frame as its author would. dynamo wraps a built-in module in a function, and splits one at a break."""
    if not code.co_qualname.startswith("wrap_inline"):
        return _RESUMED.sub(r"\1", code.co_qualname).rpartition(".<locals>.")[2]
    frames = (one for one in stacks.stack_of(threading.get_ident()) if one.f_code.co_name in ("__call__", "_call_impl"))
    owners = (stacks.locals_of(frame).get("self") for frame in frames)
    module = next((one for one in owners if isinstance(one, sys.modules["torch"].nn.Module)), None)
    return type(compat.uncompiled(module)).__name__ if module is not None else "a torch function"


def _why_guard_failed(text: str) -> tuple[Cause, str]:
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", re.sub(r"^\d+/\d+\S*: ", "", text).partition("\n")[0])
    guard = guard.partition("  #")[0].strip()
    if size := _SIZE.search(guard):
        subject = "the batch size" if size[2] == "0" else f"axis {size[2]} of {_subject(size[1])}"
        return "size", f"{subject} changed from {size[3]} to {size[4]}"
    if changed := _PROPERTY.search(guard):
        return "other", f"the {changed[2]} of {_subject(changed[1])} changed"
    if "grad_mode" in guard:
        return "mode", "gradients were switched on or off"
    if ".training" in guard:
        return "mode", "the model was switched between train and eval mode"
    if (value := _VALUE.fullmatch(guard)) and ".size()" not in guard:
        return "value", f"{_subject(value[1])} is no longer {value[2]}"
    return "size" if ".size()" in guard else "other", f"the condition `{shortened(guard, 80)}` no longer holds"


def _subject(name: str) -> str:
    return "an input" if name.startswith(("args[", "___stack")) else f"`{shortened(name, 40)}`"


def _why_graph_broke(text: str) -> str:
    known = (words for pattern, words in _BREAKS.items() if re.search(pattern, text[:400], re.IGNORECASE))
    return next(known, None) or shortened(text.strip().partition("\n")[0], 120)
