"""The shapes that a model's tensors have in one real run, for those that depend on data."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from greenprof.errors import ArgumentError, FileError, describe, require
from greenprof.flops.graph import Tensor
from greenprof.static.input_shapes import is_shape
from greenprof.static.onnx import shapes as onnx_shapes
from greenprof.torch_utils.nested import is_tensor


def shapes_in_a_run(model: ModelProto, path: Path | None, given: Mapping[str, object]) -> dict[str, Tensor]:
    """By the tensors' names. ONNX Runtime's profiler reports them, so no tensor has to be kept."""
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
    return {name: onnx_shapes.tensor(*found.pop()) for name, found in seen.items() if len(found) == 1}


def _nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _nodes_in(attribute.g)


def _feeds(model: ModelProto, names: list[str], given: Mapping[str, object]) -> dict[str, object]:
    if missing := [name for name in names if given.get(name) is None or (is_shape(given[name]) and given[name] != [])]:
        raise ArgumentError(f"run=True needs real values, not shapes, for every input. Give {', '.join(missing)}.")
    types = {entry.name: entry.type.tensor_type.elem_type for entry in model.graph.input}
    values = {name: one.detach().cpu().numpy() if is_tensor(one := given[name]) else one for name in names}
    return {
        name: np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(types[name])) if types[name] else value
        for name, value in values.items()
    }
