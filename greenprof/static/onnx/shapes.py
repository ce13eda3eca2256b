"""Works out the output shapes of one ONNX node, from inputs whose sizes are all known, or takes them from a real run.

onnx infers the standard operators, and its reference evaluator works out the small tensors that become shapes.
onnx-shape-inference, which is slower to import, covers the rest.
"""

import contextlib
import dataclasses
import functools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from greenprof.errors import ArgumentError, FileError, describe, require, warnings_ignored
from greenprof.flops.graph import Node, Slot, Tensor, inference_problem
from greenprof.static.input_shapes import is_shape
from greenprof.torch_utils.nested import is_tensor

INDEX_TYPES = {TensorProto.INT32, TensorProto.INT64, TensorProto.UINT64, TensorProto.BOOL, TensorProto.STRING}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

# ONNX Runtime's fusions that neither library knows, and the standard operator and operands that shape each.
_SHAPED_LIKE = {
    "ms.fusedconv": ("Conv", (0, 1)),
    "ms.fusedgemm": ("Gemm", (0, 1)),
    "ms.dynamicquantizematmul": ("MatMul", (0, 1)),
    "ms.matmulintegertofloat": ("MatMul", (0, 1)),
    "ms.gemmfastgelu": ("MatMul", (0, 1)),
    "layernormalization": ("LayerNormalization", (0, 1)),
    "simplifiedlayernormalization": ("LayerNormalization", (0, 1)),
    "ms.dynamicquantizelstm": ("LSTM", (0,)),
}


def _bits_of(type_name: str) -> int:
    """Gives the width of an ONNX type. Most names hold it, as INT4 and FLOAT8E5M2 do."""
    if width := re.search(r"\d+", type_name):
        return int(width[0])
    return {"DOUBLE": 64, "BOOL": 8, "STRING": 64}.get(type_name, 32)


_BITS = {number: _bits_of(name) for name, number in TensorProto.DataType.items()}


def infer_outputs(proto: NodeProto, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    """Gives a tensor for each of a node's outputs, and sets `node.problem` where its inputs do not fit it."""
    outputs = [Tensor() for _ in proto.output]
    if not all(operand.shape is not None and operand.dtype for operand in node.inputs.values()):
        return outputs
    _normalise_operands(node)
    schema = _schema_of(proto.op_type, proto.domain, opsets.get(proto.domain))
    try:
        if schema:
            outputs = _by_onnx(schema, proto, node.inputs, opsets)
        elif node.key in _SHAPED_LIKE:
            outputs = _by_standard_operator(proto, node)
    except Exception as error:  # onnx's C++ errors arrive as many types, and one bad node must not end the analysis
        node.problem = inference_problem(error)
    wanted = [output for name, output in zip(proto.output, outputs, strict=True) if name]
    # Neither library has an error class for a node that it cannot handle. Shapes left open are reported later.
    if schema and _can_evaluate(proto, node, wanted):
        with contextlib.suppress(Exception):
            return _evaluated(proto, node, opsets)
    if not all(output.is_resolved for output in wanted) and not node.problem:
        with contextlib.suppress(Exception):
            second = _by_library(proto, node, opsets)
            outputs = [a if a.is_resolved or not b.dtype else b for a, b in zip(outputs, second, strict=True)]
    return outputs


def make_tensor(shape: Iterable[int] | None, dtype: int | str, value: NDArray | None = None) -> Tensor:
    return Tensor(None if shape is None else tuple(shape), _BITS.get(dtype, 32), dtype, value)


def tensor_of_array(value: NDArray) -> Tensor:
    return make_tensor(value.shape, helper.np_dtype_to_tensor_dtype(value.dtype), value)


def is_small(result: Tensor) -> bool:
    """Tells whether a tensor is small enough to be a shape, an index or a scale."""
    return result.shape is not None and result.size <= (512 if result.dtype in INDEX_TYPES else 16)


def tensor_of_type(kind: TypeProto, dims: dict[str, int] | None = None) -> Tensor:
    """Makes a tensor from a declared type. `dims` gives the sizes of symbolic dimensions."""
    described = kind.optional_type.elem_type.tensor_type if kind.HasField("optional_type") else kind.tensor_type
    if not described.HasField("shape"):
        return make_tensor(None, described.elem_type)
    sizes = []
    for axis in described.shape.dim:
        size = axis.dim_value if axis.HasField("dim_value") else (dims or {}).get(axis.dim_param)
        if size is None:
            return make_tensor(None, described.elem_type)
        sizes.append(size)
    return make_tensor(sizes, described.elem_type)


def _normalise_operands(node: Node) -> None:
    """Rewrites operands whose form runtimes accept and onnx's inference refuses."""
    for slot, operand in node.inputs.items():
        if operand.value is not None and node.op == "Range" and operand.shape == (1,):
            node.inputs[slot] = dataclasses.replace(operand, shape=(), value=operand.value.reshape(()), base=operand)
        elif operand.value is not None and (node.op, slot) == ("Pad", 3):
            node.inputs[slot] = dataclasses.replace(operand, dtype=TensorProto.INT64, value=operand.value.astype("i8"))


@functools.lru_cache(maxsize=1024)
def _schema_of(op: str, domain: str, version: int | None) -> OpSchema | None:
    with contextlib.suppress(onnx.defs.SchemaError, TypeError):
        return onnx.defs.get_schema(op, version or 1, domain)
    return None


def _by_onnx(schema: OpSchema, proto: NodeProto, operands: dict[Slot, Tensor], opsets: dict[str, int]) -> list[Tensor]:
    named = {proto.input[int(slot)]: operand for slot, operand in operands.items()}
    types = {name: helper.make_tensor_type_proto(int(t.dtype), t.shape) for name, t in named.items()}
    data = {name: numpy_helper.from_array(t.value) for name, t in named.items() if t.value is not None}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    return [tensor_of_type(found[name]) if name in found else Tensor() for name in proto.output]


def _by_standard_operator(proto: NodeProto, node: Node) -> list[Tensor]:
    """Infers the shapes of one of ONNX Runtime's fusions from the standard operator inside it."""
    op, slots = _SHAPED_LIKE[node.key]
    schema = onnx.defs.get_schema(op, 17, "")
    operands: dict[Slot, Tensor] = {slot: make_tensor(node.inputs[slot].shape, TensorProto.FLOAT) for slot in slots}
    operands |= {slot: make_tensor(None, TensorProto.FLOAT) for slot in range(len(slots), schema.min_input)}
    standard = helper.make_node(op, [f"input {slot}" for slot in operands], proto.output)
    standard.attribute.extend(attribute for attribute in proto.attribute if attribute.name in schema.attributes)
    dtype = node.operand(2 if node.key == "ms.matmulintegertofloat" else 0).dtype
    return [make_tensor(output.shape, dtype) for output in _by_onnx(schema, standard, operands, {"": 17})]


def _can_evaluate(proto: NodeProto, node: Node, outputs: list[Tensor]) -> bool:
    """Tells whether a node's outputs are small, and follow from values that are known."""
    if proto.op_type.startswith(_RANDOM) or node.problem:
        return False
    if proto.op_type in ("Shape", "Size"):
        return True
    may_be_open = proto.op_type in ("NonZero", "Compress", "Unique")  # these never outgrow their input
    is_bounded = all(is_small(output) or (may_be_open and not output.is_resolved) for output in outputs)
    return is_bounded and all(operand.value is not None for operand in node.inputs.values())


def _evaluated(proto: NodeProto, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    """Computes a node's outputs with their values."""
    first = node.operand()
    if proto.op_type == "Shape":
        start, end = node.attributes.get("start"), node.attributes.get("end")
        return [tensor_of_array(np.array(first.dims[start:end], np.int64))]
    if proto.op_type == "Size":
        return [tensor_of_array(np.array(first.size, np.int64))]
    if proto.op_type == "Identity" and first.value is not None:
        return [tensor_of_array(first.value)]
    from onnx.reference import ReferenceEvaluator

    feeds = {proto.input[int(slot)]: operand.value for slot, operand in node.inputs.items()}
    results = [helper.make_empty_tensor_value_info(name) for name in proto.output]
    graph = helper.make_graph([proto], "node", [helper.make_empty_tensor_value_info(name) for name in feeds], results)
    with warnings_ignored():
        return [
            tensor_of_array(np.asarray(value)) for value in ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)
        ]


def _by_library(proto: NodeProto, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    """Infers the shapes with onnx-shape-inference, which also knows vendors' operators."""
    library = require("onnx_shape_inference", "greenprof[onnx]")
    import onnx_ir as ir

    library.registry.collect()
    rule = library.registry.get(proto.domain, proto.op_type, version=opsets.get(proto.domain, 1))
    values: list[ir.Value | None] = [None] * len(proto.input)
    for slot, operand in node.inputs.items():
        value = ir.val(f"input {slot}", ir.DataType(int(operand.dtype)), operand.dims)
        value.const_value = None if operand.value is None else ir.tensor(operand.value)
        values[int(slot)] = value
    attributes = [ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute]
    ir_node = ir.Node(proto.domain, proto.op_type, values, attributes, num_outputs=len(proto.output))
    rule(library.ShapeInferenceContext(opsets), ir_node)
    outputs = []
    for output in ir_node.outputs:
        shape = output.shape.numpy() if output.shape is not None and output.shape.is_static() else None
        outputs.append(make_tensor(shape, int(output.dtype or 0)))
    return outputs + [Tensor() for _ in proto.output[len(outputs) :]]


def shapes_in_a_run(model: ModelProto, path: Path | None, given: Mapping[str, object]) -> dict[str, Tensor]:
    """Runs a model once, and gives its tensors' shapes by name. They come from ONNX Runtime's profiler."""
    ort = require("onnxruntime", "greenprof[onnx]")
    whole = onnx.load(path, load_external_data=False) if path else ModelProto.FromString(model.SerializeToString())
    outputs = {}
    for number, node in enumerate(_nodes_in(whole.graph)):
        node.name = f"node {number}"
        outputs[f"{node.name}_kernel_time"] = [name for name in node.output if name]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.log_severity_level = True, 4
    if path:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder) / "profile")
        try:
            session = ort.InferenceSession(whole.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base class
            raise FileError(f"ONNX Runtime cannot load the model ({describe(error)}).") from error
        try:
            session.run(None, _feeds(whole, [entry.name for entry in session.get_inputs()], given))
        except ArgumentError:
            raise
        except Exception as error:
            raise ArgumentError(f"The model fails on these inputs ({describe(error)}).") from error
        finally:
            events = json.loads(Path(session.end_profiling()).read_bytes())
    seen: dict[str, set[tuple[tuple[int, ...], int]]] = defaultdict(set)
    for event in events:
        names, described = outputs.get(event["name"], []), event.get("args", {}).get("output_type_shape", [])
        for name, entry in zip(names, described, strict=True) if len(names) == len(described) else ():
            ((kind, shape),) = entry.items()
            seen[name].add((tuple(shape), dict(TensorProto.DataType.items()).get(kind.upper(), TensorProto.FLOAT)))
    # In a loop, a tensor may have another shape on each trip.
    return {name: make_tensor(*found.pop()) for name, found in seen.items() if len(found) == 1}


def _nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _nodes_in(attribute.g)


def _feeds(model: ModelProto, names: list[str], given: Mapping[str, object]) -> dict[str, object]:
    """Converts the user's inputs to arrays of the types that the model takes."""
    if missing := [name for name in names if given.get(name) is None or (is_shape(given[name]) and given[name] != [])]:
        raise ArgumentError(f"run=True needs real values, not shapes, for every input. Give {', '.join(missing)}.")
    types = {entry.name: entry.type.tensor_type.elem_type for entry in model.graph.input}
    values = {name: one.detach().cpu().numpy() if is_tensor(one := given[name]) else one for name in names}
    return {
        name: np.asarray(value, helper.tensor_dtype_to_np_dtype(types[name])) if types[name] else value
        for name, value in values.items()
    }
