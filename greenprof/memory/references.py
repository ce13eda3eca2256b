"""Finds the memory that an object keeps alive, by following its references without running any of the user's code.

It goes through the garbage collector, and reads what that cannot see through the base classes' own descriptors.
"""

import collections
import gc
import itertools
import mmap
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from greenprof.results.records.notes import Failures
from greenprof.torch_utils import autograd, compat
from greenprof.torch_utils.tensors import allocated_bytes, device_of, storages_of

_CHUNK = 2000
_SCALARS = frozenset(map(id, [type(None), bool, int, float, complex, str, bytes, range]))
_ENDS = (types.ModuleType, type, types.CodeType)
# Their objects lead to the whole kernel, which no variable is to blame for.
_PLUMBING = ("IPython", "ipykernel", "traitlets", "zmq", "tornado", "logging", "_pytest", "greenprof")
_ARROW = ("Table", "RecordBatch", "ChunkedArray")


class Buffer(NamedTuple):
    """A range of memory on one device."""

    device: str
    address: int
    size: int


Contents = tuple[list[Buffer], Iterable[object]]  # the memory that an object owns, and the objects that it holds


class ReferenceWalker:
    """The state that all walks share: the namespaces at which they stop, and how to read each type."""

    def __init__(self, namespaces: Iterable[dict[str, Any]], failures: Failures) -> None:
        self.failures = failures
        modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
        self.namespaces = {id(namespace) for namespace in (*namespaces, *map(vars, modules))}
        self._readers: dict[int, Callable[[Any], Contents] | None] = {}

    def reader_for(self, kind: type) -> Callable[[Any], Contents] | None:
        """Gives the function that looks inside objects of this type, or None if the walk stops at them."""
        if id(kind) not in self._readers:
            self._readers[id(kind)] = _reader_for(kind)
        return self._readers[id(kind)]


class Walk:
    """Collects the buffers that some objects lead to. Each `advance` is short, so a huge walk cannot starve others."""

    def __init__(self, walker: ReferenceWalker, roots: list[object]) -> None:
        self.buffers: set[Buffer] = set()
        self.is_whole = True
        self._walker = walker
        self._seen: dict[int, object] = {}  # the objects too, so that no `id` is used twice
        self._waiting: list[Iterator[object]] = [iter(roots)]

    @property
    def is_done(self) -> bool:
        return not self._waiting

    def advance(self) -> None:
        for _ in range(_CHUNK // 100):
            if not self._waiting:
                return
            items = self._waiting.pop()
            try:
                chunk = list(itertools.islice(items, _CHUNK))
            except RuntimeError:  # another thread changed a dict
                self.is_whole, chunk = False, []
            if len(chunk) == _CHUNK:
                self._waiting.insert(0, items)
            if type(items).__name__ == "flatiter":  # the text of a DataFrame's column of objects
                self.buffers.update(Buffer("cpu", id(one), sys.getsizeof(one)) for one in chunk if type(one) is str)
            if not _SCALARS.issuperset(map(id, map(type, chunk))):
                self._visit(chunk)

    def _visit(self, chunk: list[object]) -> None:
        walker, seen = self._walker, self._seen
        for value in chunk:
            if id(type(value)) in _SCALARS or id(value) in seen or id(value) in walker.namespaces:
                continue
            seen[id(value)] = value
            try:
                if read := walker.reader_for(type(value)):
                    owned, held = read(value)
                    self.buffers.update(owned)
                    self._waiting.append(iter(held))
            except Exception as error:  # as with an array of a library of another version
                walker.failures.add("Reading an object's memory", error)


def _reader_for(kind: type) -> Callable[[Any], Contents] | None:
    package = str(type.__dict__["__module__"].__get__(kind)).partition(".")[0]
    if package == "IPython" and kind.__name__ == "ExecutionResult":  # it has a failed cell's exception
        return _referents
    if issubclass(kind, _ENDS) or package in _PLUMBING:
        return None
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]
    torch, numpy, arrow = map(sys.modules.get, ("torch", "numpy", "pyarrow"))
    if torch and issubclass(kind, torch.Tensor):
        return _with_referents(_contents_of_tensor)
    if torch and kind is torch.UntypedStorage:
        return _contents_of_storage
    if torch and _is_node(kind):
        return _with_referents(_contents_of_node)
    if torch and compat.is_saved_slot(kind):
        return _contents_of_saved_slot
    if numpy and issubclass(kind, numpy.ndarray):
        return of_array if kind is numpy.ndarray else _with_referents(of_array)
    if arrow and package == "pyarrow" and issubclass(kind, (arrow.Array, *(getattr(arrow, name) for name in _ARROW))):
        return _contents_of_arrow
    return _referents


def _is_node(kind: type) -> bool:
    """Says whether this is the type of a node in autograd's graph."""
    bases = type.__dict__["__mro__"].__get__(kind)
    return any(type(vars(base).get("next_functions")) is types.GetSetDescriptorType for base in bases)


def _referents(value: object) -> Contents:
    return [], gc.get_referents(value)


def _with_referents(read: Callable[[Any], Contents]) -> Callable[[Any], Contents]:
    """Extends a reader with what the garbage collector sees, such as an object's attributes."""

    def read_both(value: object) -> Contents:
        owned, held = read(value)
        return owned, itertools.chain(held, gc.get_referents(value))

    return read_both


def _contents_of_tensor(tensor: Any) -> Contents:
    buffers = [buffer for storage in storages_of(tensor) for buffer in _contents_of_storage(storage)[0]]
    node = sys.modules["torch"].Tensor.grad_fn.__get__(tensor)
    return buffers, [compat.gradient_of(tensor), node]


def _contents_of_storage(storage: Any) -> Contents:
    if (device := device_of(storage)) is None:
        return [], ()
    try:
        return [Buffer(device, storage.data_ptr(), allocated_bytes(storage.nbytes(), device))], ()
    except RuntimeError:  # it only stands in for data that is elsewhere
        return [], ()


def _contents_of_node(node: Any) -> Contents:
    return [], [*autograd.kept_by(node), *autograd.nodes_before(node), *compat.unpack_hooks_of(node)]


def _contents_of_saved_slot(slot: Any) -> Contents:
    """Gives the tensor in one of autograd's saved slots, where a checkpoint keeps its inputs."""
    try:
        return [], [getattr(slot, "data", None)]
    except RuntimeError:  # already freed
        return [], ()


def of_array(array: Any) -> Contents:
    """Gives a NumPy array's memory, or the base that a view keeps alive. A mapped file does not count."""
    ndarray = sys.modules["numpy"].ndarray
    base, plain = ndarray.base.__get__(array), ndarray.view(array, ndarray)
    if issubclass(type(base), ndarray | mmap.mmap):
        return [], [base]
    # A window or a broadcast shows the same memory many times, so its extent counts and not its `nbytes`.
    reaches = [stride * (length - 1) for length, stride in zip(plain.shape, plain.strides, strict=True)]
    start = plain.__array_interface__["data"][0] + sum(reach for reach in reaches if reach < 0)
    buffer = Buffer("cpu", start, sum(map(abs, reaches)) + plain.itemsize if plain.size else 0)
    return [buffer], plain.flat if plain.dtype == object else [base]


def _contents_of_arrow(data: Any) -> Contents:
    """Gives the buffers of a pyarrow array or table, in which pandas keeps its text."""
    if hasattr(data, "columns"):
        return [], data.columns
    if hasattr(data, "chunks"):
        return [], data.chunks
    return [Buffer("cpu", buffer.address, buffer.size) for buffer in data.buffers() if buffer is not None], ()


def _contents_of_frame(frame: types.FrameType) -> Contents:
    """Gives a frame's variables. Reading `f_locals` would make a copy of them that keeps them alive."""
    others = (frame.f_globals, frame.f_builtins, frame.f_back)
    return [], [value for value in gc.get_referents(frame) if not any(value is other for other in others)]


def _contents_of_function(function: types.FunctionType) -> Contents:
    return [], [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]


# The collector would make a list of a container's items, and there may be millions of them.
_CONTAINERS: dict[type, Callable[[Any], Contents]] = {
    **dict.fromkeys((list, tuple, set, frozenset, collections.deque), lambda items: ([], items)),
    dict: lambda items: ([], itertools.chain(items.values(), items)),
    types.FrameType: _contents_of_frame,
    types.FunctionType: _contents_of_function,
}
