"""Whatever can be benchmarked, as one call without arguments."""

import contextlib
import copy
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from greenprof.benchmarking import output_error as outputs
from greenprof.errors import ArgumentError, NotApplicableError, describe, require
from greenprof.files import as_path
from greenprof.runtimes.inputs import as_call, call_of_module, feeds_of, is_module
from greenprof.runtimes.recipes import onnx_steps
from greenprof.static.analyze import check_format
from greenprof.system.torch_devices import synchronize
from greenprof.tracing.restoring import state_kept
from greenprof.tracing.tensors import bytes_of, learned_tensors


def is_session(value: Any) -> bool:
    return hasattr(value, "get_providers") and hasattr(value, "run")


def onnx_path(model: Any) -> Path:
    path = as_path(model)
    if path.suffix.lower() in (".mlpackage", ".mlmodel"):
        raise ArgumentError("Core ML models can be analysed, but not run by greenprof. Pass `model.predict` on macOS.")
    check_format(path)
    return path


class Target:
    """Holds its own copy of the inputs, so that no candidate can spoil another's."""

    def __init__(self, model: Any, inputs: Any, device: str | None, undo: contextlib.ExitStack) -> None:
        self.notes: list[str] = []
        self.module: Any = None  # the module that is called, or whose method is
        self.session: Any = None
        self.changes_inputs = False
        self._threads: tuple[int, Any] | None = None
        self.token_times: list[list[tuple[float, int]]] = []  # for each call: its start, then each arrival of tokens
        self._wanted_device = device
        self.given = model
        if isinstance(model, str | os.PathLike):
            model = self.given = onnx_steps.session_of(onnx_path(model), device)
        if is_session(model):
            self.session, self.args, self.kwargs = model, (), feeds_of(model, inputs, self.notes)
            self._function: Callable[..., Any] = lambda **feeds: model.run(None, feeds)
            self._wanted_device = device or onnx_steps.device_of(model)
        elif is_module(model):
            self._take_module(model, inputs, device, undo)
        elif callable(model):
            if device:
                raise ArgumentError("device= is for modules and ONNX files. A function runs where it puts its work.")
            self._function, (self.args, self.kwargs) = model, as_call(inputs)
            self._find_generate(undo)
        else:
            raise ArgumentError(
                f"Cannot benchmark a {type(model).__name__}. Give a function, a module, an .onnx file or a session."
            )
        self.is_module = is_module(model)
        self._pristine = (self.args, self.kwargs)
        self.renew_inputs()

    def _take_module(self, model: Any, inputs: Any, device: str | None, undo: contextlib.ExitStack) -> None:
        torch = sys.modules["torch"]
        home = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        if device:
            try:
                wanted = torch.empty(0, device=device).device
            except Exception as error:
                raise NotApplicableError(f"torch cannot use the device {device!r} ({describe(error)}).") from error
            model, home = model if home in (None, wanted) else copy.deepcopy(model).to(wanted), wanted
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            model = copy.deepcopy(model)
        undo.enter_context(state_kept(model))
        self._function = self.module = model
        with contextlib.suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
            model.eval()
        self.session = getattr(model, "session", None) if is_session(getattr(model, "session", None)) else None

        def placed(array: Any) -> Any:
            tensor = array if isinstance(array, torch.Tensor) else torch.as_tensor(array)
            return tensor if home is None else tensor.to(home)

        self.args, self.kwargs = outputs.mapped(placed, call_of_module(model, inputs, device=home))

    def _find_generate(self, undo: contextlib.ExitStack) -> None:
        """transformers' `generate` tells a streamer of each token as it comes."""
        method, fixed = self._function, dict(self.kwargs)
        while isinstance(method, functools.partial):
            fixed = method.keywords | fixed
            method = method.func
        owner = getattr(method, "__self__", None)
        if getattr(method, "__name__", "") != "generate" or not hasattr(owner, "generation_config"):
            return
        undo.enter_context(state_kept(owner))
        self.module = owner.eval()  # type: ignore[union-attr]
        if "streamer" in fixed or (fixed.get("num_beams") or 1) > 1:
            self.notes.append("Token times are missing: they need the streamer, and a search with one beam.")
            return
        generate = self._function
        self._function = lambda *args, **kwargs: generate(*args, **kwargs, streamer=_Streamer(self.token_times))

    def renew_inputs(self) -> None:
        self.args, self.kwargs = outputs.copied(self._pristine)
        self.call = functools.partial(self._function, *self.args, **self.kwargs)

    def first_call(self) -> tuple[Any, float]:
        """Its output and its time. It also shows whether the work yields, or changes its inputs."""
        with self.mode():
            began = time.perf_counter()
            output = self.call()
            if inspect.iscoroutine(output) or inspect.isasyncgen(output):
                getattr(output, "close", bool)()
                raise ArgumentError("An async function cannot be benchmarked: wrap it in one that waits for it.")
            if inspect.isgenerator(output):
                output, source = self._drained(output, began), self._function
                self._function = lambda *args, **kwargs: self._drained(source(*args, **kwargs), time.perf_counter())
            synchronize()
            elapsed_s = time.perf_counter() - began
        self.changes_inputs = not outputs.are_equal(self._pristine, (self.args, self.kwargs))
        if self.changes_inputs:
            self.notes.append("It changes its input in place, so each call got a fresh copy, outside the timing.")
        self.renew_inputs()
        return output, elapsed_s

    def _drained(self, generator: Iterator[Any], began: float) -> list[Any]:
        times, items = [(began, 0)], []
        for item in generator:
            times.append((time.perf_counter(), 1))
            items.append(item)
        self.token_times.append(times)
        return items

    def limit_threads(self, count: int) -> None:
        """Those of torch, and of every BLAS and OpenMP library that is loaded."""
        self._threads = (count, require("threadpoolctl", "threadpoolctl").ThreadpoolController())

    def inference(self) -> contextlib.AbstractContextManager[Any]:
        return sys.modules["torch"].inference_mode() if self.module is not None else contextlib.nullcontext()

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._threads:
                count, libraries = self._threads
                if torch := sys.modules.get("torch"):
                    undo.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(count)
                undo.enter_context(libraries.limit(limits=count))
            undo.enter_context(self.inference())
            yield

    @property
    def feeds(self) -> dict[str, Any]:
        return self.module.feeds(*self.args, **self.kwargs) if self.module is not None else self.kwargs

    def release_memory(self) -> None:
        """Have ONNX Runtime give up its arena, so that the next call shows what it needs."""
        if self.session is not None:
            options = onnx_steps.runtime().RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            options.log_severity_level = 4
            with contextlib.suppress(Exception):  # the session may have no arena
                self.session.run(None, self.feeds, options)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"inputs": outputs.described(self._pristine)}
        if self.session is not None:
            facts["device"], wanted = onnx_steps.device_of(self.session), self._wanted_device
            if wanted and wanted.partition(":")[0] != facts["device"]:
                self.notes.append(f"ONNX Runtime fell back from {wanted} to {facts['device']}: that is what was timed.")
        elif self.module is not None:
            weights = {key: t for module in self.module.modules() for key, t in learned_tensors(module).items()}
            tensors = [*weights.values(), *self.module.buffers()]
            facts["params"] = sum(weight.numel() for weight in weights.values())
            facts["model_bytes"] = sum(map(bytes_of, tensors))
            facts["device"] = str(
                next((t.device for t in [*tensors, *outputs.leaves(self.args)] if hasattr(t, "device")), "cpu")
            )
        return facts


class _Streamer:
    def __init__(self, calls: list[list[tuple[float, int]]]) -> None:
        self._times = [(time.perf_counter(), 0)]
        self._has_seen_prompt = False
        calls.append(self._times)

    def put(self, tokens: Any) -> None:
        if self._has_seen_prompt:
            self._times.append((time.perf_counter(), tokens.numel()))
        self._has_seen_prompt = True

    def end(self) -> None:
        pass
