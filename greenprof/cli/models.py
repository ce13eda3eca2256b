"""A command's MODEL and --input-shape, as a model and its inputs."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import greenprof as gp
from greenprof.cli import torch_files
from greenprof.errors import ArgumentError, GreenprofError, describe, require, suggestion
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import Result, add_notes
from greenprof.static.analyze import counted, open_dims_note
from greenprof.static.file_formats import check_format
from greenprof.static.input_shapes import bind
from greenprof.torch_utils.example_inputs import Arguments, arguments_for, is_module

if TYPE_CHECKING:
    import torch


_SPEC = re.compile(
    r"(?:(?P<name>.+?)\s*[=:]\s*)?[(\[]?(?P<sizes>\d+(?:\s*[,x×X ]\s*\d+)*),?[)\]]?(?::(?P<type>[a-z]\w*))?"
)


class _Spec(NamedTuple):
    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


@dataclass
class ModelAndInputs:
    name: str
    model: object
    inputs: object = None
    items: int = 1
    dims: dict[str, int] | None = None
    notes: list[Note] = field(default_factory=list)

    def add_notes_to(self, result: Result) -> None:
        add_notes(result, self.notes)


@contextlib.contextmanager
def failures_named(action: str = "The model fails on these inputs; check --input-shape") -> Iterator[None]:
    try:
        yield
    except GreenprofError:
        raise
    except Exception as error:
        raise GreenprofError(f"{action} ({describe(error)}).") from error


def prepare(
    model: str,
    shapes: list[str] | None,
    batch: int | None,
    weights: Path | None,
    allow_pickle: bool,
    *,
    dims: list[str] | None = None,
    to_run: bool = True,
    needs_values: bool = True,
) -> ModelAndInputs:
    specs, path = [_parsed(text, batch or 1) for text in shapes or ()], Path(model).expanduser()
    if len({spec.name is None for spec in specs}) > 1:
        raise ArgumentError("Name every --input-shape, or none.")
    job = ModelAndInputs(path.name, path, items=batch or 1, dims=_dims(dims))
    if specs:
        job.inputs = {s.name: s.shape for s in specs} if specs[0].name else tuple(s.shape for s in specs)
    if path.suffix.lower() in (".onnx", ".mlpackage", ".mlmodel", ".mlmodelc"):
        if weights:
            raise ArgumentError("--weights is for a model that package.module:factory builds.")
        return _onnx(job, path, batch, to_run) if path.suffix.lower() == ".onnx" else _coreml(job) if to_run else job
    if dims:
        raise ArgumentError("--dim is for the symbolic dimensions of an ONNX model. Use --input-shape.")
    with failures_named(f"Cannot load {model}"):
        module, example = torch_files.load(
            model, weights, allow_pickle=allow_pickle, batch=batch or 1, needs_values=needs_values
        )
    job.model = module
    if specs:
        job.inputs = _typed(module, job.inputs, specs)
    elif example is None or (isinstance(example, Arguments) and batch):
        raise ArgumentError("Give the input's shape without its batch axis, as in --input-shape 3,224,224.")
    else:
        job.inputs = example
    if isinstance(example, Arguments) and not specs:
        job.notes.append(
            warning("example_inputs", "It ran on the example inputs in its file, which count as one item.")
        )
    return job


def _parsed(text: str, batch: int) -> _Spec:
    if not (match := _SPEC.fullmatch(text.strip())):
        raise ArgumentError(f"Cannot read --input-shape {text!r:.60}. Write 3,224,224 or 3x224x224 or NAME=128:int64.")
    return _Spec(match["name"], (batch, *map(int, re.findall(r"\d+", match["sizes"]))), match["type"])


def _dims(texts: list[str] | None) -> dict[str, int] | None:
    pairs = [text.rpartition("=")[::2] for text in texts or ()]
    if not all(name and size.isdecimal() for name, size in pairs):
        raise ArgumentError("Write each --dim as NAME=SIZE.")
    return {name: int(size) for name, size in pairs} or None


def _onnx(job: ModelAndInputs, path: Path, batch: int | None, to_run: bool) -> ModelAndInputs:
    """The file gives the types. --batch-size goes to the first axis of inputs that no shape was given for."""
    from greenprof.static.onnx import file as onnx_file

    check_format(path)
    model = onnx_file.load(path)
    from greenprof.static.onnx.reader import signature

    declared = signature(model)
    given = bind(declared, job.inputs, None).given
    firsts = [axes[0] for name, axes in declared.items() if axes and name not in given]
    if batch and firsts and not any(isinstance(axis, str) or axis == batch for axis in firsts):
        raise ArgumentError(f"The model fixes its batch size at {firsts[0]}, so --batch-size cannot be {batch}.")
    job.dims = {axis: batch or 1 for axis in firsts if isinstance(axis, str)} | (job.dims or {})
    if to_run:
        binding = bind(declared, job.inputs, job.dims)
        job.inputs = shapes = {name: shape for name, shape in binding.shapes.items() if shape}
        job.items = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1) or 1
        if binding.open_dims:
            job.notes.append(open_dims_note(binding.open_dims, "Give their real sizes with --dim or --input-shape."))
    return job


def _coreml(job: ModelAndInputs) -> ModelAndInputs:
    if sys.platform != "darwin":
        raise ArgumentError("Core ML models run only on macOS. Here, use `greenprof inspect`.")
    import numpy as np

    shapes = counted(job.model, job.inputs).input_shapes
    model = require("coremltools", "greenprof[coreml]").models.MLModel(str(job.model))
    feeds: dict[str, object] = {}
    for feature in model.get_spec().description.input:
        shape = shapes[feature.name] or ()
        if feature.type.HasField("imageType"):
            feeds[feature.name] = require("PIL.Image", "pillow").new("L" if shape[1] == 1 else "RGB", shape[:1:-1])
        else:
            feeds[feature.name] = np.ones(shape, np.float32)
    return ModelAndInputs(job.name, model.predict, (feeds,), job.items)


def _typed(model: "torch.nn.Module", shapes: object, specs: list[_Spec]) -> Arguments:
    import torch

    is_empty = any(weight.is_meta for weight in model.parameters())
    args, kwargs = arguments_for(model, shapes, torch.device("cpu") if is_empty else None)

    def converted(tensor: torch.Tensor, spec: _Spec) -> torch.Tensor:
        dtype = getattr(torch, spec.dtype, None) if spec.dtype else tensor.dtype
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"torch has no type {spec.dtype!r}. Use float32, float16, int64 or bool, for example.")
        return tensor.to(dtype) if dtype.is_floating_point or not spec.dtype else torch.ones_like(tensor, dtype=dtype)

    return Arguments(
        tuple(map(converted, args, specs)), {s.name: converted(kwargs[s.name], s) for s in specs if s.name}
    )


# `greenprof inspect --train`.


def plan(
    model: str,
    shapes: list[str] | None,
    batch: int | None,
    allow_pickle: bool,
    *,
    optimizer: str,
    limit: str | None,
    device: str | None,
) -> gp.MemoryPlan:
    if Path(model).suffix.lower() in (".onnx", ".mlpackage", ".mlmodel", ".mlmodelc"):
        raise ArgumentError("--train needs a torch model. An ONNX or Core ML graph has no backward pass.")
    torch = require("torch", "greenprof[torch]")
    classes = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
    if optimizer.lower() not in classes:
        names = [kind.__name__ for kind in classes.values()]
        raise ArgumentError(f"torch.optim has no {optimizer!r}. {suggestion(optimizer, names)}")
    job = prepare(model, shapes, batch, None, allow_pickle, to_run=False, needs_values=False)
    assert is_module(job.model)
    inputs = arguments_for(job.model, job.inputs, torch.device("cpu"), has_values=False)
    # A language model's loss keeps a second copy of its logits, which is often what sets the peak.
    tokens = inputs.kwargs.get("decoder_input_ids", inputs.kwargs.get("input_ids", next(iter(inputs.args), None)))
    predicts_tokens = type(job.model).__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration"))
    if predicts_tokens and "labels" in inspect.signature(job.model.forward).parameters:
        inputs.kwargs.setdefault("labels", tokens)
    return gp.plan_memory(
        job.model, inputs, optimizer=classes[optimizer.lower()], limit=limit, device=device, name=f"Training {job.name}"
    )
