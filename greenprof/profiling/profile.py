"""`profile()`, as a context manager and as a decorator."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, TypeVar, cast, overload

from greenprof.arguments import check_name
from greenprof.errors import ArgumentError
from greenprof.profiling.recording import ProfileOptions, Recording
from greenprof.results.run import Run
from greenprof.tracing.lines import Source

Function = TypeVar("Function", bound=Callable[..., Any])


class Profiler:
    """What `profile()` returns. Each entry, or each call of a decorated function, makes its own run."""

    def __init__(self, name: str | None, options: ProfileOptions, source: Source | None = None) -> None:
        self._name, self._options, self._source = name, options, source
        self._open: list[tuple[int, Recording]] = []

    def __enter__(self) -> Run:
        caller = sys._getframe(1)
        if caller.f_globals is globals() and caller.f_code.co_name == "__aenter__":
            caller = sys._getframe(2)
        source = self._source if caller.f_globals is globals() else Source.of_block(caller)
        recording = Recording(self._name, self._options, source=source)
        self._open.append((threading.get_ident(), recording))
        return recording.run

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A generator may be resumed, and so leave its block, in another thread.
        entry = next((e for e in reversed(self._open) if e[0] == threading.get_ident()), self._open[-1])
        self._open.remove(entry)
        entry[1].finish(error)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: Function) -> Function:
        if not inspect.isroutine(function) and not isinstance(function, functools.partial):
            raise ArgumentError(
                f"profile() decorates functions, not a {type(function).__name__}. "
                "It needs no model: call yours inside `with profile():`."
            )
        name = self._name or getattr(function, "__name__", None)
        block = functools.partial(Profiler, name, self._options, Source.of_function(function))

        def plain(*args: Any, **kwargs: Any) -> Any:
            with block():
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with block():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with block():
                return (yield from function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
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
                        step = source.athrow(thrown)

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
) -> Any:
    """Measure the time, memory and energy of a block, or of each call of a function.

        with greenprof.profile("baseline") as run:
            model(batch)

    name: what `greenprof.runs(name)` finds the run by.
    layers: time every `torch.nn.Module` that is called.
    energy: read the energy sensors.
    estimate: give a marked estimate for a CPU that no sensor covers.
    items: how many samples or tokens the block handles, for throughput and energy per item.
    ops: also record torch's operators, under the layers that call them. This slows the work.
    idle: first measure idle power for a second, to give energy above idle.
    """
    options = ProfileOptions(layers, energy, estimate, items, ops, idle)
    if callable(name):
        return Profiler(None, options)(name)
    check_name(name)
    return Profiler(name, options)
