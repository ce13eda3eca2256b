"""Counts and times the calls of ONNX Runtime sessions. Each session is a model of one row."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from greenprof._util.patching import Function, LibraryHooks, Wrappers, hide_this_frame
from greenprof.results.records.layers import SESSION, LayerRow
from greenprof.torch_utils.devices import loaded_torch
from greenprof.tracing.modules import scope

_METHODS = ("run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")


@dataclass(eq=False)
class _SessionTotals:
    name: str
    device: str
    calls: int = 0
    total_s: float = 0.0
    output_bytes: int | None = None
    output_shape: tuple[int, ...] | None = None

    def add_output(self, outputs: object) -> None:
        arrays = [array for array in outputs if hasattr(array, "nbytes")] if isinstance(outputs, list) else []
        if arrays and (size := sum(array.nbytes for array in arrays)) > (self.output_bytes or -1):
            self.output_bytes, self.output_shape = size, tuple(arrays[0].shape)


class SessionTracer:
    """Listens from `attach` until `detach`. It holds no session alive."""

    def __init__(self, begin: Callable[[object], Callable[[], float]], failed: Callable[[Exception], None]) -> None:
        """`begin` is told of each call, and gives what to call at its end, which gives its time."""
        self._begin, self.failed, self._is_attached = begin, failed, False
        self._by_session: weakref.WeakKeyDictionary[object, _SessionTotals] = weakref.WeakKeyDictionary()
        self._latest: dict[
            tuple[str, object], tuple[weakref.ref[object], _SessionTotals]
        ] = {}  # by its name and its file
        self._sums: list[_SessionTotals] = []
        self._lock = threading.Lock()

    def attach(self) -> None:
        self._is_attached = True
        _SESSIONS.subscribe(self)

    def detach(self) -> None:
        _SESSIONS.unsubscribe(self)
        self._is_attached = False

    def call_begins(self, session: Any) -> Callable[[object], object]:
        """Gives what to call with the outputs."""
        try:
            sums = self._by_session.get(session) or self._add(session)
            end = self._begin(sums)
        except Exception as error:
            self.failed(error)
            return bool

        def ended(outputs: object) -> None:
            try:
                if self._is_attached:  # a call that outlasts the block must not change its result
                    elapsed_s = end()
                    with self._lock:
                        sums.calls, sums.total_s = sums.calls + 1, sums.total_s + elapsed_s
                    sums.add_output(outputs)
            except Exception as error:
                self.failed(error)

        return ended

    def rows(self, names_taken: set[str]) -> list[LayerRow]:
        rows, uses = [], Counter(names_taken)
        for sums in (sums for sums in self._sums if sums.calls):
            uses[sums.name] += 1
            rows.append(
                LayerRow(
                    model=sums.name if uses[sums.name] == 1 else f"{sums.name} #{uses[sums.name]}",
                    layer="",
                    type=SESSION,
                    depth=0,
                    calls=sums.calls,
                    total_s=sums.total_s,
                    self_s=sums.total_s,
                    output_shape=sums.output_shape,
                    output_bytes=sums.output_bytes,
                    device=sums.device,
                    time_source="measured",
                )
            )
        return rows

    def _add(self, session: Any) -> _SessionTotals:
        path = getattr(session, "_model_path", None)
        named = (name for name, found in scope.named_in_scope(type(session)) if found is session)
        name = next((name for name in named if name != "self" and not name.startswith("_")), None)
        name = name or (Path(path).name if path else SESSION)
        earlier, sums = self._latest.get((name, path), (None, None))
        if sums is None or (earlier and earlier() is not None):  # one that is made anew for each call keeps its row
            provider = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
            self._sums.append(sums := _SessionTotals(name, provider))
        self._latest[name, path] = weakref.ref(session), sums
        self._by_session[session] = sums
        return sums


def _timed(original: Function, is_active: Callable[[], bool]) -> Function:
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
