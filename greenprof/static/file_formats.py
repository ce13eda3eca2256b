"""Names the format of a file that is plainly not a model that greenprof reads."""

import os
from pathlib import Path
from typing import Any

from greenprof._util.files import opened, too_large
from greenprof.errors import FileError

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
