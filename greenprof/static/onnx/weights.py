"""Finds constants that an exporter worked out and stored, which look like weights and are not."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from greenprof.flops.graph import Graph, Node, Slot, Stored, Tensor
from greenprof.flops.operators import RULES
from greenprof.static.onnx import ties as onnx_ties

_SAMPLES = 256
_STATE_SLOTS = {"lstm": (5, 6), "gru": (5,), "rnn": (5,), "ms.dynamicquantizelstm": (5, 6)}
_OF_AN_UNROLLED_CELL = ("gemm", "matmul", "mul", "sub")
_MOVES = ("expand", "tile", "slice", "split", "concat", "gather", "transpose", "cast")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def mark_folded(graph: Graph, initializers: list[tuple[TensorProto, Tensor]], path: Path | None) -> None:
    uses: dict[Tensor | Stored, list[tuple[Node, Slot]]] = {}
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
        is_as_a_state = bool(own_uses) and all(_is_as_a_state(node, slot, uses) for node, slot in own_uses)
        is_as_a_table = all(node.key in ("mul", "rotaryembedding", *_MOVES) for node, _ in own_uses)
        values = _sampled(proto, tensor, path) if is_as_a_state or is_as_a_table else None
        is_recurrent = all(node.key not in _OF_AN_UNROLLED_CELL for node, _ in own_uses)
        if values is None:  # its data is in another file, and only a recurrent layer's state can be told without it
            stored.is_learned = False if is_as_a_state and is_recurrent else stored.is_learned
        elif is_as_a_state and not values.any():
            stored.is_learned = False
        elif is_as_a_state and is_recurrent:
            stored.is_learned = True
        elif is_as_a_table and sum(size > 1 for size in tensor.dims) > 1 and np.abs(values).max() <= 1:
            tables.setdefault(tensor.dims, []).append((stored, values))
    for alike in tables.values():
        _mark_sines_and_cosines(alike)


def _is_as_a_state(
    node: Node, slot: Slot, uses: dict[Tensor | Stored, list[tuple[Node, Slot]]], depth: int = 0
) -> bool:
    """A recurrent layer's first state; or in an unrolled cell, an operand that has a row for each of the batch."""
    if slot in _STATE_SLOTS.get(node.key, ()):
        return True
    if node.key in ("gemm", "matmul"):
        return slot == 0
    if node.key in ("mul", "sub"):
        return len(node.inputs[slot].shape or ()) > 1 and node.inputs[slot].shape == node.output.shape
    is_passed_on = node.key in _MOVES or (node.key in RULES and RULES[node.key].reads == "view")
    later = [use for output in node.outputs for use in uses.get(output, [])]
    is_recurrent = (one.key not in _OF_AN_UNROLLED_CELL for one, _ in later)
    return (
        is_passed_on
        and depth < 8
        and bool(later)
        and all(is_recurrent)
        and all(_is_as_a_state(*use, uses, depth + 1) for use in later)
    )


def _mark_sines_and_cosines(alike: list[tuple[Stored, NDArray]]) -> None:
    """Rotary position tables come in pairs whose squares add up to 1."""
    for stored, values in alike:
        if np.ptp(values) > 0 and any(np.allclose(values**2 + other**2, 1, atol=5e-3) for _, other in alike):
            stored.is_learned = False


def _sampled(proto: TensorProto, tensor: Tensor, path: Path | None) -> NDArray | None:
    """None if its data is in another file."""
    positions = [number * 7919 % tensor.size for number in range(min(_SAMPLES, tensor.size))]
    if typed := proto.float_data or proto.double_data:
        return np.array([typed[position] for position in positions if position < len(typed)])
    content = b"".join(onnx_ties.elements_at(proto, tensor, positions, path))
    if len(content) != len(positions) * tensor.bits // 8:
        return None
    return np.frombuffer(content, helper.tensor_dtype_to_np_dtype(proto.data_type)).astype(np.float64)
