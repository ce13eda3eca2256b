"""The form in which a model of any format is counted: a graph of nodes, and the tensors between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from greenprof.errors import FileError, describe
from greenprof.results.records import Shape
from greenprof.results.records.notes import Note, info

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_NODES = 1_000_000
MAX_NESTING = 30
MAX_ELEMENTS = 2**62
_MAX_NOTES = 20

Slot = int | str  # ONNX numbers its operands; Core ML and torch name them
Attribute = Any  # a number, a string or a list: the model format sets the type for each operator and name


class UnresolvedError(Exception):
    """A figure needs a shape that is not known."""


@dataclass(eq=False, slots=True)
class Stored:
    """A constant in the form in which the model stores it, which may be compressed."""

    elements: int
    bytes: int
    is_index: bool = False  # wide integers and booleans, which are rarely learned
    is_learned: bool | None = None  # None leaves it to how the constant is used
    same_as: Stored | None = None  # set on a second copy of tied weights


@dataclass(eq=False, slots=True)
class Tensor:
    """A tensor's shape and type, without its data. Reading a size that is not known raises `UnresolvedError`."""

    shape: Shape | None = None
    bits: int = 32
    dtype: int | str = 0  # ONNX's number or Core ML's name for the element type; 0 if unknown
    value: NDArray | None = None  # kept where it is small enough to be a shape or an index
    stored: tuple[Stored, ...] | None = None  # set on constants: what they are made from
    base: Tensor | None = None  # set on views: whose memory they share
    items: list[Tensor] | None = None  # set on sequences
    sparse: tuple[int, int] | None = None  # set on sparse tensors: their stored values, and their bytes with indices

    def __post_init__(self) -> None:
        if self.shape is not None and (min(self.shape, default=0) < 0 or math.prod(self.shape) > MAX_ELEMENTS):
            self.shape = None

    @property
    def is_resolved(self) -> bool:
        if self.items is not None:
            return all(item.is_resolved for item in self.items)
        return self.shape is not None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise UnresolvedError
        return self.shape

    @property
    def size(self) -> int:
        if self.items is not None:
            return sum(item.size for item in self.items)
        return self.sparse[0] if self.sparse else math.prod(self.dims)

    @property
    def bytes(self) -> int:
        if self.items is not None:
            return sum(item.bytes for item in self.items)
        if self.sparse:
            return self.sparse[1]
        return (self.size * self.bits + 7) // 8  # rounded up to whole bytes

    def owners(self) -> Iterator[Tensor]:
        """Yields the activations whose memory this tensor uses."""
        owner = self
        while owner.base is not None:
            owner = owner.base
        if owner.items is not None:
            for item in owner.items:
                yield from item.owners()
        elif owner.stored is None:
            yield owner


@dataclass(eq=False, slots=True)
class Node:
    """One operator in a graph, with its operands, outputs and settings."""

    name: str
    op: str  # as the format spells it
    key: str  # its entry in the table of costs
    inputs: dict[Slot, Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    calls: int = 1  # a loop's trips; 0 in a branch that is not counted
    is_unreachable: bool = False  # behind a condition that is known to be false
    problem: str | None = None  # why the reader could not resolve it

    def find(self, *slots: Slot) -> Tensor | None:
        """Gives the first of these operands that the node has, or None."""
        return next((self.inputs[slot] for slot in slots if slot in self.inputs), None)

    def operand(self, *slots: Slot) -> Tensor:
        """Gives the first of these operands, which must exist. With none named, it gives the node's first."""
        found = self.find(*slots) if slots else next(iter(self.inputs.values()), None)
        if found is None:
            raise UnresolvedError
        return found

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass
class Graph:
    """A model's nodes in the order in which they run, with its inputs, outputs and constants."""

    model_format: str
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    constants: list[Stored] = field(default_factory=list)
    open_dims: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    _visited: int = 0

    def store(self, tensor: Tensor, *, is_index: bool = False, is_learned: bool | None = None) -> Tensor:
        """Makes `tensor` a constant that the model holds."""
        tensor.stored = ()
        if tensor.shape is not None:
            tensor.stored = (Stored(tensor.size, tensor.bytes, is_index, is_learned),)
            self.constants += tensor.stored
        return tensor

    def note(self, code: str, text: str) -> None:
        """Tells the user what was assumed in counting."""
        note = info(code, text)
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def count_visit(self) -> None:
        """Counts one more node that a reader has visited, and refuses a model that has too many."""
        self._visited += 1
        check_limits(nodes=self._visited)


def check_limits(*, nodes: int = 0, nesting: int = 0) -> None:
    if nodes > MAX_NODES:
        raise FileError(
            f"The model is too large to analyse: it has more than {MAX_NODES:,} nodes once its functions and loops "
            "are expanded."
        )
    if nesting > MAX_NESTING:
        raise nesting_error()


def nesting_error() -> FileError:
    return FileError(
        f"The model cannot be analysed, because its subgraphs or functions are nested more than {MAX_NESTING} deep. "
        "Check that no function calls itself."
    )


def look_up(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Finds the tensor that a node of a model file refers to by name."""
    if name not in tensors:
        raise FileError(
            f"The model is damaged: it uses the tensor {name!r:.80}, which is not an input, a weight or the output of "
            "an earlier node. Export the model again."
        )
    return tensors[name]


def inference_problem(error: Exception) -> str:
    """Words the `problem` of a node whose output shapes could not be inferred."""
    return (
        f"Shape inference failed, because this node's inputs do not fit its operator ({describe(error)}). "
        "Check the shapes of the model's inputs."
    )


def key_of(op: str) -> str:
    """Gives an operator's key in the table of costs, so that `LeakyRelu` and `leaky_relu_` are one operator."""
    return op.replace("_", "").lower()
