"""`analyze()` picks the reader for a model, and counts the graph that it gives."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from greenprof._util.arguments import check_flag, check_name
from greenprof._util.files import as_path, within_memory
from greenprof._util.names import default_name
from greenprof.errors import ArgumentError, FileError, GreenprofError, describe, require
from greenprof.flops.graph import Graph
from greenprof.results.graph_analysis import Analysis
from greenprof.results.history import remember
from greenprof.results.records.notes import Note, warning
from greenprof.static.accounting import analysis_of
from greenprof.static.file_formats import Message, check_format
from greenprof.static.onnx import file as onnx_file
from greenprof.torch_utils.example_inputs import arguments_for, is_module

if TYPE_CHECKING:
    from onnx import ModelProto


def analyze(
    model: object,
    inputs: object = None,
    *,
    dims: Mapping[str, int] | None = None,
    function: str | None = None,
    name: str | None = None,
    run: bool = False,
) -> Analysis:
    """Counts a model's MACs, FLOPs, weights and activations without running it, as an `Analysis`.

    A graph of over 1,000,000 nodes, or nested more than 30 deep, is refused. A module whose control flow depends on
    data is run once for real, and is left as it was.

    model: the path of an .onnx, .mlpackage or .mlmodel file, a loaded model of those kinds, or an `nn.Module`, which
        may be on the meta device. ONNX's external data is never read, and may be missing.
    inputs: examples or shapes. A flexible Core ML input otherwise takes its default shape.
    dims: the sizes of symbolic dimensions, by name. One that is left open is taken as 1.
    function: which of a Core ML model's functions to count.
    name: the result's name.
    run: run an ONNX model or a module once on `inputs`, to learn the shapes that depend on data.

    >>> gp.analyze(torch.nn.Linear(4, 8), (1, 4)).macs
    32
    """
    check_name(name)
    check_flag("run", run)
    analysis = counted(model, inputs, dims=dims, function=function, name=name, run=run)
    remember(analysis)
    return analysis


def counted(
    model: object,
    inputs: object,
    *,
    dims: Mapping[str, int] | None = None,
    function: str | None = None,
    name: str | None = None,
    run: bool = False,
) -> Analysis:
    """Does the work of `analyze`, without adding the result to the session's history."""
    if isinstance(model, tuple) and len(model) == 2 and is_module(model[0]) and inputs is None:
        model, inputs = model
    with contextlib.nullcontext() if is_module(model) else _damage_explained(default_name(model)):
        graph = _graph_of(model, inputs, dims, function, run)
        if function is not None and graph.model_format != "Core ML":
            raise ArgumentError("function= is for multi-function Core ML models.")
        if graph.open_dims:
            example = ", ".join(f'"{dim}": ...' for dim in graph.open_dims[:3])
            graph.notes.insert(0, open_dims_note(graph.open_dims, f"Give their real sizes with `dims={{{example}}}`."))
        return analysis_of(graph, name or default_name(model))


def _graph_of(model: object, inputs: object, dims: Mapping[str, int] | None, function: str | None, run: bool) -> Graph:
    """Picks the reader for a model's format. Each is imported only here, since its library is optional."""
    if is_module(model):
        if inputs is None or dims:
            raise ArgumentError(
                "A torch module takes example inputs and no dims, as in analyze(model, torch.ones(1, 8))."
            )
        from greenprof.static import torch_reader

        return torch_reader.read(model, arguments_for(model, inputs), run=run)
    path = as_path(model) if isinstance(model, str | os.PathLike) else None
    if path:
        model = _loaded(path)
    elif isinstance(model, bytes):  # as a session holds it
        model = require("onnx", "greenprof[onnx]").load_from_string(model)
    elif hasattr(model, "get_spec"):
        model = model.get_spec()
    kind = getattr(getattr(model, "DESCRIPTOR", None), "full_name", None)
    if kind == "onnx.ModelProto":
        from greenprof.static.onnx import reader

        return reader.read(cast("ModelProto", model), inputs, dims, path, run=run)
    if kind == "CoreML.Specification.Model":
        if run:
            raise ArgumentError("run=True is for ONNX models and torch modules. greenprof cannot run a Core ML model.")
        from greenprof.static.coreml.reader import read

        return read(model, inputs, dims, function)
    raise ArgumentError(
        f"Cannot analyse a {type(model).__name__}. Give an ONNX or Core ML model or its path, or a torch.nn.Module."
    )


def _loaded(path: Path) -> Message:
    """Parses a model file, which is Core ML if its name or its manifest says so, and otherwise ONNX."""
    suffix = path.suffix.lower()
    if suffix == ".mlmodelc":
        raise FileError(f"{path} is a compiled Core ML model. Give the .mlpackage or .mlmodel that it was made from.")
    is_package = path.is_dir() and (suffix == ".mlpackage" or (path / "Manifest.json").exists())
    if is_package or suffix == ".mlmodel":
        from greenprof.static.coreml.reader import load

        return load(path)
    check_format(path)
    return onnx_file.load(path)


@contextlib.contextmanager
def _damage_explained(model: str) -> Iterator[None]:
    """Blames the file for any unexpected error, since protobuf checks little and a wrong value can reach any line."""
    try:
        with within_memory(model):
            yield
    except GreenprofError:
        raise
    except Exception as error:
        raise FileError(
            f"{model} is damaged, or holds something that greenprof cannot read ({describe(error)}). "
            "Download or export it again."
        ) from error


def open_dims_note(dims: Sequence[str], fix: str) -> Note:
    """Makes the warning that names the symbolic dimensions which were taken as 1."""
    return warning("open_dims", f"These dimensions were not given, and are taken as 1: {', '.join(dims)}. {fix}")
