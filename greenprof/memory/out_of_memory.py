"""Finds what was alive when memory ran out, and where. The error's traceback still holds it all as the block ends."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from greenprof._util.stacks import locals_of
from greenprof.errors import describe
from greenprof.memory import allocations
from greenprof.memory.allocations import Owner
from greenprof.memory.locations import LineFinder, Location, Namer
from greenprof.memory.model_state import ModelState
from greenprof.memory.tracker import MemoryTracker
from greenprof.results.records.memory import EARLIER_ERROR, INPUTS, MemoryKind, OutOfMemory, PhaseName
from greenprof.results.units import factor_of
from greenprof.system import memory_limit
from greenprof.torch_utils import autograd, compat, devices
from greenprof.torch_utils.nested import tensors_in
from greenprof.torch_utils.tensors import all_instances, allocated_bytes, device_of, storages_of
from greenprof.tracing.libraries import transformers
from greenprof.tracing.libraries.transformers import cache_in, cache_storages
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.module_tree import ModuleInfo
from greenprof.tracing.tracer import LayerTracer

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

# As torch's CPU, CUDA and MPS allocators, NumPy and ONNX Runtime word it.
_ASKED = re.compile(r"(?:to allocate|requested buffer of size) (\d+(?:\.\d*)?) ?([KMGTPE]i?B|bytes)?", re.IGNORECASE)
_GPU = re.compile(r"\bGPU (\d+)")
_LARGER_UNITS = {"pib": 1 << 50, "eib": 1 << 60}

Label = tuple["UntypedStorage", MemoryKind, Owner, str | None]


def describe_out_of_memory(
    error: BaseException,
    tracer: LayerTracer | None,
    state: ModelState | None,
    tracker: MemoryTracker | None,
    lines: LineFinder,
    name_of: Namer,
) -> OutOfMemory:
    """Makes the record of an out-of-memory error: what was asked for, what was alive, and what the work was doing."""
    frames = list(traceback.walk_tb(error.__traceback__))
    device = _device_in(describe(error))
    work = _FailedWork([frame for frame, _ in frames], tracer, state, _earlier_frames(error))
    sizes: dict[int, allocations.Item] = {}
    for storage, kind, owner, detail in list(work.labels(tracker)):  # a list, so that no `id` is used twice
        if device_of(storage) == device:
            sizes.setdefault(id(storage), (device, kind, owner, detail, allocated_bytes(storage.nbytes(), device)))
    used_bytes, capacity_bytes = _use_and_capacity(device)
    return OutOfMemory(
        device=device,
        asked_bytes=_asked_bytes(describe(error)),
        capacity_bytes=capacity_bytes,
        used_bytes=used_bytes,
        place=Location(work.phase, work.owner(), lines.lines_in(reversed(frames))).as_place(name_of),
        alive=allocations.memory_rows(sizes.values(), name_of),
        batch_size=work.batch_size(),
        is_training=work.is_training(),
        records_graph=bool(work.kept),
        has_fp32_weights=_is_mostly_fp32(work.weights),
        has_fp32_activations=_is_mostly_fp32(work.kept or work.in_forward),
        uses_checkpoints=work.uses_checkpoints(),
    )


class _FailedWork:
    """The work that ran out of memory, as the frames of its traceback show it, outermost first."""

    def __init__(
        self, frames: list[FrameType], tracer: LayerTracer | None, state: ModelState | None, earlier: list[FrameType]
    ) -> None:
        self._tracer, self._state = tracer, state
        self._torch = torch = devices.loaded_torch()
        self._running = {str(frame.f_globals.get("__name__")) for frame in frames}
        scopes = [(frame.f_code.co_name, _variables_of(frame)) for frame in frames] if torch else []
        self._forwards = [variables for name, variables in scopes if name == "forward" and self._is_module(variables)]
        self._tensors, optimizers = all_instances() if torch else ([], [])
        if state:
            state.add_optimizers(optimizers)
        self.phase = self._phase([variables.get("self") for _, variables in scopes])
        self.weights = [tensor for tensor in self._tensors if compat.is_weight(tensor)]
        # An earlier error's traceback keeps its step alive. What this step's own frames reach is not that.
        own = {id(one) for one in _reached_from(frames)} if earlier and torch else set()
        self._earlier = [one for one in _reached_from(earlier) if id(one) not in own] if torch else []
        self._earlier = [one for one in self._earlier if not compat.is_weight(one)]
        of_earlier = {id(storage) for one in self._earlier for storage in storages_of(one)}
        kept = (tensor for tensor in _kept_for_backward(self._tensors) if not compat.is_weight(tensor))
        self.kept = (
            [one for one in kept if of_earlier.isdisjoint(map(id, storages_of(one)))] if of_earlier else list(kept)
        )
        self.in_forward = [tensor for variables in self._forwards for tensor in tensors_in(variables)]

    def _is_module(self, variables: dict[str, Any]) -> bool:
        return self._torch is not None and issubclass(type(variables.get("self")), self._torch.nn.Module)

    def _phase(self, selves: list[object]) -> PhaseName:
        if "torch.autograd" in self._running:
            return "backward"
        if "torch.utils.data.dataloader" in self._running:
            return "data"
        if self._forwards:
            return "forward"
        is_in_step = self._torch and any(issubclass(type(one), self._torch.optim.Optimizer) for one in selves)
        return "optimizer" if is_in_step else "other"

    def owner(self) -> CallSite | ModuleInfo | None:
        """Gives the layer that was running."""
        if self._tracer is None:
            return None
        if self.phase == "backward" and not self._forwards:
            return self._tracer.last_backward_owner
        members = [self._tracer.calls.modules.find(variables["self"]) for variables in self._forwards]
        known = [member for member in members if member]
        return next((member for member in reversed(known) if member.parent), known[0] if known else None)

    def labels(self, tracker: MemoryTracker | None) -> Iterator[Label]:
        """Gives each live storage with what it is for. One may come several times, and its first label holds."""
        for storage, kind, owner in self._state.storages() if self._state else ():
            yield storage, kind, owner, None
        yield from ((storage, "other", None, EARLIER_ERROR) for one in self._earlier for storage in storages_of(one))
        if not self.kept:
            for cached in cache_storages([cache_in(variables) for variables in self._forwards]):
                yield cached, "cache", None, None
        for block in tracker.alive() if tracker else ():
            if (alive := block()) is not None:
                yield alive, block.kind, block.owner, block.detail
        groups: list[tuple[list[Tensor], MemoryKind, str | None]] = [
            (self.weights, "weights", None),
            (self._inputs(), "other", INPUTS),
            (self.kept + self.in_forward, "activations", None),
            (self._tensors, "other", None),
        ]
        for tensors, kind, detail in groups:
            yield from ((storage, kind, None, detail) for tensor in tensors for storage in storages_of(tensor))

    def _inputs(self) -> list[Tensor]:
        """Lists those of the outermost call's arguments that no operator of the model has replaced."""
        if not self._forwards:
            return []
        variables = self._forwards[0]
        code = getattr(type(variables["self"]).forward, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code and code.co_argcount > 1 else variables
        return [one for one in tensors_in([variables.get(name) for name in names]) if one.grad_fn is None]

    def batch_size(self) -> int | None:
        tensors = self._inputs() + self.in_forward
        return next((int(one.shape[0]) for one in tensors if one.dim() > 1 and not one.is_nested), None)

    def is_training(self) -> bool:
        has_trained = self.phase in ("backward", "optimizer") or bool(self._tracer and self._tracer.has_backward)
        if not self._forwards:  # as in a loss
            sites = self._tracer.calls.sites if self._tracer else []
            return has_trained or (bool(self.kept) and any(site.training for site in sites))
        return self.phase == "backward" or (bool(self.kept) and bool(self._forwards[0]["self"].training))

    def uses_checkpoints(self) -> bool:
        members = self._tracer.calls.modules.members if self._tracer else []
        modules = [module for member in members if (module := member.module()) is not None]
        return transformers.is_on(modules) or "torch.utils.checkpoint" in self._running


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Gives a frame's variables. A `forward` has its module as `self`, whatever its first argument is called."""
    variables, code = locals_of(frame), frame.f_code
    is_a_method = code.co_name == "forward" and code.co_argcount
    return variables | {"self": variables.get(code.co_varnames[0])} if is_a_method else variables


def _earlier_frames(error: BaseException) -> list[FrameType]:
    """Gives the frames of the last error that Python or the notebook showed, if that is another one."""
    last = getattr(sys, "last_value", None)
    earlier = getattr(sys, "last_traceback", None) if last is not error else None
    return [frame for frame, _ in traceback.walk_tb(earlier)]


def _reached_from(frames: list[FrameType]) -> list[Tensor]:
    """Lists the tensors in the variables of these functions, and those that their autograd graphs keep."""
    functions = (frame for frame in frames if frame.f_code.co_name != "<module>")
    held = [tensor for frame in functions for tensor in tensors_in(locals_of(frame))]
    return held + _kept_for_backward(held)


def _kept_for_backward(tensors: list[Tensor]) -> list[Tensor]:
    """Lists the tensors that are part of an autograd graph, and those that the graphs have saved."""
    if not tensors:
        return []
    with compat.without_subclass_code():
        results = [tensor for tensor in tensors if tensor.grad_fn is not None]
        nodes = autograd.nodes_behind(tensor.grad_fn for tensor in results)
    return results + [tensor for _, node in nodes for tensor in autograd.kept_by(node)]


def _is_mostly_fp32(tensors: list[Tensor]) -> bool:
    if not tensors:
        return False
    torch = sys.modules["torch"]
    plain = [one for one in tensors if type(one) in (torch.Tensor, torch.nn.Parameter) and one.is_floating_point()]
    wide = sum(one.numel() for one in plain if one.dtype is torch.float32)
    return 2 * wide > sum(one.numel() for one in plain)


def _asked_bytes(message: str) -> int | None:
    """Reads the size of the failed allocation from the error's message."""
    if (match := _ASKED.search(message)) is None:
        return None
    unit = (match[2] or "bytes").lower()
    return round(float(match[1]) * (factor_of(unit, "B") or _LARGER_UNITS.get(unit, 1)))


def _device_in(message: str) -> str:
    """Reads the device that ran out from the error's message."""
    if gpu := _GPU.search(message):
        return f"cuda:{gpu[1]}"
    return "mps:0" if "MPS" in message else "cuda:0" if "CUDA" in message or "HIP" in message else "cpu"


def _use_and_capacity(device: str) -> tuple[int | None, int | None]:
    if device == "cpu":
        return memory_limit.resident_bytes(), memory_limit.read().limit_bytes
    index = int(device.partition(":")[2])
    if not device.startswith("cuda") or index not in devices.cuda_devices_in_use():
        return None, None
    free_bytes, total_bytes = devices.cuda().mem_get_info(index)
    return total_bytes - free_bytes, total_bytes
