"""Leaves the memory that other trials or candidates have kept in this process out of a benchmark's peaks."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from greenprof.results.benchmark import Benchmark
from greenprof.results.records.usage import GpuRow
from greenprof.results.units import quantity
from greenprof.runtimes.protocol import Runtime
from greenprof.torch_utils import devices
from greenprof.torch_utils.example_inputs import is_module
from greenprof.torch_utils.nested import tensors_in
from greenprof.torch_utils.tensors import all_instances, storages_of

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

# Bytes by device and measure. Subtracting one from another leaves only what has grown.
MemoryLevel = Counter[tuple[str, str]]

_RSS = ("cpu", "resident")
_NEGLIGIBLE_BYTES = 8 << 20  # Python's own heap moves by this much
# psutil's `memory_maps` gives the same, but takes over twice as long, and a comparison asks three times a candidate.
_LIBRARY_RSS = re.compile(rb"\.so(?:\..*)?\n(?:.*\n){1,3}?Rss: +(\d+) kB")


def level_now() -> MemoryLevel:
    """Reads what the process holds once the allocators have given back all they can. What fails is left out."""
    level: MemoryLevel = Counter()
    with contextlib.suppress(Exception):
        devices.release_cache()
        for index in devices.cuda_devices_in_use():
            stats = devices.cuda().memory_stats_as_nested_dict(index)
            for measure in ("allocated", "reserved"):
                level[f"cuda:{index}", measure] = stats[f"{measure}_bytes"]["all"]["current"]
    with contextlib.suppress(Exception):
        trim_heap()
        level[_RSS] = psutil.Process().memory_info().rss - _code_bytes()
    return level


def trim_heap() -> None:
    """Makes glibc give back freed memory, which would otherwise hide what the next call needs."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def _code_bytes() -> int:
    """Gives the resident size of shared libraries. The first work reads them in, but all work needs them."""
    maps = Path("/proc/self/smaps").read_bytes() if sys.platform == "linux" else b""
    return 1024 * sum(map(int, _LIBRARY_RSS.findall(maps)))


def growth(before: MemoryLevel, after: MemoryLevel) -> MemoryLevel:
    """Gives the increase between two levels. A GPU with no earlier level was unused, but such an RSS is unknown."""
    grown = (after - before).items()
    return Counter({key: size for key, size in grown if size > _NEGLIGIBLE_BYTES and (key != _RSS or _RSS in before)})


def leave_out(result: Benchmark, kept: MemoryLevel) -> None:
    """Subtracts the memory that other work has kept from a result's peaks, in place."""
    if result.peak_rss_bytes and kept[_RSS]:
        result.peak_rss_bytes = max(result.peak_rss_bytes - kept[_RSS], result.peak_rss_delta_bytes or 0)
        left_out = f"It leaves out {quantity(kept[_RSS], 'B')} that other work had kept in the process."
        result.peak_rss_method = f"{result.peak_rss_method} {left_out}"
    if kept.keys() - {_RSS}:
        result.records = dataclasses.replace(
            result.records, gpus=[_gpu_without(row, kept) for row in result.records.gpus]
        )


def _gpu_without(row: GpuRow, kept: MemoryLevel) -> GpuRow:
    indices = {uuid: index for index, uuid in enumerate(devices.cuda_uuids())}
    index = indices.get((row.uuid or "").partition("-")[2])
    device = row.gpu if index is None else f"cuda:{index}"
    allocated, reserved = kept[device, "allocated"], kept[device, "reserved"]
    return dataclasses.replace(
        row,
        peak_allocated_bytes=row.peak_allocated_bytes and max(0, row.peak_allocated_bytes - allocated),
        peak_reserved_bytes=row.peak_reserved_bytes and max(0, row.peak_reserved_bytes - reserved),
        used_bytes=row.used_bytes and max(0, row.used_bytes - reserved),
        free_bytes=None if row.free_bytes is None else row.free_bytes + reserved,
    )


class Trials:
    """Follows the memory that each of a series of trials leaves behind. Make it before the first trial."""

    def __init__(self) -> None:
        gc.collect()
        self._first_storages = weakref.WeakValueDictionary(_live_storages())
        self._first_level = level_now()
        self._level, self._kept = self._first_level, MemoryLevel()
        self._kept_storages: list[tuple[weakref.ref[UntypedStorage], MemoryLevel]] = []
        self._is_first = True

    def begin(self) -> None:
        """Notes what earlier trials have kept. Call it before a trial is built, once nothing refers to the last."""
        if self._is_first:
            self._is_first = False
            return
        self._level, self._kept_storages = level_now(), []
        if growth(self._first_level, self._level):  # a collection is slow, and most trials leave nothing
            gc.collect()
            new = (one for key, one in _live_storages().items() if key not in self._first_storages)
            self._kept_storages = [(weakref.ref(one), _size_of(one)) for one in new]
            self._level = level_now()
        self._kept = growth(self._first_level, self._level)

    def kept_by_earlier(self, runtime: Runtime) -> MemoryLevel:
        """Gives what earlier trials have kept, less what the finished trial has freed or has used as its own."""
        if not self._kept:
            return self._kept
        own = _storages_in([*_weights_of(runtime.model), *tensors_in(tuple(runtime.inputs))])
        gone = sum((size for ref, size in self._kept_storages if ref() is None or id(ref()) in own), MemoryLevel())
        # A fall shows that a cache has dropped an earlier trial's entry for this one's, whose size is then unknown.
        fallen = growth(level_now(), self._level).keys() - gone.keys()
        left = (self._kept - gone).items()
        return Counter({key: size for key, size in left if key not in fallen and size > _NEGLIGIBLE_BYTES})


def _size_of(storage: UntypedStorage) -> MemoryLevel:
    device = str(storage.device)
    keys = [_RSS] if device == "cpu" else [(device, "allocated"), (device, "reserved")]
    return Counter(dict.fromkeys(keys, storage.nbytes()))


def _live_storages() -> dict[int, UntypedStorage]:
    with contextlib.suppress(Exception):  # without them, the levels alone decide
        return _storages_in(all_instances().tensors) if devices.loaded_torch() else {}
    return {}


def _storages_in(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    return {id(one): one for tensor in tensors for one in storages_of(tensor)}


def _weights_of(work: object) -> list[Tensor]:
    """Finds the weights of a module, or of the modules that a function, a method or a partial holds."""
    held, modules = [work], list[Any]()
    for _ in range(4):  # a function, its closure, a cell, and what is in that
        modules += filter(is_module, held)
        held = gc.get_referents(*(one for one in held if not is_module(one) and not _may_hold_others(one)))
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


def _may_hold_others(value: object) -> bool:
    """Says whether a value could be globals, a class or a cache, which may hold other trials' models too."""
    return type(value) in (dict, list) or isinstance(value, type)
