"""Puts back what calling a model may change."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import io
import itertools
import logging
import random
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

from greenprof._util.origins import is_users
from greenprof.torch_utils import compat
from greenprof.torch_utils.devices import loaded_torch
from greenprof.torch_utils.nested import is_tensor, tensors_in
from greenprof.torch_utils.tensors import storages_of

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage
    from torch.nn import Module

_CHUNK_BYTES = 1 << 20
_MOST_BYTES_OF_WEIGHTS = 64 << 20
_MOST_LOOKED_INTO = 1000


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Restores the random state of Python, NumPy and torch on leaving."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state(legacy=False))
        if torch := loaded_torch():
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextlib.contextmanager
def state_kept(model: Module, *, depth: int = 1) -> Iterator[None]:
    """Restores every module's attributes, such as its mode and caches, and which storage each weight and buffer has.

    `depth` is how far it looks into the lists, dicts and plain objects among those attributes.
    """
    attributes: list[tuple[Any, Any]] = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers = _containers_in([value for _, saved in attributes for value in saved.values()], depth)
    tensors = [*model.parameters(), *model.buffers()]
    data = [(tensor, tensor.data) for tensor in tensors if not sys.modules["torch"].nn.parameter.is_lazy(tensor)]
    try:
        yield
    finally:
        for live, saved in attributes + containers:
            if isinstance(live, list):
                live[:] = saved
            elif len(live) != len(saved) or any(live.get(key, saved) is not value for key, value in saved.items()):
                live.clear()
                live.update(saved)
        for tensor, before in data:
            if type(before) is sys.modules["torch"].Tensor:
                tensor.data = before


def values_kept(model: Module) -> contextlib.AbstractContextManager[None]:
    """Restores the values of the model's tensors that a call may write to."""
    return storages_kept(_writable_storages(model))


@contextlib.contextmanager
def storages_kept(kept: Iterable[UntypedStorage]) -> Iterator[None]:
    """Restores the bytes in these storages. The copies wait in a temporary file, and so take no memory."""
    storages = [(one, one.nbytes()) for one in kept if _has_data(one)]
    file: IO[bytes]
    with contextlib.ExitStack() as undo:
        try:
            file = undo.enter_context(tempfile.SpooledTemporaryFile(_CHUNK_BYTES))
            _write(storages, file)
        except OSError:  # the disk is full, or cannot be written to
            with contextlib.suppress(OSError):
                undo.close()
            _write(storages, file := io.BytesIO())
        undo.callback(_read_back, storages, file)
        yield


def _writable_storages(model: Module) -> list[UntypedStorage]:
    """Lists the storages to save. Inference seldom writes to weights, so the largest are left out."""
    torch = sys.modules["torch"]

    def storages_in(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
        made = (tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
        return {id(one): one for tensor in made for one in storages_of(tensor) if _has_data(one)}

    weights = storages_in(model.parameters())
    attributes = [value for module in model.modules() for value in vars(module).values()]
    # These are the buffers, and the tensors that a module keeps without registering them, such as a KV cache.
    kept = {key: one for key, one in storages_in(tensors_in(attributes)).items() if key not in weights}
    kept |= storages_in(model.buffers())
    embeddings = (one for one in model.modules() if isinstance(one, torch.nn.Embedding | torch.nn.EmbeddingBag))
    kept |= storages_in(one.weight for one in embeddings if one.max_norm is not None)  # a lookup rescales its rows
    by_size = sorted(weights.values(), key=lambda one: one.nbytes())
    totals = itertools.accumulate(one.nbytes() for one in by_size)
    kept |= {id(one): one for one, total in zip(by_size, totals, strict=True) if total <= _MOST_BYTES_OF_WEIGHTS}
    return list(kept.values())


def _has_data(storage: UntypedStorage) -> bool:
    try:
        return storage.device.type in ("cpu", "cuda", "mps", "xpu") and bool(storage.data_ptr())
    except RuntimeError:  # it is a wrapper's, whose data is elsewhere
        return False


def _chunks(storages: list[tuple[UntypedStorage, int]]) -> Iterator[Tensor]:
    """Yields the storages piece by piece as views of their bytes, which serve for any type and any strides."""
    torch = sys.modules["torch"]
    for storage, size in storages:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (size,))
        yield from whole.split(_CHUNK_BYTES)


def _as_bytes(chunk: Tensor) -> bytes:
    """Copies a chunk without NumPy, since torch never again resizes a storage that NumPy has seen."""
    on_host = chunk.cpu()
    return ctypes.string_at(on_host.data_ptr(), len(on_host))


def _write(storages: list[tuple[UntypedStorage, int]], file: IO[bytes]) -> None:
    for chunk in _chunks(storages):
        file.write(_as_bytes(chunk))
    file.flush()


def _read_back(storages: list[tuple[UntypedStorage, int]], file: IO[bytes]) -> None:
    """Restores only the chunks that have changed, since the rest may be mapped from a file that is read-only."""
    torch = sys.modules["torch"]
    file.seek(0)
    for chunk in _chunks(storages):
        if (before := file.read(len(chunk))) != _as_bytes(chunk):
            chunk.copy_(torch.frombuffer(bytearray(before), dtype=torch.uint8))


@contextlib.contextmanager
def stored_fakes_removed(model: Module) -> Iterator[None]:
    """Restores each variable, list and dict in which the user's hooks or `forward` store a fake tensor."""
    hook_tables = [vars(module).get(name, {}) for module in model.modules() for name in compat.HOOK_TABLES]
    hooks = [hook for table in (*hook_tables, *compat.global_hook_tables()) for hook in table.values()]
    forwards = {inspect.getattr_static(kind, "forward") for kind in set(map(type, model.modules()))}
    functions, values = _functions_and_values([*hooks, *forwards])
    cells = [(cell, _contents_of(cell)) for function in functions for cell in function.__closure__ or ()]
    values += [value for _, value in cells]
    values += [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    namespaces = {id(function.__globals__): function.__globals__ for function in functions}.values()
    containers = _containers_in(values, depth=3) + [(names, names.copy()) for names in namespaces]

    def holds_fakes(value: object) -> bool:
        return any(map(compat.is_fake, tensors_in(value)))

    try:
        yield
    finally:
        for cell, before in cells:
            if _contents_of(cell) is not before and holds_fakes(cell.cell_contents):
                cell.cell_contents = before
        for live, saved in containers:
            if isinstance(live, list):
                known = set(map(id, saved))
                if any(id(item) not in known and holds_fakes(item) for item in live):
                    live[:] = saved
                continue
            for key in [key for key, now in list(live.items()) if now is not saved.get(key) and holds_fakes(now)]:
                if key in saved:
                    live[key] = saved[key]
                else:
                    del live[key]


def _functions_and_values(callables: list[Any]) -> tuple[list[types.FunctionType], list[Any]]:
    """Finds the user's own functions behind these callables, and the objects that they are bound to."""
    functions, values = [], []
    for one in callables:
        if isinstance(one, functools.partial):
            callables.append(one.func)
            values += [*one.args, *one.keywords.values()]
        elif isinstance(one, types.MethodType):
            callables.append(one.__func__)
            values.append(getattr(one.__self__, "__dict__", None))
        elif not isinstance(one, types.FunctionType):
            values.append(getattr(one, "__dict__", None))
        elif is_users(one.__code__.co_filename):
            functions.append(one)
            values += one.__defaults__ or ()
    return functions, values


def _contents_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _containers_in(values: list[Any], depth: int) -> list[tuple[Any, Any]]:
    """Finds the lists and dicts among these values, down to `depth`, and pairs each with a copy of it."""
    found: dict[int, tuple[Any, Any]] = {}
    for _ in range(depth):
        if depth > 1:
            plain = (one for one in values if hasattr(one, "__dict__") and not callable(one) and not is_tensor(one))
            values += [vars(one) for one in plain if not isinstance(one, dict | types.ModuleType | logging.Logger)]
        new = {id(one): (one, one.copy()) for one in values if isinstance(one, dict | list) and id(one) not in found}
        found |= new
        small = (saved for _, saved in new.values() if len(saved) <= _MOST_LOOKED_INTO and depth > 1)
        values = [item for saved in small for item in (saved.values() if isinstance(saved, dict) else saved)]
    return list(found.values())
