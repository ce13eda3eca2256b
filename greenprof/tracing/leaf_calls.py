"""The distinct calls of modules that call no others, each with a copy of its real inputs, to be made again."""

import contextlib
import copy
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from greenprof.errors import describe
from greenprof.nested import is_leaf, is_tensor, leaves, mapped, tensors_in
from greenprof.results.records.notes import Note, warning
from greenprof.tracing import hooks
from greenprof.tracing.restoring import state_kept
from greenprof.tracing.tensors import learned_tensors

_PLAIN = (bool, int, float, str, type(None))


def _likeness(named: dict[Any, Any]) -> Any:
    """Equal for values that cost the same to work on."""
    return tuple((name, *map(_likeness_of_leaf, leaves(value, is_leaf))) for name, value in named.items())


def _likeness_of_leaf(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if is_dense else id(value)
    if isinstance(value, (*_PLAIN, torch.dtype)):
        return value
    return getattr(value, "__code__", None) or (id(value) if callable(value) else type(value))


def _likeness_of_module(module: Any, base: set[str]) -> Any:
    settings = {name: value for name, value in vars(module).items() if name not in base}
    children = tuple(_likeness_of_module(child, base) for child in module.children())
    tensors = [*learned_tensors(module).values(), *module.buffers(recurse=False)]
    return type(module), module.training, _likeness(settings), tuple(map(_likeness_of_leaf, tensors)), children


def _copied(value: Any) -> Any:
    copies: dict[int, Any] = {}  # one tensor given twice stays one
    return mapped(lambda tensor: copies.setdefault(id(tensor), tensor.detach().clone()), value, is_tensor)


@dataclass(eq=False)
class LeafCall:
    module: Any
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: dict[str, Any]
    uses: Counter[int] = field(default_factory=Counter)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that makes the call once. The user's hooks are skipped, and the module ends as it began."""
        torch, module = sys.modules["torch"], self.module
        args, kwargs = inputs = _copied(self.inputs)
        call = functools.partial(module._compiled_call_impl or module.forward, *args, **kwargs)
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


class LeafRecorder(hooks.Listener):
    """Listens from when it is made until `close`."""

    def __init__(self, find: Callable[[Any], int | None]) -> None:
        self.calls: dict[Any, LeafCall] = {}
        self.notes: list[Note] = []
        self._find, self._latest = find, threading.local()
        self._base = set(vars(sys.modules["torch"].nn.Module()))
        hooks.subscribe(self)

    def close(self) -> None:
        hooks.unsubscribe(self)

    def failed(self, error: Exception) -> None:
        text = f"Some layers' inputs could not be kept, so their energy is unknown ({describe(error)})."
        self.notes = [warning("layer_energy_missing", text)]

    def before(self, module: Any, args: tuple[Any, ...]) -> None:
        if self._find(module) is not None:
            self._latest.module = module

    def after(self, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        layer, torch = self._find(module), sys.modules["torch"]
        if layer is None or kwargs is None or getattr(self._latest, "module", None) is not module:
            return
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        key = _likeness_of_module(module, self._base), _likeness(dict(enumerate(args)) | kwargs), _likeness(autocast)
        if key not in self.calls:
            self.calls[key] = LeafCall(module, _copied((args, copy.copy(kwargs))), autocast)
        self.calls[key].uses[layer] += 1
