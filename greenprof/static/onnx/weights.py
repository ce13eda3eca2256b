"""Tells an ONNX model's parameters from its other constants, where their use alone does not show which they are."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, NodeProto, TensorProto, helper

from greenprof.flops.graph import Graph, Node, Slot, Stored, Tensor
from greenprof.flops.operators import RULES
from greenprof.static.onnx.file import elements_at
from greenprof.static.onnx.shapes import make_tensor

_SAMPLES = 256
_COMPARED_VALUES = 64
_LEARNED_ATTRIBUTES = {
    *("coefficients", "intercepts", "support_vectors", "rho", "prob_a", "prob_b"),
    *("nodes_values", "nodes_splits", "class_weights", "target_weights", "leaf_weights", "base_values"),
}
_STATE_SLOTS = {"lstm": (5, 6), "gru": (5,), "rnn": (5,), "ms.dynamicquantizelstm": (5, 6)}
_OF_AN_UNROLLED_CELL = ("gemm", "matmul", "mul", "sub")
_MOVES = ("expand", "tile", "slice", "split", "concat", "gather", "transpose", "cast")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


Uses = dict[Tensor | Stored, list[tuple[Node, Slot]]]  # where each tensor or constant is an operand


def mark_folded(graph: Graph, initializers: list[tuple[TensorProto, Tensor]], path: Path | None) -> None:
    """Marks the constants that an exporter computed and stored as not learned: zero states and rotary tables."""
    uses: Uses = {}
    for node in graph.nodes:
        for slot, tensor in node.inputs.items():
            sources: list[Tensor | Stored] = [tensor, *(tensor.stored or ())]
            for source in sources:
                uses.setdefault(source, []).append((node, slot))
    tables: dict[tuple[int, ...], list[tuple[Stored, NDArray]]] = {}
    for proto, tensor in initializers:
        if not tensor.stored or tensor.size < 2 or proto.data_type not in _FLOATS:
            continue
        (stored,), own_uses = tensor.stored, uses.get(tensor.stored[0], [])
        is_state = bool(own_uses) and all(_is_used_as_state(node, slot, uses) for node, slot in own_uses)
        is_table = all(node.key in ("mul", "rotaryembedding", *_MOVES) for node, _ in own_uses)
        values = _sampled(proto, tensor, path) if is_state or is_table else None
        is_recurrent = all(node.key not in _OF_AN_UNROLLED_CELL for node, _ in own_uses)
        if values is None:  # its data is in another file, and only a recurrent layer's state can be told without it
            stored.is_learned = False if is_state and is_recurrent else stored.is_learned
        elif is_state and not values.any():
            stored.is_learned = False
        elif is_state and is_recurrent:
            stored.is_learned = True
        elif is_table and sum(size > 1 for size in tensor.dims) > 1 and np.abs(values).max() <= 1:
            tables.setdefault(tensor.dims, []).append((stored, values))
    for alike in tables.values():
        _mark_sines_and_cosines(alike)


def _is_used_as_state(node: Node, slot: Slot, uses: Uses, depth: int = 0) -> bool:
    """Tells whether an operand is a recurrent layer's first state, or has the batch's rows in an unrolled cell."""
    if slot in _STATE_SLOTS.get(node.key, ()):
        return True
    if node.key in ("gemm", "matmul"):
        return slot == 0
    if node.key in ("mul", "sub"):
        return len(node.inputs[slot].shape or ()) > 1 and node.inputs[slot].shape == node.output.shape
    is_passed_on = node.key in _MOVES or (node.key in RULES and RULES[node.key].reads == "view")
    later = [use for output in node.outputs for use in uses.get(output, [])]
    if not is_passed_on or not later or depth >= 8 or any(one.key in _OF_AN_UNROLLED_CELL for one, _ in later):
        return False
    return all(_is_used_as_state(*use, uses, depth + 1) for use in later)


def _mark_sines_and_cosines(alike: list[tuple[Stored, NDArray]]) -> None:
    """Marks rotary position tables, which come in pairs whose squares add up to 1."""
    for stored, values in alike:
        if np.ptp(values) > 0 and any(np.allclose(values**2 + other**2, 1, atol=5e-3) for _, other in alike):
            stored.is_learned = False


def _sampled(proto: TensorProto, tensor: Tensor, path: Path | None) -> NDArray | None:
    """Reads a sample of a constant's values, or gives None if its data is in another file."""
    positions = [number * 7919 % tensor.size for number in range(min(_SAMPLES, tensor.size))]
    if typed := proto.float_data or proto.double_data:
        return np.array([typed[position] for position in positions if position < len(typed)])
    content = b"".join(elements_at(proto, positions, tensor.bits // 8, path))
    if len(content) != len(positions) * tensor.bits // 8:
        return None
    return np.frombuffer(content, helper.tensor_dtype_to_np_dtype(proto.data_type)).astype(np.float64)


def mark_ties(graph: Graph, initializers: list[tuple[TensorProto, Tensor]], path: Path | None) -> None:
    """Finds tied weights that were stored twice, by comparing samples of embedding tables and transposed matrices."""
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
            own = elements_at(table_proto, positions, table.bits // 8, path)
            is_varied = len(set(own)) > 1  # two tables of zeros are equal without being tied
            if is_varied and own == elements_at(proto, transposed_positions, table.bits // 8, path):
                for copy, original in zip(other.stored or (), table.stored or (), strict=True):
                    copy.same_as = original
                graph.note(
                    "tied_weights",
                    f"The weight {proto.name} is a transposed copy of {table_proto.name}, so the two are treated as "
                    "tied weights and their parameters are counted once.",
                )


def add_attribute_weights(graph: Graph, proto: NodeProto, node: Node) -> None:
    """Stores the attributes in which a classical model, such as scikit-learn's, keeps its weights.

    The tables that say how a tree is built, or what its classes are called, are constants but not parameters.
    """
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.TENSOR:
            tensor = make_tensor(attribute.t.dims, attribute.t.data_type)
        elif attribute.floats:
            tensor = make_tensor([len(attribute.floats)], TensorProto.FLOAT)
        elif attribute.ints:
            tensor = make_tensor([len(attribute.ints)], TensorProto.INT64)
        elif attribute.strings:
            tensor = make_tensor([sum(map(len, attribute.strings))], TensorProto.UINT8)
        else:
            continue
        is_learned = attribute.name.removesuffix("_as_tensor") in _LEARNED_ATTRIBUTES
        graph.store(tensor, is_learned=is_learned)
        if is_learned:
            node.inputs[attribute.name] = tensor
