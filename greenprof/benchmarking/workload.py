"""A runtime and its inputs as one call without arguments, which can be made again and again."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

from greenprof._util.clocks import Clock
from greenprof.analysis.output_error_outputs import Output, outputs_of
from greenprof.benchmarking import awaiting
from greenprof.benchmarking.fresh_inputs import Snapshot
from greenprof.benchmarking.token_log import TokenLog
from greenprof.errors import ArgumentError, require
from greenprof.results.records.notes import warning
from greenprof.runtimes.protocol import Runtime
from greenprof.torch_utils import nested
from greenprof.torch_utils.devices import loaded_torch, synchronize
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.restoring import random_state_kept

_LIMITING = "Limiting the threads of BLAS and OpenMP"


class Workload:
    """Calls get a copy of the inputs, so that no candidate can spoil another's."""

    call: functools.partial[object]

    def __init__(self, runtime: Runtime, clock: Clock, threads: int | None = None) -> None:
        self.runtime, self.clock = runtime, clock
        self.changes_inputs = False
        self.token_log = TokenLog(clock, runtime.notes)
        self._function: Callable[..., object] = runtime.function
        self._threads = threads
        self._thread_pools = None
        with runtime.failures.contained(_LIMITING):
            self._thread_pools = require("threadpoolctl", "threadpoolctl").ThreadpoolController() if threads else None
        self._original = Snapshot(runtime.inputs)
        self.renew_inputs()

    def fresh_call(self) -> functools.partial[object]:
        args, kwargs = self._original.fresh()
        return functools.partial(self._function, *args, **kwargs)

    def renew_inputs(self) -> None:
        vars(self).pop("call", None)  # the old copy goes first, or the two would count as the work's memory
        self.call = self.fresh_call()

    def prepared_calls(self, count: int) -> Callable[[], object]:
        """A call whose first `count` copies of the inputs, if it needs any, are made now."""
        if not self.changes_inputs:
            return self.call
        ready = [self.fresh_call() for _ in range(count)]
        return lambda: (ready.pop() if ready else self.fresh_call())()

    def first_call(self) -> tuple[list[Output], float]:
        """Its output and its time. It shows whether the work is a generator, is asynchronous or changes its inputs.

        Each candidate's begins from the same random state, so that their outputs can be compared.
        """
        inputs = Arguments(self.call.args, self.call.keywords)
        before = Snapshot(inputs).frozen()
        with self.calling(), random_state_kept(), self.runtime.failures_explained():
            began = self.clock.now()
            output = self.call()
            if inspect.iscoroutine(output) or inspect.isasyncgen(output):
                getattr(output, "close", bool)()
                raise ArgumentError("An async function cannot be benchmarked. Wrap it in a function that waits for it.")
            if inspect.isgenerator(output):
                output, self._function = self._drained(output, began), self._call_and_drain
            if wait := awaiting.waiter_for(output, inputs):
                wait(output)
                self._function = functools.partial(_call_and_wait, self._function, wait)
            synchronize()
            elapsed_s = self.clock.now() - began
        self.token_log.is_first_call = False
        with self.runtime.failures.contained("Checking whether the inputs change"):
            self.changes_inputs = True  # fresh copies are right either way
            self.changes_inputs = not before.equals(Snapshot(inputs))
        if self.changes_inputs:
            text = (
                "It changes its input in place, so each call got a fresh copy. The copying was not timed. "
                "If the change is a cache that should stay warm, call it once on that input first."
            )
            self.runtime.notes.append(warning("inputs_changed", text))
        found = self._outputs_of(output, self.runtime.inputs)
        self.renew_inputs()
        return found, elapsed_s

    def outputs_for(self, inputs: Arguments) -> list[Output]:
        """Of one call on other inputs."""
        args, kwargs = Snapshot(inputs).fresh()
        with self.calling(), random_state_kept():
            return self._outputs_of(self._function(*args, **kwargs), inputs)

    def outputs_again(self) -> list[Output]:
        """Of one more call on its own inputs, from whatever the random state is by now."""
        with self.calling():
            return self._outputs_of(self.fresh_call()(), self.runtime.inputs)

    def _outputs_of(self, output: object, inputs: Arguments) -> list[Output]:
        with self.runtime.failures.contained("Reading the output"):
            return outputs_of(self.runtime.readable(output), inputs, self.runtime.function)
        return []

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """The runtime's mode, and any limit on the threads of torch and of the BLAS and OpenMP libraries."""
        with contextlib.ExitStack() as undo:
            if self._threads and (torch := loaded_torch()):
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            if self._thread_pools:
                with self.runtime.failures.contained(_LIMITING):
                    undo.enter_context(self._thread_pools.limit(limits=self._threads))
            undo.enter_context(self.runtime.calling())
            undo.enter_context(self.token_log.listening())
            yield

    def input_shapes(self) -> str | None:
        arrays = nested.leaves(self.runtime.inputs, nested.is_array)
        shapes = ["×".join(map(str, array.shape)) or "scalar" for array in arrays]
        values = (*self.runtime.inputs.args, *self.runtime.inputs.kwargs.values())
        lengths = [f"{len(one):,} items" for one in values if isinstance(one, list | tuple | set | str | bytes)]
        integers = [f"the number {one}" for one in values if type(one) is int]
        return ", ".join(shapes[:8] + lengths[:8] + integers[:8]) or None

    def _call_and_drain(self, *args: object, **kwargs: object) -> list[object]:
        return self._drained(self.runtime.function(*args, **kwargs), self.clock.now())  # type: ignore[arg-type]

    def _drained(self, generator: Iterator[object], began: float) -> list[object]:
        times, items = [began], []
        for item in generator:
            times.append(self.clock.now())
            items.append(item)
        self.token_log.add_yielded(times)
        return items


def _call_and_wait(
    function: Callable[..., object], wait: Callable[[object], object], /, *args: object, **kwargs: object
) -> object:
    wait(output := function(*args, **kwargs))
    return output
