"""The distinct calls of modules that call no others, each with a copy of its real inputs, to be made again."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from greenprof.errors import describe_failure
from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_leaf, is_tensor, leaves, mapped, tensors_in
from greenprof.torch_utils.restoring import state_kept
from greenprof.torch_utils.tensors import learned_tensors
from greenprof.tracing.modules.interception import INTERCEPTION, EndedCall, Listener

if TYPE_CHECKING:
    from torch.nn import Module

_PLAIN = (bool, int, float, str, type(None))


def _likeness(named: Mapping[Any, object]) -> object:
    """Equal for values that cost the same to work on."""
    return tuple((name, *map(_likeness_of_leaf, leaves(value, is_leaf))) for name, value in named.items())


def _likeness_of_leaf(value: object) -> object:
    torch = sys.modules["torch"]
    if is_tensor(value):
        is_dense = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if is_dense else id(value)
    if isinstance(value, (*_PLAIN, torch.dtype)):
        return value
    return getattr(value, "__code__", None) or (id(value) if callable(value) else type(value))


def _likeness_of_module(module: Module, base: set[str]) -> object:
    settings = {name: value for name, value in vars(module).items() if name not in base}
    children = tuple(_likeness_of_module(child, base) for child in module.children())
    tensors = [*learned_tensors(module).values(), *module.buffers(recurse=False)]
    return type(module), module.training, _likeness(settings), tuple(map(_likeness_of_leaf, tensors)), children


def _copied(value: Any) -> Any:
    copies: dict[int, Any] = {}  # one tensor given twice stays one
    return mapped(lambda tensor: copies.setdefault(id(tensor), tensor.detach().clone()), value, is_tensor)


@dataclass(eq=False)
class LeafCall:
    module: Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: dict[str, Any]
    uses: Counter[int] = field(default_factory=Counter)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that makes the call once. The user's hooks are skipped, and the module ends as it began."""
        torch, module = sys.modules["torch"], self.module
        args, kwargs = inputs = _copied(self.inputs)
        call = functools.partial(compat.call_without_hooks(module), *args, **kwargs)
        tensors = list(tensors_in(inputs))
        with contextlib.ExitStack() as undo:
            undo.enter_context(state_kept(module))
            for buffer in module.buffers():
                buffer.data = buffer.data.clone()
            for device, dtype in self.autocast.items():
                undo.enter_context(torch.autocast(device, dtype))
            call()
            settled = _copied(tensors)
            call()
            drifting = [(now, then) for now, then in zip(tensors, settled, strict=True) if not torch.equal(now, then)]

            def renewed() -> Any:  # repeated in place, a step such as x *= 2 would soon work on infinities
                for now, then in drifting:
                    now.copy_(then)
                return call()

            yield renewed if drifting else call


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.modules: list[Module] = []
        self.latest: Module | None = None


class LeafRecorder(Listener):
    """Listens from when it is made until `close`. `row_of` gives the row of the last in a chain of calls."""

    def __init__(self, row_of: Callable[[list[Module]], int | None]) -> None:
        self.calls: dict[object, LeafCall] = {}
        self.notes: list[Note] = []
        self._row_of, self._open = row_of, _OpenCalls()
        self._base = set(vars(sys.modules["torch"].nn.Module()))
        INTERCEPTION.subscribe(self)

    def close(self) -> None:
        INTERCEPTION.unsubscribe(self)

    def failed(self, error: Exception) -> None:
        text = f"Some layers' inputs could not be kept, so their energy is unknown ({describe_failure(error)})."
        self.notes = [warning("layer_energy_missing", text)]

    def before(self, module: Module) -> None:
        self._open.modules.append(module)
        if self._row_of(self._open.modules) is not None:
            self._open.latest = module

    def after(self, module: Module, call: EndedCall) -> None:
        layer, torch = self._row_of(self._open.modules), sys.modules["torch"]
        self._open.modules.pop()
        if layer is None or call.has_raised or self._open.latest is not module:
            return
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        args, kwargs = call.args, call.kwargs
        key = _likeness_of_module(module, self._base), _likeness(dict(enumerate(args)) | kwargs), _likeness(autocast)
        if key not in self.calls:
            self.calls[key] = LeafCall(module, _copied((args, copy.copy(kwargs))), autocast)
        self.calls[key].uses[layer] += 1
