"""`analyze()`: picks the reader for a model, and counts its graph."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from greenprof.arguments import check_name
from greenprof.costs.graph import Graph
from greenprof.errors import ArgumentError, FileError
from greenprof.files import as_path, opened
from greenprof.results.analysis import Analysis
from greenprof.results.history import remember
from greenprof.results.notes import warning
from greenprof.results.result import now
from greenprof.runtimes.inputs import call_of_module, is_module
from greenprof.static.accounting import account

_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint. Load it, and pass the module with example inputs",
    b"\x80\x02": "a pickle. Load it, and pass the module with example inputs",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"<": "an HTML or XML page, as a failed download leaves",
    b"{": "a JSON file",
}
_AT_AN_OFFSET = {(4, b"TFL3"): "a TensorFlow Lite model", (4, b"ORTM"): "an ORT file", (8, b'{"'): "a safetensors file"}


def analyze(
    model: Any,
    inputs: Any = None,
    *,
    dims: Mapping[str, int] | None = None,
    function: str | None = None,
    name: str | None = None,
) -> Analysis:
    """Count a model's MACs, FLOPs, parameters and activation memory, without running it.

    model: the path of an .onnx, .mlpackage or .mlmodel; a loaded ONNX model or `MLModel`; or a `torch.nn.Module`.
    inputs: examples or shapes: one value, a tuple, or a mapping by name. A module needs them.
    dims: sizes for symbolic dimensions, by name.
    function: which function of a multi-function Core ML model.
    name: what `greenprof.runs(name)` finds the result by.
    """
    check_name(name)
    analysis = counted(model, inputs, dims=dims, function=function, name=name)
    remember(analysis)
    return analysis


def counted(
    model: Any, inputs: Any, *, dims: Any = None, function: str | None = None, name: str | None = None
) -> Analysis:
    if isinstance(model, tuple) and len(model) == 2 and is_module(model[0]) and inputs is None:
        model, inputs = model
    graph = _graph_of(model, inputs, dims, function)
    if function is not None and graph.model_format != "Core ML":
        raise ArgumentError("function= is for multi-function Core ML models.")
    if graph.open_dims:
        example = ", ".join(f'"{dim}": ...' for dim in graph.open_dims[:3])
        text = f"Taken as 1: {', '.join(graph.open_dims)}. Give real sizes with `dims={{{example}}}`."
        graph.notes.insert(0, warning("open_dims", text))
    return Analysis._from(account(graph) | {"name": name or default_name(model), "created": now()})


def default_name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return str(getattr(model, "__name__", None) or type(model).__name__)


def _graph_of(model: Any, inputs: Any, dims: Any, function: str | None) -> Graph:
    if is_module(model):
        if inputs is None or dims:
            raise ArgumentError("A module's sizes come from example inputs, as in analyze(model, torch.ones(1, 8)).")
        from greenprof.static.torch import reader as torch_reader

        return torch_reader.read(model, *call_of_module(model, inputs))
    path = as_path(model) if isinstance(model, str | os.PathLike) else None
    if path:
        model = _loaded(path)
    elif hasattr(model, "get_spec"):
        model = model.get_spec()
    kind = getattr(getattr(model, "DESCRIPTOR", None), "full_name", None)
    if kind == "onnx.ModelProto":
        from greenprof.static.onnx import reader as onnx_reader

        return onnx_reader.read(model, inputs, dims, path)
    if kind == "CoreML.Specification.Model":
        from greenprof.static.coreml import reader as coreml_reader

        return coreml_reader.read(model, inputs, dims, function)
    raise ArgumentError(
        f"Cannot analyse a {type(model).__name__}. Give an ONNX or Core ML model or its path, or a torch.nn.Module."
    )


def _loaded(path: Path) -> Any:
    from greenprof.static.coreml import file as coreml_file
    from greenprof.static.onnx import file as onnx_file

    suffix = path.suffix.lower()
    if suffix == ".mlmodelc":
        raise FileError(f"{path} is a compiled Core ML model. Give the .mlpackage or .mlmodel that it was made from.")
    if path.is_dir() and (suffix == ".mlpackage" or (path / "Manifest.json").exists()):
        return coreml_file.load(path)
    check_format(path)
    if suffix == ".mlmodel":
        return coreml_file.load(path)
    return onnx_file.load(path)


def check_format(path: Path) -> None:
    """Name the format of a file that is plainly no ONNX or Core ML model."""
    with opened(path) as file:
        head = file.read(16)
    signatures = {(0, magic): what for magic, what in _OTHER_FORMATS.items()} | _AT_AN_OFFSET
    for (offset, magic), what in reversed(signatures.items()):
        if head[offset:].startswith(magic) and head[:1] != b"\x08":
            raise FileError(f"{path} is not an ONNX or Core ML model: it is {what}.")
