"""Defines `profile()`, which is a context manager and a decorator."""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, overload

from greenprof._util.arguments import check_name
from greenprof._util.files import PathLike
from greenprof._util.patching import hide_this_frame
from greenprof.errors import ArgumentError
from greenprof.profiling.instruments import ProfileOptions
from greenprof.profiling.recording import Recording
from greenprof.results.run import Run
from greenprof.tracing.stacks.source import Source

Function = TypeVar("Function", bound=Callable[..., Any])


class _Entry:
    """One pass through a profiled block, with its recording."""

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.thread = threading.get_ident()
        self.exit_watch: object = None

    def abandon(self, _: object) -> None:
        """Ends the run as interrupted, because its `with` statement is over and the exit never ran."""
        self.exit_watch = None
        if self.recording:
            self.recording.finish(KeyboardInterrupt())


class _Exit:
    """Makes `__exit__` or `__aexit__` a new function for each `with` statement, which looks it up before it enters.

    That ties each exit to its own entry, when tasks or generators share a profiler. And Python drops the function when
    the statement is over, which ends the run even if an interrupt kept the exit from running.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, profiler: "Profiler | None", owner: type) -> Callable[..., Any]:
        if profiler is None:  # as `contextlib.ExitStack` asks for it
            return self._method
        entry = _Entry()
        leave = functools.partial(self._method, profiler, entry=entry)
        entry.exit_watch = weakref.ref(leave, entry.abandon)
        profiler._next.entry = weakref.ref(entry)
        return leave


class Profiler:
    """The object that `profile()` returns. Each entry, or each call of a decorated function, makes its own run."""

    def __init__(self, name: str | None, options: ProfileOptions, source: Source | None = None) -> None:
        self._name, self._options, self._source = name, options, source
        self._next = threading.local()
        self._entered_by_hand: list[_Entry] = []

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Copies the settings, and none of the open entries."""
        return Profiler, (self._name, self._options, self._source)

    def __enter__(self) -> Run:
        caller = sys._getframe(1)
        if caller.f_globals is globals() and caller.f_code.co_name == "__aenter__":
            caller = sys._getframe(2)
        expected = vars(self._next).pop("entry", None)
        entry = expected and expected()
        if entry is None:
            self._entered_by_hand.append(entry := _Entry())
        entry.recording = recording = Recording(self._name, self._options)
        try:
            source = self._source
            if caller.f_globals is not globals():  # it is no decorator
                source = recording.failures.attempt("Timing lines", Source.of_block, caller)
            recording.start(source=source)
        except BaseException as error:
            recording.finish(error)
            if entry in self._entered_by_hand:
                self._entered_by_hand.remove(entry)
            raise
        return recording.run

    def _leave(self, kind: object, error: BaseException | None, *_: object, entry: _Entry | None = None) -> None:
        if entry is None or entry.recording is None:
            entry = self._latest_entry()
        if entry and entry.recording:
            entry.recording.finish(error)
            entry.recording = entry.exit_watch = None

    def _latest_entry(self) -> _Entry | None:
        """Takes the latest entry that no `with` statement made, this thread's if it has one.

        A generator may be resumed, and so leave its block, in another thread.
        """
        own = [entry for entry in self._entered_by_hand if entry.thread == threading.get_ident()]
        if entry := next(reversed(own or self._entered_by_hand), None):
            self._entered_by_hand.remove(entry)
        return entry

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def _leave_async(
        self, kind: object, error: BaseException | None, *_: object, entry: _Entry | None = None
    ) -> None:
        self._leave(kind, error, entry=entry)

    __exit__ = _Exit(_leave)
    __aexit__ = _Exit(_leave_async)

    def __call__(self, function: Function) -> Function:
        """Wraps a function in one of the same kind, so that a coroutine or a generator is profiled until it ends."""
        if not inspect.isroutine(function) and not isinstance(function, functools.partial):
            raise ArgumentError(
                f"profile() decorates functions, not a {type(function).__name__}. "
                "It needs no model: call yours inside `with profile():`."
            )
        name = self._name or getattr(function, "__name__", None)
        block = functools.partial(Profiler, name, self._options, Source.of_function(function))

        def plain(*args: Any, **kwargs: Any) -> Any:
            try:
                with block():
                    return function(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            try:
                with block():
                    return await function(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise

        def generator(*args: Any, **kwargs: Any) -> Any:
            try:
                with block():
                    return (yield from function(*args, **kwargs))
            except BaseException as error:
                hide_this_frame(error)
                raise

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            try:
                with block():
                    source = function(*args, **kwargs)
                    step = source.asend(None)
                    while True:
                        try:
                            item = await step
                        except StopAsyncIteration:
                            return
                        try:
                            step = source.asend((yield item))
                        except GeneratorExit:
                            await source.aclose()
                            raise
                        except BaseException as thrown:
                            hide_this_frame(thrown)
                            step = source.athrow(thrown)
            except BaseException as error:
                hide_this_frame(error)
                raise

        wrappers: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, async_generator),
        ]
        wrapper = next((wrapper for fits, wrapper in wrappers if fits(function)), plain)
        return cast(Function, functools.wraps(function)(wrapper))


@overload
def profile(name: Function) -> Function: ...
@overload
def profile(
    name: str | None = None,
    *,
    layers: bool | Literal["exact"] = True,
    energy: bool = True,
    estimate: bool = True,
    items: float | None = None,
    ops: bool = False,
    idle: bool = False,
    roofline: bool = False,
    memory: bool = False,
    autosave: PathLike | None = None,
) -> Profiler: ...
def profile(
    name: Any = None,
    *,
    layers: bool | Literal["exact"] = True,
    energy: bool = True,
    estimate: bool = True,
    items: float | None = None,
    ops: bool = False,
    idle: bool = False,
    roofline: bool = False,
    memory: bool = False,
    autosave: PathLike | None = None,
) -> Any:
    """Measures the time, memory and energy of a `with` block, as a `Run`. As a decorator, it records one for each call.

    Read the run after its block has ended. Blocks may nest, overlap, run in threads and span `await`, and each measures
    the whole process while it is open. An exception passes through, and the run is kept.

    name: what `runs(name)` finds it by.
    layers: `True` counts and times every call of an `nn.Module`, and on a GPU samples the split among layers. `"exact"`
        never samples, and `False` leaves torch alone.
    energy: whether to read the energy sensors.
    estimate: whether to give a marked estimate for a CPU that no sensor covers.
    items: how many samples or tokens the block handles. It is never guessed.
    ops: also record torch's operators, in the first 20,000 module calls. This slows the work. It records GPU kernels if
        CUDA is already in use, which loads CUPTI and can slow later GPU work too.
    idle: first measure idle power for a second, to give the energy above idle.
    roofline: count the FLOPs of every operator, and give `mfu` and what bounds each layer. This slows the first step of
        each shape.
    memory: follow every tensor, to split the peak by kind and by layer. This slows each operator a little.
    autosave: a JSON file that is replaced every 2 to 10 seconds, so that it outlives a killed kernel.

    >>> with gp.profile("inference") as run:
    ...     logits = model(batch)
    >>> slowest = run.layers.nlargest(3, "self_s")
    """
    options = ProfileOptions(layers, energy, estimate, items, ops, idle, roofline, memory, autosave)
    if callable(name):
        return Profiler(None, options)(name)
    check_name(name)
    return Profiler(name, options)
