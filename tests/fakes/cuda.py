"""A GPU that queues work: a launch returns at once, and the work finishes later, on a simulated clock.

It stands behind `torch.cuda`'s own functions. `RealGpu` offers the same methods on real hardware, so that one test
serves both.
"""

import collections
import threading
import time
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAUNCH_S, EVENT_S = 5e-6, 3e-6  # what the host spends on launching a kernel, and on recording an event
NEW_EVENT_S, QUERY_S, ELAPSED_S, STATS_S = 5e-6, 1e-6, 2e-6, 5e-5  # and on torch's other calls
QUEUE_LENGTH = 1024  # the host blocks once this many kernels and events are waiting


class Stream:
    def __init__(self, index):
        self.index, self.free_at = index, 0.0
        self.starts = collections.deque(maxlen=QUEUE_LENGTH)

    def query(self):
        return not self.starts


class Allocator:
    """torch's counts for one device. What it has reserved, it keeps."""

    def __init__(self):
        self.current = self.peak = self.reserved = self.freed = 0

    def take(self, size):
        self.current += size
        self.peak, self.reserved = max(self.peak, self.current), max(self.reserved, self.current)

    def give_back(self, size):
        self.current -= size
        self.freed += size

    def reset_peak(self):
        self.peak = self.current

    def stats(self):
        return {
            "allocated_bytes": {"all": {"current": self.current, "peak": self.peak, "freed": self.freed}},
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.reserved}},
        }


class TensorsOnGpu(TorchDispatchMode):
    """Charges each storage that an operator makes to an allocator, until it is freed."""

    def __init__(self, allocator):
        super().__init__()
        self._allocator, self._alive = allocator, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if torch.is_tensor(one)):
            if id(storage) not in self._alive:
                self._alive.add(id(storage))
                self._allocator.take(storage.nbytes())
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        return result

    def _freed(self, key, size):
        self._alive.remove(key)
        self._allocator.give_back(size)


class FakeGpu:
    tolerance = 0.03

    def __init__(self, clock, monkeypatch, count=2):
        self.clock, self.count, self.sleep = clock, count, clock.sleep
        self.streams = [Stream(index) for index in range(count)]
        self.events_made = self.events_recorded = self.waits = 0
        self.is_capturing = self.has_failed = False
        self._used, self._latest = set(), self.streams[0]
        self.allocators = [Allocator() for _ in range(count)]
        functions = {
            "is_initialized": lambda: bool(self._used),
            "device_count": lambda: count,
            "current_stream": self.streams.__getitem__,
            "Stream": Stream,
            "Event": lambda enable_timing=False: Event(self, enable_timing),
            "synchronize": lambda index=0: self.wait_until(self.streams[index].free_at),
            "is_current_stream_capturing": lambda: self.is_capturing,
            "memory_stats_as_nested_dict": lambda index: self.charge(STATS_S) or self.allocators[index].stats(),
            "reset_peak_memory_stats": lambda index=0: self.allocators[index].reset_peak(),
            "max_memory_allocated": lambda index=0: self.allocators[index].peak,
            "get_rng_state_all": list,
            "set_rng_state_all": list,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self._used.__contains__, raising=False)

    def charge(self, host_s):
        """Only the work's own thread moves the clock."""
        if threading.current_thread() is threading.main_thread():
            self.clock.sleep(host_s)

    def weight(self, index=0):
        self._used.add(index)
        return type("GpuWeight", (nn.Parameter,), {"device": torch.device("cuda", index)})(torch.ones(1))

    def batch(self, size=1):
        return torch.ones(size, requires_grad=True)

    def launch(self, seconds, index=0):
        """Each kernel needs the result of the one before, whichever GPU that ran on."""
        stream = self.streams[index]
        self.enqueue(stream, LAUNCH_S)
        stream.free_at = max(self.clock.now(), stream.free_at, self._latest.free_at) + seconds
        self._latest = stream

    def enqueue(self, stream, host_s):
        stream.starts.append(stream.free_at)
        is_full = len(stream.starts) == QUEUE_LENGTH
        self.clock.sleep(max(host_s, stream.starts[0] - self.clock.now()) if is_full else host_s)

    def wait(self):
        self.wait_until(self._latest.free_at)

    def wait_until(self, moment):
        self.check()
        self.waits += 1
        self.clock.sleep(max(0.0, moment - self.clock.now()))

    def check(self):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        assert not self.is_capturing, "This would spoil the graph that is being captured."


class Event:
    """It follows torch's rules: one device for life, and no time until both events are done."""

    def __init__(self, gpu, enable_timing):
        self._gpu, self._has_timing, self._index, self._at = gpu, enable_timing, None, None
        gpu.events_made += 1
        gpu.charge(NEW_EVENT_S)

    def record(self, stream):
        self._gpu.check()
        if self._index not in (None, stream.index):
            raise RuntimeError("Event device does not match recording stream's device")
        self._gpu.events_recorded += 1
        self._gpu.enqueue(stream, EVENT_S)
        self._index, self._at = stream.index, max(self._gpu.clock.now(), stream.free_at)

    def query(self):
        self._gpu.check()
        self._gpu.charge(QUERY_S)
        return self._at is None or self._at <= self._gpu.clock.now()

    def synchronize(self):
        self._gpu.wait_until(self._at)

    def elapsed_time(self, end):
        if not (self._has_timing and end._has_timing) or self._index != end._index:
            raise RuntimeError("CUDA error: invalid resource handle")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        self._gpu.charge(ELAPSED_S)
        return torch.tensor((end._at - self._at) * 1e3, dtype=torch.float32).item()


class RealGpu:
    tolerance = 0.15
    sleep = staticmethod(time.sleep)

    def __init__(self):
        self.count, self._latest, cycles = torch.cuda.device_count(), 0, 10**9
        for _ in range(2):  # the first also brings the GPU's clock up to speed
            began = time.perf_counter()
            torch.cuda._sleep(cycles)
            torch.cuda.synchronize()
        self._cycles_per_s = cycles / (time.perf_counter() - began)

    def weight(self, index=0):
        return nn.Parameter(torch.ones(1, device=f"cuda:{index}"))

    def batch(self, size=1):
        return torch.ones(size, device="cuda", requires_grad=True)

    def launch(self, seconds, index=0):
        with torch.cuda.device(index):
            if index != self._latest:
                torch.cuda.current_stream().wait_stream(torch.cuda.current_stream(self._latest))
            torch.cuda._sleep(int(seconds * self._cycles_per_s))
        self._latest = index

    def wait(self):
        torch.cuda.synchronize(self._latest)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(context, x, layer, seconds):
        context.layer, context.seconds = layer, seconds * layer.backward_factor
        layer.forward_s += seconds
        layer.gpu.launch(seconds, layer.index)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        layer = context.layer
        layer.backward_s += context.seconds
        layer.gpu.launch(context.seconds, layer.index)
        return gradient, None, None


class Kernel(nn.Module):
    """Launches `cost(x)` seconds of work, and keeps its own sums as the truth."""

    def __init__(self, gpu, cost, backward_factor=2, index=0):
        super().__init__()
        self.gpu, self.cost, self.backward_factor, self.index = gpu, cost, backward_factor, index
        self.weight = gpu.weight(index)
        self.forward_s = self.backward_s = 0.0

    def forward(self, x):
        x = x.to(self.weight.device) if x.is_cuda else x
        return _Launch.apply(x, self, self.cost(x) if callable(self.cost) else self.cost)
