"""Reads an ONNX model as a `Graph`."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
    numpy_helper,
)

from greenprof.errors import FileError
from greenprof.flops.graph import Attribute, Graph, Node, Slot, Tensor, UnresolvedError, check_limits, key_of, look_up
from greenprof.flops.operators import RULES, key_in
from greenprof.static import accounting
from greenprof.static.input_shapes import Binding, bind, is_sequence
from greenprof.static.onnx import flow, shapes, weights

_STANDARD = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")
_PLAIN = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING)


def read(
    model: ModelProto, inputs: object, dims: Mapping[str, int] | None, path: Path | None = None, *, run: bool = False
) -> Graph:
    """Walks a model with its inputs' sizes filled in. With `run`, shapes that depend on data come from one real run."""
    binding = bind(signature(model), inputs, dims)
    reader = _Reader(model, binding, shapes.shapes_in_a_run(model, path, binding.given) if run else {})
    weights.mark_ties(reader.graph, reader.initializers, path)
    weights.mark_folded(reader.graph, reader.initializers, path)
    if run:
        text = "Shapes that depend on data were taken from one run on the given inputs. Other inputs give other counts."
        reader.graph.note("model_was_run", text)
    return reader.graph


def signature(model: ModelProto) -> dict[str, list[int | str] | None]:
    """Gives each input's axes. One that has neither a size nor a name is called `input[axis]`."""
    constants = {tensor.name for tensor in model.graph.initializer}
    found: dict[str, list[int | str] | None] = {}
    for entry in model.graph.input:
        if entry.name in constants:
            continue
        kind = entry.type.optional_type.elem_type if entry.type.HasField("optional_type") else entry.type
        _check_text("an input's name or axis", entry.name, *(axis.dim_param for axis in kind.tensor_type.shape.dim))
        axes: list[int | str] = []
        for number, axis in enumerate(kind.tensor_type.shape.dim):
            if axis.HasField("dim_value") and axis.dim_value >= 0:
                axes.append(axis.dim_value)
            else:
                axes.append(axis.dim_param.strip("?") or f"{entry.name}[{number}]")
        found[entry.name] = axes if kind.tensor_type.HasField("shape") else None
    return found


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph, subgraph or function call can refer to."""

    tensors: ChainMap[str, Tensor]
    opsets: dict[str, int]
    prefix: str
    declared: dict[str, TypeProto]  # the types that the file states
    attributes: dict[str, AttributeProto]  # of the function call that is being expanded
    home: str  # names where its constants are stored


class _Reader:
    """Walks a model once, node by node, and leaves the result in `graph`."""

    def __init__(self, model: ModelProto, binding: Binding, observed: Mapping[str, Tensor]) -> None:
        self._observed = observed
        self.graph = Graph("ONNX", open_dims=binding.open_dims)
        self.initializers: list[tuple[TensorProto, Tensor]] = []
        self._binding = binding
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._sizes: dict[tuple[str, str, str], tuple[int, int]] = {}  # what `_expanded_size` gave for each function
        self._constants: dict[tuple[str, str], Tensor] = {}
        node_count, _ = self._expanded_size(model.graph.node, 0)
        check_limits(nodes=node_count)
        for name in binding.resized:
            self.graph.note(
                "input_resized",
                f"The shape given for input {name} differs from the fixed shape in the model file. The counts are "
                "for the given shape, which a runtime may refuse unless the model is exported with it.",
            )
        types = {entry.name: entry.type for entry in model.graph.input}
        self.graph.inputs = {name: self._input(name, types[name]) for name in signature(model)}
        opsets = _opsets(model) or {"": 1}
        scope = _Scope(ChainMap(), opsets, prefix="", declared={}, attributes={}, home="")
        self.graph.outputs = self.walk(model.graph, scope, self.graph.inputs, "")

    def walk(self, proto: GraphProto, outer: _Scope, given: Mapping[str, Tensor], prefix: str) -> list[Tensor]:
        """Adds a graph's nodes, and gives its outputs."""
        declared = {} if self._binding.resized else {v.name: v.type for v in (*proto.value_info, *proto.output)}
        scope = replace(outer, tensors=outer.tensors.new_child(), prefix=prefix, declared=declared, home=prefix)
        for stored in proto.initializer:
            scope.tensors[stored.name] = self._constant(stored, (prefix, stored.name))
        for sparse in proto.sparse_initializer:
            scope.tensors[sparse.values.name] = self._sparse_constant(sparse)
        scope.tensors.update(given)
        for node in _in_running_order(proto.node, scope.tensors):
            self._visit(node, scope)
        return [look_up(output.name, scope.tensors) for output in proto.output]

    def _expanded_size(self, nodes: Sequence[NodeProto], nesting: int) -> tuple[int, int]:
        """Counts how many nodes these expand to, and how deep, without expanding them."""
        check_limits(nesting=nesting)
        count, depth = len(nodes), 0
        check_limits(nodes=count)
        for node in nodes:
            inner = [
                self._expanded_size(a.g.node, nesting + 1) for a in node.attribute if a.type == AttributeProto.GRAPH
            ]
            if self._functions and (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._sizes:
                    self._sizes[key] = self._expanded_size(self._functions[key].node, nesting + 1)
                inner.append(self._sizes[key])
            for inner_count, inner_depth in inner:
                count += inner_count
                depth = max(depth, inner_depth + 1)
        check_limits(nesting=nesting + depth)
        return count, depth

    def _input(self, name: str, kind: TypeProto) -> Tensor:
        given = self._binding.given.get(name)
        if is_sequence(given):
            return Tensor(items=[shapes.tensor_of_array(np.asarray(item)) for item in given])
        if isinstance(given, list) and not given and kind.HasField("sequence_type"):
            return Tensor(items=[])
        dtype = int(shapes.tensor_of_type(kind).dtype)
        tensor = shapes.make_tensor(self._binding.shapes[name], dtype)
        if given is not None and not isinstance(given, tuple | list) and shapes.is_small(tensor):
            # The values only help, as a shape or a trip count. NumPy cannot read a tensor that is on a GPU or needs
            # gradients, and has no match for some of ONNX's types.
            with contextlib.suppress(KeyError, OverflowError, RuntimeError, TypeError, ValueError):
                tensor.value = np.asarray(given).astype(helper.tensor_dtype_to_np_dtype(dtype))
        return tensor

    def _constant(self, proto: TensorProto, place: tuple[str, str]) -> Tensor:
        """Stores the constant at `place` once, although a loop's body is walked several times."""
        if place not in self._constants:
            tensor = self._constants[place] = shapes.make_tensor(proto.dims, proto.data_type)
            if shapes.is_small(tensor) and proto.data_location != TensorProto.EXTERNAL:
                # The shape is enough for counting if the type is unknown or the data does not match the shape.
                with contextlib.suppress(LookupError, OverflowError, TypeError, ValueError):
                    tensor.value = numpy_helper.to_array(proto)
            self.graph.store(tensor, is_index=proto.data_type in shapes.INDEX_TYPES)
            self.initializers.append((proto, tensor))
        return self._constants[place]

    def _sparse_constant(self, proto: SparseTensorProto) -> Tensor:
        tensor = shapes.make_tensor(proto.dims, proto.values.data_type)
        values, indices = (shapes.make_tensor(part.dims, part.data_type) for part in (proto.values, proto.indices))
        tensor.sparse = values.size, values.bytes + indices.bytes
        return self.graph.store(tensor)

    def _visit(self, proto: NodeProto, scope: _Scope) -> None:
        self.graph.count_visit()
        proto = _with_call_attributes(proto, scope.attributes)
        op = proto.op_type
        name = proto.name or next(filter(None, proto.output), op)
        _check_text("a node's name or operator", op, name, proto.domain, *(a.name for a in proto.attribute))
        name = scope.prefix + name
        operands: dict[Slot, Tensor] = {n: look_up(text, scope.tensors) for n, text in enumerate(proto.input) if text}
        node = Node(name, op, _key(proto), operands, [], _plain_attributes(proto))
        function = self._functions.get((proto.domain, op, proto.overload))
        if function:
            outputs = self._expand_function(function, proto, node, scope)
        elif node.key == "constant" and proto.attribute and proto.output:
            outputs = [self._constant_node(proto, scope)]
        elif proto.domain in _STANDARD and op in flow.WITH_SUBGRAPHS:
            graphs = {a.name: a.g for a in proto.attribute if a.type == AttributeProto.GRAPH}
            outputs = flow.walk_subgraphs(self.graph, node, graphs, functools.partial(self._walk_inner, scope))
        else:
            outputs = self._add_operator(proto, node, scope)
        for number, text in enumerate(proto.output):
            scope.tensors[text] = outputs[number] if number < len(outputs) else Tensor()

    def _walk_inner(self, scope: _Scope, proto: GraphProto, operands: list[Tensor], prefix: str) -> list[Tensor]:
        given = {entry.name: operand for entry, operand in zip(proto.input, operands, strict=False)}
        return self.walk(proto, scope, given, prefix)

    def _add_operator(self, proto: NodeProto, node: Node, scope: _Scope) -> list[Tensor]:
        """Adds a node that is neither a function, a constant nor control flow, and gives its outputs."""
        is_on_sequence = node.op != "Identity" or (0 in node.inputs and node.inputs[0].items is not None)
        if proto.domain in _STANDARD and node.op in flow.ON_SEQUENCES and is_on_sequence:
            try:
                outputs = [flow.ON_SEQUENCES[node.op](node)]
            except (UnresolvedError, LookupError, ValueError, ArithmeticError):
                outputs = [Tensor()]
        else:
            outputs = shapes.infer_outputs(proto, node, scope.opsets)
        for number, (text, output) in enumerate(zip(proto.output, outputs, strict=False)):
            if (seen := self._observed.get(text)) and output.items is None and seen.shape != output.shape:
                outputs[number], node.problem = replace(seen), None
            elif not output.is_resolved and not node.problem and text in scope.declared:
                stated = shapes.tensor_of_type(scope.declared[text], self._binding.dims)
                outputs[number] = stated if stated.is_resolved else output
        node.outputs = [output for text, output in zip(proto.output, outputs, strict=False) if text]
        if node.key == "constantofshape" and node.inputs and node.outputs and node.operand().stored is not None:
            self.graph.store(node.output, is_index=node.output.dtype in shapes.INDEX_TYPES)
            if node.output.is_resolved:
                return outputs
        if proto.domain == "ai.onnx.ml" or node.key not in RULES:
            weights.add_attribute_weights(self.graph, proto, node)
        if node.op == "ZipMap":  # its maps hold the same numbers as its input
            outputs = node.outputs = [replace(node.operand(), base=node.operand())]
        accounting.add_or_fold(self.graph, node)
        if node.key == "dequantizepacked" and node.outputs and node.output.is_resolved:
            for stored in node.output.stored or ():
                stored.elements = node.output.size
        return outputs

    def _constant_node(self, proto: NodeProto, scope: _Scope) -> Tensor:
        attribute = proto.attribute[0]
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self._sparse_constant(value)
        if attribute.type != AttributeProto.TENSOR:
            value = numpy_helper.from_array(np.array(value, _constant_type(attribute.name)))
        return self._constant(value, (scope.home, proto.output[0]))

    def _expand_function(self, function: FunctionProto, call: NodeProto, node: Node, outer: _Scope) -> list[Tensor]:
        attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        # Constants in a function's body are stored once, unless they come from the call.
        home = node.name if attributes else f"{function.domain}:{function.name}:{function.overload}"
        given = {text: node.inputs[slot] for slot, text in enumerate(function.input) if slot in node.inputs}
        missing = set(function.input) - set(given)
        opsets = outer.opsets | _opsets(function)
        scope = _Scope(ChainMap(given), opsets, prefix=f"{node.name}/", declared={}, attributes=attributes, home=home)
        for proto in function.node:
            if missing.intersection(proto.input):
                proto = NodeProto.FromString(proto.SerializeToString())
                proto.input[:] = ["" if text in missing else text for text in proto.input]
            self._visit(proto, scope)
        return [look_up(text, scope.tensors) for text in function.output]


def _check_text(what: str, *values: object) -> None:
    if not all(isinstance(value, str) for value in values):  # protobuf gives bytes for invalid UTF-8
        raise FileError(f"The model is damaged: {what} is not text. Download or export it again.")


def _constant_type(attribute_name: str) -> type:
    """Reads the type from the name of a Constant node's attribute, such as `value_floats` or `value_int`."""
    if "float" in attribute_name:
        return np.float32
    return np.int64 if "int" in attribute_name else object


def _opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}


def _key(proto: NodeProto) -> str:
    if proto.domain == "com.microsoft":
        return key_in("ms", proto.op_type)
    return key_of(proto.op_type) if proto.domain in _STANDARD else f"{proto.domain}:{proto.op_type}"


def _plain_attributes(proto: NodeProto) -> dict[str, Attribute]:
    return {
        a.name: a.s.decode(errors="replace") if a.type == AttributeProto.STRING else helper.get_attribute_value(a)
        for a in proto.attribute
        if a.type in _PLAIN
    }


def _with_call_attributes(proto: NodeProto, given: dict[str, AttributeProto]) -> NodeProto:
    """Fills in the attributes by which a node inside a function refers to those of the call."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    resolved = NodeProto.FromString(proto.SerializeToString())
    del resolved.attribute[:]
    for attribute in proto.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _in_running_order(nodes: Sequence[NodeProto], known: Mapping[str, Tensor]) -> Iterator[NodeProto]:
    """Yields the nodes in file order, except that each waits for its inputs. Some tools write graphs unsorted."""
    makers = {text: number for number, node in enumerate(nodes) for text in node.output if text}
    begun: set[int] = set()
    for first in range(len(nodes)):
        stack = [] if first in begun else [first]
        while stack:
            begun.add(stack[-1])
            node = nodes[stack[-1]]
            waits = (makers[text] for text in node.input if text in makers and text not in known)
            if (earlier := next((number for number in waits if number not in begun), None)) is not None:
                stack.append(earlier)
            else:
                stack.pop()
                yield node
