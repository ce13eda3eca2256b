"""Opens an ONNX file without reading its weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from greenprof.costs.graph import MAX_NODES, check_limits
from greenprof.errors import FileError, require
from greenprof.files import opened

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
_RAW_DATA, _TYPED_DATA, _DOC_STRING = 9, (4, 5, 7, 10, 11), 12
_OFFSET_MARK = "greenprof offset "


def load(path: Path) -> Any:
    """The model without its large tensors' data. External data is never opened."""
    onnx = require("onnx", "greenprof[onnx]")
    from google.protobuf.message import DecodeError

    with opened(path) as file:
        starts_well = file.read(1) == b"\x08"  # the IR version, which every writer puts first
        file.seek(0)
        try:
            model = onnx.ModelProto.FromString(_without_weights(file, os.fstat(file.fileno()).st_size, "model", 0))
        except (DecodeError, EOFError) as error:
            if "depth" in str(error).lower():
                check_limits(nesting=100)
            cause = "is cut short or damaged: it does not parse as" if starts_well else "is not"
            raise FileError(f"{path} {cause} an ONNX model.") from error
    if not model.HasField("graph") or not model.graph.output:
        raise FileError(f"{path} is not an ONNX model, or is cut short: it holds no graph with outputs.")
    if not model.opset_import and model.ir_version > 2:
        raise FileError(f"{path} is cut short or damaged: it names no operator set.")
    return model


def offset_of(tensor: Any) -> int | None:
    """Where in the file `load` skipped this tensor's raw data."""
    text = tensor.doc_string
    return int(text[len(_OFFSET_MARK) :]) if text.startswith(_OFFSET_MARK) and text[-1].isdigit() else None


def _without_weights(file: BinaryIO, end: int, message: str, nesting: int) -> bytes:
    """Copy a message field by field, seeking past tensor data."""
    check_limits(nesting=nesting - 1)
    parts: list[bytes] = []
    nodes, mark = 0, b""
    for tag, size in _fields(file, end):
        number, start = tag >> 3, file.tell()
        inner = _LEADS_TO[message].get(number)
        nodes += inner == "node"
        if nodes > MAX_NODES:
            check_limits(nodes=nodes)
        if tag & 7 != 2:
            parts += (_encoded(tag), file.read(size))
        elif size >= _LARGE and message == "tensor" and number in (_RAW_DATA, *_TYPED_DATA):
            file.seek(size, os.SEEK_CUR)
            mark = _field(_DOC_STRING << 3 | 2, f"{_OFFSET_MARK}{start}".encode()) if number == _RAW_DATA else b""
        elif size >= _LARGE and inner:
            parts.append(_field(tag, _without_weights(file, start + size, inner, nesting + (inner == "graph"))))
        else:
            parts.append(_field(tag, file.read(size)))
    return b"".join([*parts, mark])


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Each field's tag and size, with the file at its content."""
    while file.tell() < end:
        tag = _varint(file)
        wire_type, start = tag & 7, file.tell()
        if wire_type == 0:
            _varint(file)
            size = file.tell() - start
            file.seek(start)
        else:
            size = _varint(file) if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, end)
        if not tag >> 3 or file.tell() + size > end:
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
