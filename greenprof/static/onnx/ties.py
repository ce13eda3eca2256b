"""Finds tied weights that an exporter stored twice, once transposed."""

from pathlib import Path
from typing import Any

from greenprof.costs.graph import Graph, Tensor
from greenprof.files import opened
from greenprof.static.onnx import file as onnx_file

_SAMPLES = 64


def mark(graph: Graph, initializers: list[tuple[Any, Tensor]], path: Path | None) -> None:
    """Compare each embedding table with the matrices of its transposed shape, at a few places."""
    looked_up = {node.inputs.get(0) for node in graph.nodes if node.key == "gather"}
    matrices = [(proto, t) for proto, t in initializers if t.stored and len(t.dims) == 2 and t.bits >= 8 and t.size > 1]
    for table_proto, table in (pair for pair in matrices if pair[1] in looked_up):
        rows, columns = table.dims
        places = [(number * 7919 % rows, number * 104_729 % columns) for number in range(_SAMPLES)]
        for proto, other in matrices:
            if other in looked_up or other.shape != (columns, rows) or other.dtype != table.dtype:
                continue
            own = _elements(table_proto, table, [row * columns + column for row, column in places], path)
            if len(set(own)) > 1 and own == _elements(proto, other, [c * rows + r for r, c in places], path):
                for copy, original in zip(other.stored or (), table.stored or (), strict=True):
                    copy.same_as = original
                graph.note(
                    "tied_weights", f"{proto.name} is a transposed copy of {table_proto.name}: its elements count once."
                )


def _elements(proto: Any, tensor: Tensor, positions: list[int], path: Path | None) -> list[bytes]:
    width, offset = tensor.bits // 8, onnx_file.offset_of(proto)
    if offset is None or path is None:
        content = proto.raw_data
        return [content[position * width : (position + 1) * width] for position in positions]
    with opened(path) as file:
        return [file.read(width) for position in positions if file.seek(offset + position * width)]
