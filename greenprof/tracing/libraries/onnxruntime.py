"""Counts and times the calls of ONNX Runtime sessions. Each session is a model of one row."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from greenprof._util import stacks
from greenprof._util.patching import Function, LibraryHooks, Wrappers, hide_this_frame
from greenprof.results.records.layers import SESSION, LayerRow
from greenprof.torch_utils.devices import loaded_torch

_METHODS = ("run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")


@dataclass(eq=False)
class _SessionTotals:
    """The calls of one session, and its largest output."""

    name: str
    device: str
    session: weakref.ref[object]  # the latest that counted here
    calls: int = 0
    total_s: float = 0.0
    output_bytes: int | None = None
    output_shape: tuple[int, ...] | None = None

    def add_call(self, elapsed_s: float, outputs: object) -> None:
        self.calls, self.total_s = self.calls + 1, self.total_s + elapsed_s
        arrays = [array for array in outputs if hasattr(array, "nbytes")] if isinstance(outputs, list) else []
        if arrays and (size := sum(array.nbytes for array in arrays)) > (self.output_bytes or -1):
            self.output_bytes, self.output_shape = size, tuple(arrays[0].shape)


class SessionTracer:
    """Adds up each session's calls from `attach` until `detach`. It holds no session alive."""

    def __init__(self) -> None:
        self._totals: list[_SessionTotals] = []
        self._by_session: weakref.WeakKeyDictionary[object, _SessionTotals] = weakref.WeakKeyDictionary()
        self._by_name_and_file: dict[tuple[str, object], _SessionTotals] = {}  # the latest of each
        self._lock = threading.Lock()
        self._begin: Callable[[object], Callable[[], float]] | None = None

    def attach(self, begin: Callable[[object], Callable[[], float]], failed: Callable[[Exception], object]) -> None:
        """Starts listening. `begin` is told of each call, and gives what to call at its end, which gives its time."""
        self._begin, self._failed = begin, failed
        _SESSIONS.subscribe(self)

    def detach(self) -> None:
        _SESSIONS.unsubscribe(self)
        self._begin, self._failed = None, bool  # they refer back to the layer tracer

    def failed(self, error: Exception) -> None:
        self._failed(error)

    def call_begins(self, session: Any) -> Callable[[object], object]:
        """Starts timing a call, and gives the function to call with its outputs."""
        if (begin := self._begin) is None:
            return bool
        try:
            totals = self._by_session.get(session) or self._add(session)
            end = begin(totals)
        except Exception as error:
            self.failed(error)
            return bool

        def ended(outputs: object) -> None:
            try:
                if self._begin:  # a call that outlasts the block must not change its result
                    elapsed_s = end()
                    with self._lock:
                        totals.add_call(elapsed_s, outputs)
            except Exception as error:
                self.failed(error)

        return ended

    def rows(self) -> list[LayerRow]:
        return [
            LayerRow(
                model=totals.name,
                layer="",
                type=SESSION,
                depth=0,
                calls=totals.calls,
                total_s=totals.total_s,
                self_s=totals.total_s,
                output_shape=totals.output_shape,
                output_bytes=totals.output_bytes,
                device=totals.device,
                time_source="measured",
            )
            for totals in self._totals
            if totals.calls
        ]

    def _add(self, session: Any) -> _SessionTotals:
        """Names a new session after its variable or its file. One that is made anew for each call keeps its row."""
        path = getattr(session, "_model_path", None)
        variables = stacks.names_of(session, stacks.named_in_scope(type(session)))
        name = variables[0] if variables else Path(path).name if path else SESSION
        totals = self._by_name_and_file.get((name, path))
        if totals is None or totals.session() is not None:
            provider = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
            totals = self._by_name_and_file[name, path] = _SessionTotals(name, provider, weakref.ref(session))
            self._totals.append(totals)
        totals.session, self._by_session[session] = weakref.ref(session), totals
        return totals


def _timed(original: Function, is_active: Callable[[], bool]) -> Function:
    """Wraps one of a session's `run` methods, so that the listeners are told of each call."""

    def run(self: object, *args: object, **kwargs: object) -> object:
        is_heard = is_active() and not ((torch := loaded_torch()) and torch.compiler.is_compiling())
        endings = [listener.call_begins(self) for listener in _SESSIONS.listeners] if is_heard else []
        outputs = None
        try:
            outputs = original(self, *args, **kwargs)
            return outputs
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            for ended in reversed(endings):
                ended(outputs)

    return run


def _wrappers(module: ModuleType) -> Wrappers:
    return [(module.Session, name, _timed) for name in _METHODS]


_SESSIONS: LibraryHooks[SessionTracer] = LibraryHooks("onnxruntime.capi.onnxruntime_inference_collection", _wrappers)
