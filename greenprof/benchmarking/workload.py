"""A runtime and its inputs as one call without arguments, which can be made again and again."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator

from greenprof import nested
from greenprof.benchmarking import output_error
from greenprof.benchmarking.token_log import TokenLog
from greenprof.clocks import Clock
from greenprof.errors import ArgumentError, require
from greenprof.results.records.notes import warning
from greenprof.runtimes.protocol import Runtime
from greenprof.system.torch_devices import synchronize


class Workload:
    """Calls get a copy of the inputs, so that no candidate can spoil another's."""

    call: Callable[[], object]

    def __init__(self, runtime: Runtime, clock: Clock, threads: int | None = None) -> None:
        self.runtime, self.clock = runtime, clock
        self.changes_inputs = False
        self.token_log = TokenLog(clock, runtime.notes)
        self._function = runtime.function
        self._threads = threads
        self._thread_pools = require("threadpoolctl", "threadpoolctl").ThreadpoolController() if threads else None
        self.renew_inputs()

    def renew_inputs(self) -> None:
        self._inputs = nested.with_copied_arrays(self.runtime.inputs)
        self.call = functools.partial(self._function, *self._inputs.args, **self._inputs.kwargs)

    def call_on_clean_inputs(self) -> None:
        if self.changes_inputs:
            self.renew_inputs()
        self.call()

    def first_call(self) -> tuple[object, float]:
        """Its output and its time. It also shows whether the work is a generator, or changes its inputs."""
        with self.calling():
            began = self.clock.now()
            output = self.call()
            if inspect.iscoroutine(output) or inspect.isasyncgen(output):
                getattr(output, "close", bool)()
                raise ArgumentError("An async function cannot be benchmarked. Wrap it in a function that waits for it.")
            if inspect.isgenerator(output):
                output, self._function = self._drained(output, began), self._call_and_drain
            synchronize()
            elapsed_s = self.clock.now() - began
        self.token_log.is_first_call = False
        self.changes_inputs = not output_error.are_equal(self.runtime.inputs, self._inputs)
        if self.changes_inputs:
            text = "It changes its input in place, so each call got a fresh copy. The copying was not timed."
            self.runtime.notes.append(warning("inputs_changed", text))
        self.renew_inputs()
        return output, elapsed_s

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """The runtime's mode, and any limit on the threads of torch and of the BLAS and OpenMP libraries."""
        with contextlib.ExitStack() as undo:
            if self._thread_pools:
                if torch := sys.modules.get("torch"):
                    undo.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(self._threads)
                undo.enter_context(self._thread_pools.limit(limits=self._threads))
            undo.enter_context(self.runtime.calling())
            undo.enter_context(self.token_log.listening())
            yield

    def input_shapes(self) -> str | None:
        arrays = nested.leaves(self.runtime.inputs, nested.is_array)
        shapes = ["×".join(map(str, array.shape)) or "scalar" for array in arrays]
        return ", ".join(shapes[:8]) or None

    def _call_and_drain(self, *args: object, **kwargs: object) -> list[object]:
        return self._drained(self.runtime.function(*args, **kwargs), self.clock.now())  # type: ignore[arg-type]

    def _drained(self, generator: Iterator[object], began: float) -> list[object]:
        times, items = [began], []
        for item in generator:
            times.append(self.clock.now())
            items.append(item)
        self.token_log.add_yielded(times)
        return items
