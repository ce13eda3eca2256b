"""Times layers on a GPU with CUDA events, which are read later, so that nothing waits per layer."""

import threading
from collections import defaultdict, deque
from typing import Any, NamedTuple

from greenprof.tracing.module_index import Layer

DEVICE_TYPE = "cuda"
_READ_EVERY = 256


class Start(NamedTuple):
    device: Any
    stream: Any
    event: Any
    allocated: int | None = None


class CudaClock:
    def __init__(self, torch: Any) -> None:
        self.busy_s: dict[Any, float] = defaultdict(float)  # in outermost calls, per device
        self._torch, self._cuda = torch, torch.cuda
        self._pending: deque[tuple[Layer, Layer | None, bool, bool, Start, Any]] = deque()
        self._spare: dict[Any, list[Any]] = defaultdict(list)
        self._latest_device: Any = None
        self._reading = threading.Lock()

    def start(self, module: Any, args: tuple[Any, ...], outer: Start | None, *, is_new: bool) -> Start | None:
        """None where the call does not run on a GPU, or is being captured into a CUDA graph."""
        if not self._cuda.is_initialized():
            return None
        device = self._device_of(module, args, outer)
        if device is None or self._cuda.is_current_stream_capturing():
            return None
        stream, self._latest_device = self._cuda.current_stream(device), device
        allocated = self._allocated(device) if is_new else None  # too slow to ask on every call
        return Start(device, stream, self._mark(device, stream), allocated)

    def now(self) -> Start | None:
        """A mark on the GPU that a layer last ran on, if any has."""
        if (device := self._latest_device) is None or self._cuda.is_current_stream_capturing():
            return None
        stream = self._cuda.current_stream(device)
        return Start(device, stream, self._mark(device, stream))

    def reuse(self, mark: Start) -> None:
        self._spare[mark.device].append(mark.event)

    def _allocated(self, device: Any) -> int | None:
        return self._cuda.memory_stats_as_nested_dict(device).get("allocated_bytes", {}).get("all", {}).get("current")

    def stop(self, start: Start, layer: Layer, caller: Layer | None, is_reentry: bool, is_first: bool) -> None:
        self._pending.append((layer, caller, is_reentry, is_first, start, self._mark(start.device, start.stream)))
        if start.allocated is not None:
            growth = (self._allocated(start.device) or 0) - start.allocated
            layer.allocated_growth_bytes = max(growth, layer.allocated_growth_bytes or growth)
        if len(self._pending) % _READ_EVERY == 0:
            self.read(wait=False)

    def read(self, *, wait: bool) -> None:
        """Move finished calls into their layers' sums, and reuse their events."""
        with self._reading:
            while self._pending:
                layer, caller, is_reentry, is_first, start, end = self._pending[0]
                if wait:
                    end.synchronize()
                elif not end.query():
                    return
                self._pending.popleft()
                elapsed_s = start.event.elapsed_time(end) / 1e3
                self._spare[start.device] += (start.event, end)
                layer.device = start.device
                layer.add_time(elapsed_s, caller, is_reentry, is_first)
                if caller is None:
                    self.busy_s[start.device] += elapsed_s

    def _mark(self, device: Any, stream: Any) -> Any:
        try:
            event = self._spare[device].pop()
        except IndexError:
            event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def _device_of(self, module: Any, args: tuple[Any, ...], outer: Start | None) -> Any:
        weights = module._parameters.values() if outer else module.parameters()
        for value in (next(iter(weights), None), *args[:1]):
            if isinstance(value, self._torch.Tensor) and value.device.type == DEVICE_TYPE:
                return value.device
        return outer.device if outer else None
