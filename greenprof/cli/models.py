"""Turns a command's MODEL and --input-shape into a model and its inputs.

A file that could run code when it is loaded is refused, unless the user gives --allow-pickle.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import re
import runpy
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import greenprof as gp
from greenprof._util.files import opened
from greenprof.errors import ArgumentError, FileError, GreenprofError, describe, require, suggestion, warnings_ignored
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import Result, add_notes
from greenprof.static.analyze import counted, open_dims_note
from greenprof.static.file_formats import check_format
from greenprof.static.input_shapes import bind
from greenprof.torch_utils.example_inputs import Arguments, arguments_for, is_module

if TYPE_CHECKING:
    from torch.nn import Module


_GRAPH_SUFFIXES = (".onnx", ".mlpackage", ".mlmodel", ".mlmodelc")
_SPEC = re.compile(
    r"(?:(?P<name>.+?)\s*[=:]\s*)?[(\[]?(?P<sizes>\d+(?:\s*[,x×X ]\s*\d+)*),?[)\]]?(?::(?P<type>[a-z]\w*))?"
)


_SAFE_WAY = "The safe way is an .onnx file, or package.module:factory with --weights in safetensors or a state dict."


class _InputSpec(NamedTuple):
    """One parsed --input-shape, with the batch axis in front."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


@dataclass
class ModelAndInputs:
    """What a command passes to the library, and notes for its result."""

    name: str
    model: object
    inputs: object = None
    items: int = 1
    dims: dict[str, int] | None = None
    notes: list[Note] = field(default_factory=list)

    def add_notes_to(self, result: Result) -> None:
        add_notes(result, self.notes)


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
    """Loads MODEL and makes its inputs. `to_run` is False for static analysis, and `needs_values` for a plan."""
    specs, path = [_parse_shape(text, batch or 1) for text in shapes or ()], Path(model).expanduser()
    if len({spec.name is None for spec in specs}) > 1:
        raise ArgumentError("Name every --input-shape, or none.")
    job = ModelAndInputs(path.name, path, items=batch or 1, dims=_parse_dims(dims))
    if specs:
        job.inputs = {s.name: s.shape for s in specs} if specs[0].name else tuple(s.shape for s in specs)
    if path.suffix.lower() in _GRAPH_SUFFIXES:
        if weights:
            raise ArgumentError("--weights is for a model that package.module:factory builds.")
        return (
            _prepare_onnx(job, path, batch, to_run)
            if path.suffix.lower() == ".onnx"
            else _prepare_coreml(job)
            if to_run
            else job
        )
    if dims:
        raise ArgumentError("--dim is for the symbolic dimensions of an ONNX model. Use --input-shape.")
    with failures_named(f"Cannot load {model}"):
        module, example = _load_module(model, allow_pickle, batch or 1, needs_values)
        if weights:
            _load_weights(module, weights, allow_pickle)
    job.model = module
    if specs:
        job.inputs = _make_tensors(module, job.inputs, specs)
    elif example is None or (isinstance(example, Arguments) and batch):
        raise ArgumentError("Give the input's shape without its batch axis, as in --input-shape 3,224,224.")
    else:
        job.inputs = example
    if isinstance(example, Arguments) and not specs:
        text = "It ran on the example inputs in its file, which count as one item."
        job.notes.append(warning("example_inputs", text))
    return job


def plan_training(
    model: str,
    shapes: list[str] | None,
    batch: int | None,
    allow_pickle: bool,
    optimizer: str,
    lora: int | None,
    options: dict[str, Any],
) -> gp.MemoryPlan:
    """Plans the memory of a training step, for `greenprof inspect --train`."""
    if Path(model).suffix.lower() in _GRAPH_SUFFIXES:
        raise ArgumentError("--train needs a torch model. An ONNX or Core ML graph has no backward pass.")
    torch = require("torch", "greenprof[torch]")
    is_torchs = not re.search("8bit|32bit|^paged", optimizer.lower())
    home = torch.optim if is_torchs else require("bitsandbytes", "bitsandbytes").optim
    classes = {name.lower(): kind for name, kind in vars(home).items() if isinstance(kind, type)}
    if optimizer.lower() not in classes:
        names = [kind.__name__ for kind in classes.values()]
        raise ArgumentError(f"{home.__name__} has no {optimizer!r}. {suggestion(optimizer, names)}")
    job = prepare(model, shapes, batch, None, allow_pickle, to_run=False, needs_values=False)
    assert is_module(job.model)
    inputs = arguments_for(job.model, job.inputs, torch.device("cpu"), has_values=False)
    # A language model's loss keeps a second copy of its logits, which is often what sets the peak.
    tokens = inputs.kwargs.get("decoder_input_ids", inputs.kwargs.get("input_ids", next(iter(inputs.args), None)))
    predicts_tokens = type(job.model).__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration"))
    if predicts_tokens and "labels" in inspect.signature(job.model.forward).parameters:
        inputs.kwargs.setdefault("labels", tokens)
    trained = job.model
    if lora:
        peft = require("peft", "peft")
        with torch.device("meta"):
            trained = peft.get_peft_model(trained, peft.LoraConfig(r=lora, target_modules="all-linear"))
    return gp.plan_memory(trained, inputs, optimizer=classes[optimizer.lower()], name=f"Training {job.name}", **options)


@contextlib.contextmanager
def failures_named(action: str = "The model fails on these inputs; check --input-shape") -> Iterator[None]:
    """Turns any other library's error into a one-line error of the command."""
    try:
        yield
    except GreenprofError:
        raise
    except Exception as error:
        raise GreenprofError(f"{action} ({describe(error)}).") from error


def _parse_shape(text: str, batch: int) -> _InputSpec:
    if not (match := _SPEC.fullmatch(text.strip())):
        raise ArgumentError(f"Cannot read --input-shape {text!r:.60}. Write 3,224,224 or 3x224x224 or NAME=128:int64.")
    return _InputSpec(match["name"], (batch, *map(int, re.findall(r"\d+", match["sizes"]))), match["type"])


def _parse_dims(texts: list[str] | None) -> dict[str, int] | None:
    pairs = [text.rpartition("=")[::2] for text in texts or ()]
    if not all(name and size.isdecimal() for name, size in pairs):
        raise ArgumentError("Write each --dim as NAME=SIZE.")
    return {name: int(size) for name, size in pairs} or None


def _prepare_onnx(job: ModelAndInputs, path: Path, batch: int | None, to_run: bool) -> ModelAndInputs:
    """Binds an ONNX model's shapes. --batch-size goes to the first axis of inputs that no shape was given for."""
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


def _prepare_coreml(job: ModelAndInputs) -> ModelAndInputs:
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


def _make_tensors(model: Module, shapes: object, specs: list[_InputSpec]) -> Arguments:
    import torch

    is_empty = any(weight.is_meta for weight in model.parameters())
    args, kwargs = arguments_for(model, shapes, torch.device("cpu") if is_empty else None)

    def converted(tensor: torch.Tensor, spec: _InputSpec) -> torch.Tensor:
        dtype = getattr(torch, spec.dtype, None) if spec.dtype else tensor.dtype
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"torch has no type {spec.dtype!r}. Use float32, float16, int64 or bool, for example.")
        return tensor.to(dtype) if dtype.is_floating_point or not spec.dtype else torch.ones_like(tensor, dtype=dtype)

    return Arguments(
        tuple(map(converted, args, specs)), {s.name: converted(kwargs[s.name], s) for s in specs if s.name}
    )


def _load_module(text: str, allow_pickle: bool, batch: int, needs_values: bool) -> tuple[Module, object]:
    """Gives a torch module, and any inputs that its source suggests. Without `needs_values`, it may be on meta."""
    path = Path(text).expanduser()
    if text.startswith("hf:") or (path / "config.json").is_file():
        return _from_hub(text.removeprefix("hf:"), allow_pickle, batch, needs_values)
    if not path.exists() and re.fullmatch(r".+:[A-Za-z_][\w.]*", text):
        return _from_factory(*text.rsplit(":", 1), needs_values=needs_values), None
    return _from_file(path, allow_pickle)


def _refusal(what: str) -> FileError:
    return FileError(f"{what}, which can run code when it is loaded. If you trust it, add --allow-pickle. {_SAFE_WAY}")


def _from_file(path: Path, allow_pickle: bool) -> tuple[Module, object]:
    with opened(path) as file:
        head = file.read(16)
        members = zipfile.ZipFile(file).namelist() if head[:2] == b"PK" else []
    names = [member.partition("/")[2] or member for member in members]
    only_weights = FileError(f"{path} holds weights and no model. Give package.module:factory, with --weights {path}.")
    if head[8:9] == b"{":
        raise only_weights
    if head[:2] != b"PK" and head[:1] != b"\x80":
        raise FileError(f"{path} is not a model in a format that greenprof knows. See --help.")
    is_exported = path.suffix == ".pt2" or "archive_format" in names
    is_scripted = not is_exported and "constants.pkl" in names
    if (is_exported or is_scripted) and not allow_pickle:
        raise _refusal(f"{path} is {'an exported program with pickles inside' if is_exported else 'TorchScript'}")
    torch = require("torch", "greenprof[torch]")
    if not allow_pickle:  # only a pickle can hold a module, so it is not worth reading the weights
        if names and not torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise only_weights
        raise _refusal(f"{path} is a pickle")
    with warnings_ignored():
        if is_exported:
            program = torch.export.load(path)
            return program.module(), program.example_inputs and Arguments(*program.example_inputs)
        model = torch.jit.load(path, map_location="cpu") if is_scripted else _unpickled(path, allow_pickle)
    if not is_module(model):
        raise only_weights
    return model, None


def _unpickled(path: Path, allow_pickle: bool) -> Any:
    """Loads a torch pickle: only weights, unless `allow_pickle` is set."""
    if allow_pickle:
        sys.path.insert(0, os.getcwd())  # for the classes that it names
    try:
        with opened(path) as file, warnings_ignored():
            return sys.modules["torch"].load(file, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise _refusal(f"{path} is a pickle of more than weights") from error


def _from_factory(home: str, name: str, *, needs_values: bool) -> Module:
    require("torch", "greenprof[torch]")
    sys.path.insert(0, os.getcwd())
    names = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
    first, *rest = name.split(".")
    if first not in names:
        raise ArgumentError(f"{home} has no {first!r}. {suggestion(first, [n for n in names if n[0] != '_'])}")
    model = names[first]
    for attribute in rest:
        model = getattr(model, attribute)
    model = model if is_module(model) else model() if needs_values else _built_without_values(model)
    if not is_module(model):
        raise ArgumentError(f"{home}:{name} gives a {type(model).__name__}, not a torch module.")
    return model


def _built_without_values(factory: Callable[[], Any]) -> Any:
    """Calls a factory on the meta device. One that loads or reads weights fails there, and is called as usual."""
    with contextlib.suppress(Exception), sys.modules["torch"].device("meta"), warnings_ignored():
        return factory()
    return factory()


def _load_weights(model: Module, path: Path, allow_pickle: bool) -> None:
    with opened(path) as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        require("safetensors.torch", "safetensors").load_model(model, path)
        return
    state = _unpickled(path, allow_pickle)
    for key in ("state_dict", "model_state_dict", "model", "module"):
        state = state[key] if isinstance(state, dict) and isinstance(state.get(key), dict) else state
    missing, unexpected = model.load_state_dict(state, strict=False)
    if missing or unexpected:
        raise FileError(f"{path} does not fit the model. Missing: {missing[:3]}. Unexpected: {unexpected[:3]}.")


def _from_hub(name: str, allow_pickle: bool, batch: int, needs_values: bool) -> tuple[Module, object]:
    transformers = require("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    settings = transformers.PretrainedConfig.get_config_dict(name)[0]
    kind = getattr(transformers, str((settings.get("architectures") or [""])[0]), None)
    is_built_in = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    # A configuration can also name an attention kernel to download.
    names_kernel = re.search(r'implementation\w*": "[^"]*/', json.dumps(settings))
    if (names_kernel or ("auto_map" in settings and not is_built_in)) and not allow_pickle:
        raise _refusal(f"{name} brings Python code of its own")
    loader: Any = kind if is_built_in else transformers.AutoModel
    if needs_values or not is_built_in:
        model = loader.from_pretrained(name, trust_remote_code=allow_pickle, weights_only=not allow_pickle)
    else:  # no weights are downloaded
        with require("torch", "greenprof[torch]").device("meta"):
            config = loader.config_class.from_pretrained(name)
            model = loader(config).to(getattr(config, "dtype", None) or sys.modules["torch"].float32)
    config, side = model.config, getattr(model.config, "image_size", 224)
    shapes = {
        "input_ids": (batch, min(128, getattr(config, "max_position_embeddings", 128))),
        "pixel_values": (batch, getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)),
    }
    example = {model.main_input_name: shapes[model.main_input_name]} if model.main_input_name in shapes else None
    if example and config.is_encoder_decoder:
        example["decoder_input_ids"] = shapes["input_ids"]
    return model, example
