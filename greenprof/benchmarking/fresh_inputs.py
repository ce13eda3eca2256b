"""Copies of a call's inputs, and whether a call has changed its copy."""

import copy
import io
import pickle
import sys
import types
from typing import Any

from greenprof.analysis.output_error_outputs import as_array
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments


class _Pickler(pickle.Pickler):
    """Pickling reaches into any object. Arrays are set aside to be copied, and models and functions to be shared."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.set_aside: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> int | None:
        is_shared = callable(value) or isinstance(value, types.ModuleType) or hasattr(type(value), "get_providers")
        is_sentinel = type(value) is object
        if not is_shared and not is_sentinel and not _is_array_of_numbers(value):
            return None
        return self.set_aside.setdefault(id(value), (len(self.set_aside), value))[0]


class Snapshot:
    """Of inputs that cannot be pickled, such as an open file, only the containers and arrays are copied."""

    def __init__(self, inputs: Arguments) -> None:
        self._inputs, file = inputs, io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(inputs)
            self._pickled: bytes | None = file.getvalue()
            self._parts = [value for _, value in pickler.set_aside.values()]
            _unpickled(file.getvalue(), self._parts)  # some objects can be written and not read back
        except Exception:  # pickling runs the objects' own code
            self._pickled, self._parts = None, list(nested.leaves(inputs, nested.is_array_or_leaf))

    def fresh(self) -> Arguments:
        if self._pickled is None:
            return nested.with_copied_arrays(self._inputs)
        parts = [nested.with_copied_arrays(part) if _is_array_of_numbers(part) else part for part in self._parts]
        return _unpickled(self._pickled, parts)

    def frozen(self) -> "Snapshot":
        """One that later changes to the arrays do not reach."""
        frozen = copy.copy(self)
        frozen._parts = [nested.with_copied_arrays(part) if nested.is_array(part) else part for part in self._parts]
        return frozen

    def equals(self, other: "Snapshot") -> bool:
        is_alike = self._pickled == other._pickled and len(self._parts) == len(other._parts)
        return is_alike and all(map(_are_equal, self._parts, other._parts))


def _unpickled(pickled: bytes, parts: list[Any]) -> Arguments:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, number: parts[number]})
    return unpickler(io.BytesIO(pickled)).load()


def _is_array_of_numbers(value: Any) -> bool:
    if nested.is_tensor(value):
        return True
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return bool(value.dtype.kind in "biufc")
    return nested.is_array(value) and hasattr(type(value), "__dlpack__")


def _are_equal(first: object, second: object) -> bool:
    import numpy as np

    if not nested.is_array(first) or not nested.is_array(second):
        return first is second
    if nested.is_tensor(first) and first.layout is not sys.modules["torch"].strided:
        return True  # its dense form may not fit in memory
    ours, theirs = as_array(first), as_array(second)
    return ours is None or theirs is None or np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc")
