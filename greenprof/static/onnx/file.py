"""Opens an ONNX file without reading its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from greenprof._util.files import opened
from greenprof.errors import FileError, require
from greenprof.flops.graph import check_limits
from greenprof.static.file_formats import parse_errors_explained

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
    """Parses a model without the data of its large tensors. External data is never opened."""
    onnx = require("onnx", "greenprof[onnx]")
    with parse_errors_explained(path, "an ONNX model", "export"), opened(path) as file:
        model = onnx.ModelProto.FromString(_without_weights(file, os.fstat(file.fileno()).st_size, "model", 0))
    if not model.HasField("graph") or not model.graph.output:
        raise FileError(f"{path} is not an ONNX model, or is cut short: it holds no graph with outputs.")
    if not model.opset_import and model.ir_version > 2:
        raise FileError(
            f"{path} is cut short or damaged: it does not say which ONNX opset it uses. Download or export it again."
        )
    return model


def elements_at(tensor: TensorProto, positions: list[int], width: int, path: Path | None) -> list[bytes]:
    """Reads elements of a tensor's raw data, each of `width` bytes. Those that `load` skipped are in `path`."""
    offset = tensor.doc_string.removeprefix(_OFFSET_MARK)
    if path is None or offset == tensor.doc_string or not offset.isdecimal():
        content = tensor.raw_data
        return [content[position * width : (position + 1) * width] for position in positions]
    elements = []
    with opened(path) as file:
        for position in positions:
            file.seek(int(offset) + position * width)
            elements.append(file.read(width))
    return elements


def _without_weights(file: BinaryIO, end: int, message: str, nesting: int) -> bytes:
    """Copies a protobuf message field by field, and seeks past the data of large tensors."""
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
            parts += (_as_varint(tag), file.read(size))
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
    """Makes a `doc_string` field that tells `elements_at` where the skipped data is."""
    return _field(_DOC_STRING << 3 | _LENGTH_PREFIXED, f"{_OFFSET_MARK}{offset}".encode())


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yields each field's tag and size, with the file at that field's content."""
    while file.tell() < end:
        tag = _read_varint(file)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            start = file.tell()
            _read_varint(file)
            size = file.tell() - start
            file.seek(start)
        elif wire_type == _LENGTH_PREFIXED:
            size = _read_varint(file)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise EOFError
        if number == 0 or file.tell() + size > end:
            raise EOFError
        yield tag, size


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise EOFError


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _as_varint(value >> 7)


def _field(tag: int, content: bytes) -> bytes:
    return _as_varint(tag) + _as_varint(len(content)) + content
