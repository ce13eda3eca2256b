"""Turns a loaded model and its inputs into one call without arguments, which can be made again and again."""

import contextlib
import copy
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from greenprof._util import event_loop
from greenprof._util.clocks import Clock
from greenprof.analysis.output_error import Output, as_array, outputs_of
from greenprof.errors import require
from greenprof.results.records.notes import warning
from greenprof.runtimes.protocol import Runtime
from greenprof.torch_utils import nested
from greenprof.torch_utils.devices import loaded_torch, synchronize
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.tracing.steps.tokens import TokenLog
from greenprof.tracing.streams import Reply, is_async, is_stream

_LIMITING_THREADS = "Limiting the threads of BLAS and OpenMP"


class Workload:
    """The call that a benchmark repeats. It gets a copy of the inputs, so that no candidate spoils another's."""

    call: functools.partial[object]

    def __init__(self, runtime: Runtime, clock: Clock, threads: int | None = None) -> None:
        self.runtime, self.clock = runtime, clock
        self.changes_inputs = False
        self.token_log = TokenLog(clock, runtime.notes)
        self._function: Callable[..., object] = runtime.function
        self._threads = threads
        self._thread_pools = None
        with runtime.failures.contained(_LIMITING_THREADS):
            self._thread_pools = require("threadpoolctl", "threadpoolctl").ThreadpoolController() if threads else None
        self._original = _InputCopier(runtime.inputs)
        self.renew_inputs()

    def fresh_call(self) -> functools.partial[object]:
        args, kwargs = self._original.fresh()
        return functools.partial(self._function, *args, **kwargs)

    def renew_inputs(self) -> None:
        vars(self).pop("call", None)  # the old copy goes first, or the two would count as the work's memory
        self.call = self.fresh_call()

    def prepared_calls(self, count: int) -> Callable[[], object]:
        """Gives a call whose first `count` copies of the inputs, if it needs any, are made beforehand."""
        if not self.changes_inputs:
            return self.call
        ready = [self.fresh_call() for _ in range(count)]
        return lambda: (ready.pop() if ready else self.fresh_call())()

    def first_call(self) -> tuple[list[Output], float]:
        """Makes the first call, and gives its output and its time.

        The call shows whether the work is a generator, is asynchronous or changes its inputs. It leaves the random
        state as it was, so that all candidates draw the same numbers and their outputs can be compared.
        """
        inputs = Arguments(self.call.args, self.call.keywords)
        before = _InputCopier(inputs).frozen()
        with self.calling(), random_state_kept(), self.runtime.failures_explained():
            began = self.clock.now()
            output = self.call()
            if is_async(output) or is_stream(output):
                output, self._function = self._read(output, began), self._call_and_read
            if wait := _waiter_for(output, inputs):
                wait(output)
                self._function = functools.partial(_call_and_wait, self._function, wait)
            synchronize()
            elapsed_s = self.clock.now() - began
        self.token_log.is_first_call = False
        with self.runtime.failures.contained("Checking whether the inputs change"):
            self.changes_inputs = True  # fresh copies are right either way
            self.changes_inputs = not before.equals(_InputCopier(inputs))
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
        """Gives the outputs of one call on other inputs."""
        args, kwargs = _InputCopier(inputs).fresh()
        with self.calling(), random_state_kept():
            return self._outputs_of(self._function(*args, **kwargs), inputs)

    def outputs_again(self) -> list[Output]:
        """Gives the outputs of one more call on the usual inputs, from whatever the random state is by now."""
        with self.calling():
            return self._outputs_of(self.fresh_call()(), self.runtime.inputs)

    def _outputs_of(self, output: object, inputs: Arguments) -> list[Output]:
        with self.runtime.failures.contained("Reading the output"):
            return outputs_of(self.runtime.readable(output), inputs, self.runtime.function)
        return []

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Enters the runtime's mode, limits the threads of torch, BLAS and OpenMP, and listens for tokens."""
        with contextlib.ExitStack() as undo:
            if self._threads and (torch := loaded_torch()):
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            if self._thread_pools:
                with self.runtime.failures.contained(_LIMITING_THREADS):
                    undo.enter_context(self._thread_pools.limit(limits=self._threads))
            undo.enter_context(self.runtime.calling())
            undo.enter_context(self.token_log.listening())
            yield

    def input_shapes(self) -> str | None:
        """Describes the inputs in a line, such as "8×128, 3 items", so that results on unlike inputs show it."""
        arrays = nested.leaves(self.runtime.inputs, nested.is_array)
        shapes = ["×".join(map(str, array.shape)) or "scalar" for array in arrays]
        values = (*self.runtime.inputs.args, *self.runtime.inputs.kwargs.values())
        lengths = [f"{len(one):,} items" for one in values if isinstance(one, list | tuple | set | str | bytes)]
        integers = [f"the number {one}" for one in values if type(one) is int]
        return ", ".join(shapes[:8] + lengths[:8] + integers[:8]) or None

    def _call_and_read(self, *args: object, **kwargs: object) -> object:
        began = self.clock.now()  # a client sends its request in the call, before the stream is read
        return self._read(self.runtime.function(*args, **kwargs), began)

    def _read(self, answer: object, began: float) -> object:
        reply = Reply(self.clock.now)
        output = event_loop.run(reply.read_async(answer)) if is_async(answer) else reply.read(answer)
        self.token_log.add_stream(began, reply)
        return output


def _call_and_wait(
    function: Callable[..., object], wait: Callable[[object], object], /, *args: object, **kwargs: object
) -> object:
    wait(output := function(*args, **kwargs))
    return output


def _waiter_for(output: object, inputs: object) -> Callable[[object], object] | None:
    """Gives a function that waits for an output of JAX or CuPy, which return before their work is done."""
    jax, cupy = sys.modules.get("jax"), sys.modules.get("cupy")
    results = jax.tree_util.tree_leaves(output) if hasattr(jax, "tree_util") and jax else []
    if jax and any(hasattr(leaf, "block_until_ready") for leaf in results):
        return jax.block_until_ready
    if _pending_in(output):
        return lambda result: [array.block_until_ready() for array in _pending_in(result)]
    if jax and (_pending_in(inputs) or (output is None and _has_live_arrays(jax))):  # it keeps its results elsewhere
        return lambda _: jax.block_until_ready(jax.live_arrays())
    if cupy and _uses_cupy(cupy, (output, inputs)):
        return lambda _: cupy.cuda.Device().synchronize()
    return None


def _pending_in(value: object) -> list:
    return list(nested.leaves(value, lambda leaf: hasattr(type(leaf), "block_until_ready")))  # type: ignore[arg-type]


def _has_live_arrays(jax: Any) -> bool:
    """Says whether JAX holds any array, without starting JAX, which would take most of a GPU's memory."""
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
    return bool(has_started() and jax.live_arrays())


def _uses_cupy(cupy: object, values: object) -> bool:
    if any(type(array).__module__.partition(".")[0] == "cupy" for array in nested.leaves(values, nested.is_array)):
        return True
    return hasattr(cupy, "get_default_memory_pool") and cupy.get_default_memory_pool().total_bytes() > 0


class _InputCopier:
    """Makes deep copies of a call's inputs by pickling, and tells whether a call has changed them.

    Of inputs that cannot be pickled, such as an open file, only the containers and arrays are copied.
    """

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

    def frozen(self) -> "_InputCopier":
        """Gives a copier that later changes to the arrays do not reach."""
        frozen = copy.copy(self)
        frozen._parts = [nested.with_copied_arrays(part) if nested.is_array(part) else part for part in self._parts]
        return frozen

    def equals(self, other: "_InputCopier") -> bool:
        is_alike = self._pickled == other._pickled and len(self._parts) == len(other._parts)
        return is_alike and all(map(_are_equal, self._parts, other._parts))


class _Pickler(pickle.Pickler):
    """Pickles all but arrays, which are set aside to be copied, and models and functions, which are shared."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.set_aside: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> int | None:
        is_shared = callable(value) or isinstance(value, types.ModuleType) or hasattr(type(value), "get_providers")
        is_sentinel = type(value) is object
        if not is_shared and not is_sentinel and not _is_array_of_numbers(value):
            return None
        return self.set_aside.setdefault(id(value), (len(self.set_aside), value))[0]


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
