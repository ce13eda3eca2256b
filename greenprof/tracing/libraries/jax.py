"""Holds all that greenprof assumes about jax.jit, whose compilations `jax.monitoring` reports."""

import sys
import threading
from collections.abc import Callable, Hashable

from greenprof._util import stacks
from greenprof._util.origins import is_users, package_of
from greenprof._util.patching import ImportWatcher
from greenprof.results.records.compilations import Cause, Compilation
from greenprof.tracing.compilations import CompileLog, users_line

_EVENTS, _LAST_STAGE = "/jax/core/compile/", "backend_compile_duration"
_MOST_LEAVES = 2000

Signature = list[tuple[str, Hashable]]  # each argument's dtype and shape, or "value" and its value


class JaxWatch:
    """Listens to JAX from `attach` until `detach`, as soon as the user's code has imported it."""

    def __init__(self, log: CompileLog) -> None:
        self._log = log
        self._watcher = ImportWatcher("jax", self._listen)
        self._unregister: Callable[[object], None] | None = None
        self._signatures: dict[Hashable, Signature] = {}

    def attach(self) -> None:
        if "jax" in sys.modules:
            self._listen()
        else:
            self._watcher.start()

    def detach(self) -> None:
        self._watcher.stop()
        unregister, self._unregister = self._unregister, None
        if unregister:
            unregister(self._heard)

    def _listen(self) -> None:
        self._watcher.stop()
        monitoring = sys.modules.get("jax.monitoring")
        # A listener that could not be taken away again would stay for good.
        if monitoring and (unregister := getattr(monitoring, "unregister_event_duration_listener", None)):
            monitoring.register_event_duration_secs_listener(self._heard)
            self._unregister = unregister

    def _heard(self, event: str, wall_s: float, **details: object) -> None:
        try:
            if event.startswith(_EVENTS):
                self._log.add_time(wall_s)
            if event == _EVENTS + _LAST_STAGE:
                self._compiled(str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")"))
        except Exception as error:
            self._log.failed(error)

    def _compiled(self, function: str) -> None:
        (file, line), signature = users_line(), _signature_of_call()
        # Each operator outside a jitted function is compiled too, under its own name, wherever it is used.
        is_shared_name = function == "<lambda>" or hasattr(sys.modules["jax"].numpy, function)
        key = (function, file, line) if is_shared_name else function
        before, self._signatures[key] = self._signatures.get(key), signature
        cause, reason = (None, None) if before is None else _why_again(before, signature)
        row = Compilation(
            compiler="jax",
            function=function,
            file=file,
            line=line,
            kind="recompile" if cause else "first",
            reason=reason,
            cause=cause,
        )
        self._log.add(row)


def _signature_of_call() -> Signature:
    """Describes the arguments that the user's code has passed to JAX."""
    arguments = None
    for frame in stacks.stack_of(threading.get_ident()):
        if is_users(frame.f_code.co_filename):
            break
        if package_of(frame.f_code.co_filename) == "jax" and "args" in (variables := stacks.locals_of(frame)):
            arguments = variables["args"], variables.get("kwargs")
    leaves = sys.modules["jax"].tree_util.tree_leaves(arguments)[:_MOST_LEAVES]
    return [
        (str(leaf.dtype), tuple(leaf.shape))
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        else ("value", repr(leaf) if isinstance(leaf, int | float) else type(leaf).__name__)
        for leaf in leaves
    ]


def _why_again(before: Signature, after: Signature) -> tuple[Cause, str]:
    if len(before) != len(after):
        return "other", "the structure of the arguments changed"
    changes = [(*old, *new) for old, new in zip(before, after, strict=True) if old != new]
    for old_kind, old, kind, new in sorted(changes, key=lambda change: change[0] == "value"):
        if old_kind != kind:
            return "other", f"the dtype of an argument changed from {old_kind} to {kind}"
        if not (isinstance(old, tuple) and isinstance(new, tuple)):
            return "value", f"a static argument changed from {old} to {new}"
        if old[1:] == new[1:] and old and new:
            return "size", f"the batch size changed from {old[0]} to {new[0]}"
        return "size", f"the shape of an argument changed from {old} to {new}"
    return "new function", "the function was jitted anew, or a static argument changed"
