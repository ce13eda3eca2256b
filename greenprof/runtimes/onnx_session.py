"""Runs an ONNX model, given as a file or as a session, on ONNX Runtime."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.notes import Note, warning
from greenprof.runtimes import onnx_binding, onnx_kernels
from greenprof.runtimes.onnx_binding import BoundSession
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.for_onnx import OnnxRecipes
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session
from greenprof.runtimes.recipes.protocol_protocol import Example, Recipes
from greenprof.static.analyze import open_dims_note
from greenprof.static.file_formats import check_format
from greenprof.static.input_shapes import bind, is_shape
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import is_tensor


class OnnxSession(Runtime):
    model: Session

    def __init__(self, model: PathLike | Session, inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        session = onnx_steps.session_of(_onnx_path(model), device) if isinstance(model, str | os.PathLike) else model
        self.model = session
        self.function = lambda **feeds: session.run(None, feeds)
        self.inputs = inputs if isinstance(inputs, Arguments) else Arguments((), feeds_for(session, inputs, self.notes))
        self._gpu = onnx_binding.gpu_of(session) if BoundSession.can_take(self.inputs.kwargs) else None
        if self._gpu:
            self.function = BoundSession(session, self._gpu)
        self._is_given_as_session = session is model
        self._source = onnx_steps.source_of(session)
        self._wanted_device = device or onnx_steps.device_of(session)

    @staticmethod
    def accepts(model: object) -> bool:
        return isinstance(model, str | os.PathLike) or is_session(model)

    def facts(self, *, with_layers: bool) -> ModelFacts:
        device = onnx_steps.device_of(self.model)  # a provider can also fail at its first run
        if self._wanted_device.partition(":")[0] != device:
            text = f"ONNX Runtime fell back from {self._wanted_device} to {device}, so these times are for {device}."
            self.notes.append(warning("provider_fell_back", text))
        if (analysis := self._analysis) is None:
            return ModelFacts(device, runs_layers_from_python=False)
        size = analysis.param_bytes + analysis.constant_bytes
        macs = analysis.macs if analysis.has_exact_macs else None
        return ModelFacts(device, analysis.params, size, macs, runs_layers_from_python=False)

    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        if self._source is None:
            return RuntimeLayers()
        rows, has_gpu_times = onnx_kernels.kernel_rows(
            self.model, self._source, self.inputs.kwargs, calls, name, self._analysis
        )
        on_cpu = [row for row in rows if row.device == "cpu"]
        if on_cpu and (device := onnx_steps.device_of(self.model)) != "cpu":
            kinds = ", ".join(sorted({row.type for row in on_cpu})[:5])
            text = f"{len(on_cpu)} of {len(rows)} kernels fell back from {device} to the CPU ({kinds})."
            self.notes.append(warning("kernels_fell_back", text))
        if any(row.device != "cpu" for row in rows) and not has_gpu_times:
            text = (
                "This build of ONNX Runtime records no GPU kernels, so a node's time is only the time to launch it. "
                "The total is right."
            )
            self.notes.append(warning("launch_times", text))
        return RuntimeLayers(rows)

    def recipes(self, examples: Sequence[Example] = (), *, is_list: bool = False) -> Recipes:
        if self._source is None:
            return super().recipes()
        given = examples or [Example(None, self.inputs)]
        return OnnxRecipes(self._source, given, self._wanted_device, is_list, self._is_given_as_session)

    def readable(self, output: Any) -> object:
        arrays = [value.numpy() for value in output] if self._gpu else output
        return {entry.name: array for entry, array in zip(self.model.get_outputs(), arrays, strict=True)}

    def hint(self) -> str | None:
        return next((note.text for note in self.notes if note.code == "open_dims"), None)

    def release_memory(self) -> None:
        ort = onnx_steps.runtime()
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.log_severity_level = 4
        has_no_arena = ort.capi.onnxruntime_pybind11_state.InvalidArgument
        with self.failures.contained("Emptying ONNX Runtime's arena"), contextlib.suppress(has_no_arena):
            self.model.run(None, self.inputs.kwargs, options)

    @functools.cached_property
    def _analysis(self) -> Analysis | None:
        return self.analysis_of(self._source, self.inputs.kwargs) if self._source else None


def is_session(value: object) -> bool:
    return hasattr(value, "get_providers") and hasattr(value, "run")


def feeds_for(session: Session, inputs: object, notes: list[Note]) -> Feeds:
    """An array for each of the model's inputs: the one given, or one made to its shape and type."""
    import numpy as np

    entries = {entry.name: entry for entry in session.get_inputs()}
    declared = {
        name: [axis if isinstance(axis, int) else axis or f"{name}[{n}]" for n, axis in enumerate(entry.shape)] or None
        for name, entry in entries.items()
    }
    binding = bind(declared, inputs, None)
    if binding.open_dims:
        notes.append(open_dims_note(binding.open_dims, "Give inputs, or their shapes, to use real sizes."))
    feeds: Feeds = {}
    generator = np.random.default_rng(0)
    for name, entry in entries.items():
        value, element = binding.given.get(name), entry.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.sctypeDict.get({"float": "float32", "string": "object"}.get(element, element))
        if value is not None and not is_shape(value):
            value = value.detach().cpu().numpy() if is_tensor(value) else value
            feeds[name] = np.asarray(value, dtype) if dtype else value
        elif dtype is None or element == "string":
            raise ArgumentError(f"greenprof cannot generate input {name!r}, a {entry.type}. Pass it in `inputs`.")
        elif np.issubdtype(dtype, np.floating):
            feeds[name] = np.asarray(generator.standard_normal(binding.shapes[name] or ()), dtype)
        else:
            feeds[name] = np.full(binding.shapes[name] or (), 0 if "type" in name else 1, dtype)
    return feeds


def _onnx_path(model: PathLike) -> Path:
    path = as_path(model)
    if path.suffix.lower() in (".mlpackage", ".mlmodel"):
        raise ArgumentError("greenprof can analyse a Core ML model, but cannot run it. On macOS, pass `model.predict`.")
    check_format(path)
    return path
