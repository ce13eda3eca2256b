"""Finds tied weights that an exporter stored twice, once transposed."""

from pathlib import Path

from onnx import TensorProto

from greenprof._util.files import opened
from greenprof.flops.graph import Graph, Tensor
from greenprof.static.onnx import file as onnx_file

_COMPARED_VALUES = 64


def mark_ties(graph: Graph, initializers: list[tuple[TensorProto, Tensor]], path: Path | None) -> None:
    """Compare each embedding table with the matrices of its transposed shape, at a few places."""
    looked_up = {node.inputs.get(0) for node in graph.nodes if node.key == "gather"}
    matrices = [(proto, t) for proto, t in initializers if t.stored and len(t.dims) == 2 and t.bits >= 8 and t.size > 1]
    for table_proto, table in matrices:
        if table not in looked_up:
            continue
        rows, columns = table.dims
        # Prime steps spread the samples over the table.
        places = [(number * 7919 % rows, number * 104_729 % columns) for number in range(_COMPARED_VALUES)]
        positions = [row * columns + column for row, column in places]
        transposed_positions = [column * rows + row for row, column in places]
        for proto, other in matrices:
            if other in looked_up or other.shape != (columns, rows) or other.dtype != table.dtype:
                continue
            own = elements_at(table_proto, table, positions, path)
            is_varied = len(set(own)) > 1  # two tables of zeros are equal without being tied
            if is_varied and own == elements_at(proto, other, transposed_positions, path):
                for copy, original in zip(other.stored or (), table.stored or (), strict=True):
                    copy.same_as = original
                graph.note(
                    "tied_weights",
                    f"The weight {proto.name} is a transposed copy of {table_proto.name}, so the two are treated as "
                    "tied weights and their parameters are counted once.",
                )


def elements_at(proto: TensorProto, tensor: Tensor, positions: list[int], path: Path | None) -> list[bytes]:
    width = tensor.bits // 8
    offset = onnx_file.offset_of(proto)
    if offset is None or path is None:
        content = proto.raw_data
        return [content[position * width : (position + 1) * width] for position in positions]
    elements = []
    with opened(path) as file:
        for position in positions:
            file.seek(offset + position * width)
            elements.append(file.read(width))
    return elements
