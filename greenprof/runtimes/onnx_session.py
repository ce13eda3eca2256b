"""The runtime of ONNX models. Its layers are the kernels that ONNX Runtime's own profiler times."""

import contextlib
import functools
import json
import math
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.results.graph_analysis import Analysis, NodeRow
from greenprof.results.records import Shape
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.runtimes import ort_sessions
from greenprof.runtimes.ort_sessions import BoundSession, Feeds, Session, Source, gpu_of
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.runtimes.recipes.for_onnx import OnnxRecipes
from greenprof.runtimes.recipes.protocol import Example, Recipes
from greenprof.static.analyze import open_dims_note
from greenprof.static.file_formats import check_format
from greenprof.static.input_shapes import bind, is_shape
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import is_tensor

Event = dict[str, Any]  # an entry in the JSON that ONNX Runtime's profiler writes

_PRODUCTS = ("Conv", "Gemm", "MatMul")


class OnnxSession(Runtime):
    """Runs an ONNX model, given as a file or as a session, on ONNX Runtime."""

    model: Session

    def __init__(self, model: PathLike | Session, inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        session = ort_sessions.session_of(_onnx_path(model), device) if isinstance(model, str | os.PathLike) else model
        self.model = session
        self.function = lambda **feeds: session.run(None, feeds)
        self.inputs = (
            inputs if isinstance(inputs, Arguments) else Arguments((), _feeds_for(session, inputs, self.notes))
        )
        self._gpu = gpu_of(session) if BoundSession.can_take(self.inputs.kwargs) else None
        if self._gpu:
            self.function = BoundSession(session, self._gpu)
        self._is_given_as_session = session is model
        self._source = ort_sessions.source_of(session)
        self._wanted_device = device or ort_sessions.device_of(session)

    @staticmethod
    def accepts(model: object) -> bool:
        return isinstance(model, str | os.PathLike) or is_session(model)

    def facts(self, *, with_layers: bool) -> ModelFacts:
        device = ort_sessions.device_of(self.model)  # a provider can also fail at its first run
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
        events = _profile(self.model, self._source, self.inputs.kwargs, calls + 1)  # the first call is a warm-up
        by_node = node_events(events)
        nodes = _NodeFinder(self._analysis, set(by_node))
        rows = [_row(name, node, runs, calls + 1, nodes) for node, runs in by_node.items()]
        on_cpu = [row for row in rows if row.device == "cpu"]
        if on_cpu and (device := ort_sessions.device_of(self.model)) != "cpu":
            kinds = ", ".join(sorted({row.type for row in on_cpu})[:5])
            text = f"{len(on_cpu)} of {len(rows)} kernels fell back from {device} to the CPU ({kinds})."
            self.notes.append(warning("kernels_fell_back", text))
        if any(row.device != "cpu" for row in rows) and not _has_gpu_times(events):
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
        ort = ort_sessions.library()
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


def _feeds_for(session: Session, inputs: object, notes: list[Note]) -> Feeds:
    """Gives an array for each of the model's inputs: the user's, or one made to its shape and type."""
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


def node_events(events: list[Event]) -> dict[str, list[Event]]:
    """Groups the profiler's events by node. On a GPU, a node's launch time is replaced by that of its kernels."""
    has_kernels = _has_gpu_times(events)
    by_name: dict[str, list[Event]] = defaultdict(list)
    latest: Event | None = None
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            is_on_gpu = has_kernels and not event["args"]["provider"].startswith("CPU")
            latest = event | {"dur": 0} if is_on_gpu else None
            by_name[event["name"].removesuffix("_kernel_time")].append(latest or event)
        elif latest and event.get("cat") == "Kernel":
            is_its_own = event["args"].get("parent_name", latest["name"]) == latest["name"]
            latest["dur"] += event["dur"] if is_its_own else 0
    return by_name


def _has_gpu_times(events: list[Event]) -> bool:
    return any(event.get("cat") == "Kernel" for event in events)


def _profile(session: Session, source: Source, feeds: Feeds, calls: int) -> list[Event]:
    """Profiles some calls in a second session with the same settings, since an open one cannot start profiling."""
    ort = ort_sessions.library()
    options, original = ort.SessionOptions(), session.get_session_options()
    for setting in ("intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "execution_mode"):
        setattr(options, setting, getattr(original, setting))
    settings = session.get_provider_options()
    providers = [
        (name, {key: value for key, value in settings[name].items() if key == "device_id"})
        for name in session.get_providers()
    ]
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.log_severity_level = True, 3
        options.profile_file_prefix = str(Path(folder) / "profile")
        profiled = ort.InferenceSession(source if isinstance(source, bytes) else str(source), options, providers)
        for _ in range(calls):
            profiled.run(None, feeds)
        return list(json.loads(Path(profiled.end_profiling()).read_bytes()))


class _NodeFinder:
    """Finds a kernel's node in the analysis: by name, or for a product that fusion renamed, by unambiguous shapes."""

    def __init__(self, analysis: Analysis | None, kernel_names: set[str]) -> None:
        self._by_name = {node.layer: node for node in analysis.records.layers} if analysis else {}
        self._by_shapes: dict[tuple[Shape | None, Shape | None], list[NodeRow]] = defaultdict(list)
        for node in self._by_name.values():
            if node.macs and node.layer not in kernel_names:
                self._by_shapes[node.input_shapes[0], node.output_shape].append(node)

    def find(self, name: str, kind: str, input_shape: Shape | None, output_shape: Shape | None) -> NodeRow | None:
        unfused = name.removeprefix("fused ").removesuffix("/MatMulAddFusion")
        if node := self._by_name.get(name) or self._by_name.get(unfused):
            return node
        alike = self._by_shapes[input_shape, output_shape] if any(product in kind for product in _PRODUCTS) else []
        return alike[0] if len({node.macs for node in alike}) == 1 else None


def _row(model: str, name: str, events: list[Event], model_calls: int, nodes: _NodeFinder) -> LayerRow:
    """Makes one node's row from its events in `model_calls` calls, leaving out those of the first call."""
    facts, calls = events[-1]["args"], math.ceil(len(events) / model_calls)
    warm = events[calls:] or events
    time_s = calls * statistics.median(event["dur"] for event in warm) / 1e6
    input_shape, output_shape = (_first_shape(facts.get(f"{side}_type_shape")) for side in ("input", "output"))
    node = nodes.find(name, facts["op_name"], input_shape, output_shape)
    return LayerRow(
        time_source="measured",
        model=model,
        layer=name,
        type=facts["op_name"],
        depth=0,
        calls=calls,
        total_s=time_s,
        self_s=time_s,
        params=node.params if node else None,
        output_shape=output_shape,
        output_bytes=int(facts["output_size"]) if "output_size" in facts else None,
        macs=node.macs if node else None,
        flops=node.flops if node else None,
        moved_bytes=node.moved_bytes if node else None,
        device=facts["provider"].removesuffix("ExecutionProvider").lower(),
    )


def _first_shape(described: list[dict[str, list[int]]] | None) -> Shape | None:
    return tuple(next(iter(described[0].values()))) if described else None
