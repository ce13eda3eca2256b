"""Loads torch models. Whatever could run code from a file is refused unless the user allows it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import pickle
import re
import runpy
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from greenprof._util.files import opened
from greenprof.errors import ArgumentError, FileError, require, suggestion, warnings_ignored
from greenprof.torch_utils.example_inputs import Arguments, is_module

if TYPE_CHECKING:
    from torch.nn import Module

_SAFE_WAY = "The safe way is an .onnx file, or package.module:factory with --weights in safetensors or a state dict."


def load(
    text: str, weights: Path | None, *, allow_pickle: bool, batch: int, needs_values: bool = True
) -> tuple[Module, object]:
    """The module, and inputs for it where its source suggests any. Without `needs_values`, it may be on meta."""
    path, example = Path(text).expanduser(), None
    if text.startswith("hf:") or (path / "config.json").is_file():
        model, example = _from_hub(text.removeprefix("hf:"), allow_pickle, batch, needs_values)
    elif not path.exists() and re.fullmatch(r".+:[A-Za-z_][\w.]*", text):
        model = _from_factory(*text.rsplit(":", 1), needs_values=needs_values)
    else:
        model, example = _from_file(path, allow_pickle)
    if weights:
        _load_weights(model, weights, allow_pickle)
    return model, example


def _refusal(what: str) -> FileError:
    return FileError(f"{what}, which can run code when it is loaded. If you trust it, add --allow-pickle. {_SAFE_WAY}")


def _from_file(path: Path, allow_pickle: bool) -> tuple[Module, object]:
    with opened(path) as file:
        head = file.read(16)
        names = (
            [name.partition("/")[2] or name for name in zipfile.ZipFile(file).namelist()] if head[:2] == b"PK" else []
        )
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
    """Whatever the file holds."""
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
    """A factory that loads or reads weights fails on the meta device, and is then called as usual."""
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
    names_code = ("auto_map" in settings and not is_built_in) or re.search(
        r'implementation\w*": "[^"]*/', json.dumps(settings)
    )
    if names_code and not allow_pickle:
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
