"""Opens an ONNX file without reading its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from greenprof._util.files import opened
from greenprof.errors import FileError, require
from greenprof.flops.graph import check_limits, nesting_error

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

_LARGE = 4096
# Field numbers in onnx.proto: for each message, the fields that lead to tensors.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# Fields of a TensorProto.
_RAW_DATA = 9
_TYPED_DATA = (4, 5, 7, 10, 11)
_DOC_STRING = 12
# Protobuf's wire types. A field's tag is its number shifted left by three bits, plus its wire type.
_VARINT = 0
_LENGTH_PREFIXED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_OFFSET_MARK = "greenprof offset "


def load(path: Path) -> ModelProto:
    """The model without its large tensors' data. External data is never opened."""
    onnx = require("onnx", "greenprof[onnx]")
    from google.protobuf.message import DecodeError

    with opened(path) as file:
        starts_well = file.read(1) == b"\x08"  # the IR version, which every writer puts first
        file.seek(0)
        try:
            content = _without_weights(file, os.fstat(file.fileno()).st_size, "model", 0)
            model = onnx.ModelProto.FromString(content)
        except (DecodeError, EOFError) as error:
            if "depth" in str(error).lower():  # protobuf has no exception type for its own nesting limit
                raise nesting_error() from error
            if not starts_well:
                raise FileError(f"{path} is not an ONNX model.") from error
            raise FileError(
                f"{path} is cut short or damaged: it does not parse as an ONNX model. Download or export it again."
            ) from error
    if not model.HasField("graph") or not model.graph.output:
        raise FileError(f"{path} is not an ONNX model, or is cut short: it holds no graph with outputs.")
    if not model.opset_import and model.ir_version > 2:
        raise FileError(
            f"{path} is cut short or damaged: it does not say which ONNX opset it uses. Download or export it again."
        )
    return model


def offset_of(tensor: TensorProto) -> int | None:
    """Where in the file `load` skipped this tensor's raw data."""
    text = tensor.doc_string
    if text.startswith(_OFFSET_MARK) and text[-1].isdigit():
        return int(text.removeprefix(_OFFSET_MARK))
    return None


def _without_weights(file: BinaryIO, end: int, message: str, nesting: int) -> bytes:
    """Copy a message field by field, seeking past tensor data."""
    check_limits(nesting=nesting - 1)
    parts: list[bytes] = []
    nodes = 0
    mark = b""
    for tag, size in _fields(file, end):
        number, wire_type = divmod(tag, 8)
        start = file.tell()
        inner = _LEADS_TO[message].get(number)
        if inner == "node":
            nodes += 1
            check_limits(nodes=nodes)
        if wire_type != _LENGTH_PREFIXED:
            parts += (_encoded(tag), file.read(size))
        elif size >= _LARGE and message == "tensor" and number in (_RAW_DATA, *_TYPED_DATA):
            file.seek(size, os.SEEK_CUR)
            mark = _offset_field(start) if number == _RAW_DATA else b""
        elif size >= _LARGE and inner:
            inner_nesting = nesting + 1 if inner == "graph" else nesting
            parts.append(_field(tag, _without_weights(file, start + size, inner, inner_nesting)))
        else:
            parts.append(_field(tag, file.read(size)))
    return b"".join([*parts, mark])


def _offset_field(offset: int) -> bytes:
    """A doc_string for `offset_of` to read."""
    return _field(_DOC_STRING << 3 | _LENGTH_PREFIXED, f"{_OFFSET_MARK}{offset}".encode())


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Each field's tag and size, with the file at its content."""
    while file.tell() < end:
        tag = _varint(file)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            start = file.tell()
            _varint(file)
            size = file.tell() - start
            file.seek(start)
        elif wire_type == _LENGTH_PREFIXED:
            size = _varint(file)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise EOFError
        if number == 0 or file.tell() + size > end:
            raise EOFError
        yield tag, size


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise EOFError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)


def _field(tag: int, content: bytes) -> bytes:
    return _encoded(tag) + _encoded(len(content)) + content
