"""Opens a Core ML model's specification. An ML Program's weights stay unread."""

import functools
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from greenprof._util.files import FileKind, opened, read_text
from greenprof.errors import FileError, require
from greenprof.flops.graph import nesting_error
from greenprof.static.file_formats import check_format

Message = Any  # coremltools generates its protobuf classes without type information
_MANIFEST = FileKind("a package's manifest", 10_000_000, lambda start: '"itemInfoEntries"' in start)


def load(path: Path) -> Message:
    source = _root_model(path) if path.is_dir() else path
    schema = _schema()
    from google.protobuf.message import DecodeError

    check_format(source)
    with opened(source) as file:
        content = file.read()
    try:
        spec = schema.Model.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():  # protobuf has no exception type for its own nesting limit
            raise nesting_error() from error
        if not content.startswith(b"\x08"):  # the specification version, which every writer puts first
            raise FileError(f"{source} is not a Core ML model.") from error
        raise FileError(
            f"{source} is cut short or damaged: it does not parse as a Core ML model. Download or convert it again."
        ) from error
    if spec.WhichOneof("Type") is None:
        raise FileError(f"{source} is not a Core ML model, or is cut short: it holds no network or program.")
    return spec


def _root_model(package: Path) -> Path:
    manifest = package / "Manifest.json"
    if not manifest.exists():
        raise FileError(
            f"{package} has no Manifest.json, so it is not a complete .mlpackage. Copy or download the whole folder."
        )
    try:
        entries = json.loads(read_text(manifest, _MANIFEST))
        root = package / "Data" / entries["itemInfoEntries"][entries["rootModelIdentifier"]]["path"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(
            f"{manifest} is damaged: it does not say which file holds the model. Download or convert the model again."
        ) from error
    if not root.is_relative_to(package) or ".." in root.relative_to(package).parts:
        raise FileError(
            f"{manifest} is damaged: the model file that it names is outside the package. "
            "Download or convert the model again."
        )
    return root


@functools.cache
def _schema() -> ModuleType:
    """coremltools' protobuf classes, without its `__init__`, which takes seconds and imports torch."""
    found = None if "coremltools" in sys.modules else importlib.util.find_spec("coremltools")
    if found is None:
        return require("coremltools.proto.Model_pb2", "greenprof[coreml]")
    # Under their real names, so that a later `import coremltools` shares these classes.
    sys.modules["coremltools"] = importlib.util.module_from_spec(found)
    try:
        return require("coremltools.proto.Model_pb2", "greenprof[coreml]")
    finally:
        del sys.modules["coremltools"]
