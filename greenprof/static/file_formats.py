"""Says what is wrong with a file that is not a readable ONNX or Core ML model. Both formats are protobuf messages."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from greenprof._util.files import opened, too_large
from greenprof.errors import FileError
from greenprof.flops.graph import nesting_error

# Each format's offset and signature. Those with an offset come first, since their first bytes can be anything.
_SIGNATURES = {
    (8, b'{"'): "a safetensors file",
    (4, b"ORTM"): "an ORT file",
    (4, b"TFL3"): "a TensorFlow Lite model",
    (0, b"PK\x03\x04"): "a ZIP archive, such as a PyTorch checkpoint. Load it, and pass the module with example inputs",
    (0, b"\x80\x02"): "a pickle. Load it, and pass the module with example inputs",
    (0, b"GGUF"): "a GGUF file",
    (0, b"\x89HDF"): "an HDF5 file",
    (0, b"\x1f\x8b"): "a gzip archive. Unpack it first",
    (0, b"<"): "an HTML or XML page, which is what a failed download often leaves",
    (0, b"{"): "a JSON file",
}
_PROTOBUF_START = b"\x08"  # ONNX and Core ML files begin with their version
_MOST_PROTOBUF_BYTES = 1 << 31  # the format's own limit
_SMALL_BYTES = 1_000_000


Message = Any  # coremltools generates its protobuf classes without type information


def check_format(path: Path) -> None:
    """Refuses a file that is plainly in another format, which it names, or that is too large for protobuf."""
    with opened(path) as file:
        head, size = file.read(16), os.fstat(file.fileno()).st_size
    if not head.startswith(_PROTOBUF_START):
        for (offset, signature), what in _SIGNATURES.items():
            if head[offset:].startswith(signature):
                raise FileError(f"{path} is not an ONNX or Core ML model: it is {what}.")
        if size > _SMALL_BYTES:  # almost any bytes parse as protobuf for a while
            raise FileError(f"{path} is not an ONNX or Core ML model.")
    if size > _MOST_PROTOBUF_BYTES:
        raise too_large(path, "a model that keeps its weights in the same file", _MOST_PROTOBUF_BYTES)


@contextlib.contextmanager
def parse_errors_explained(path: Path, kind: str, verb: str) -> Iterator[None]:
    """Turns a failure to parse a file as `kind` into a FileError. `verb` is how such a model is made."""
    from google.protobuf.message import DecodeError

    try:
        yield
    except (DecodeError, EOFError) as error:
        if "depth" in str(error).lower():  # protobuf has no exception type for its own nesting limit
            raise nesting_error() from error
        with opened(path) as file:
            if file.read(1) != _PROTOBUF_START:
                raise FileError(f"{path} is not {kind}.") from error
        raise FileError(
            f"{path} is cut short or damaged: it does not parse as {kind}. Download or {verb} it again."
        ) from error
