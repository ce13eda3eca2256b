"""A Core ML model of any kind as a `Graph`: its inputs, its functions, and pipelines of models."""

from collections.abc import Mapping

from greenprof.errors import ArgumentError, FileError, suggestion
from greenprof.flops.graph import Graph, Node, Slot, Tensor, check_limits
from greenprof.results.records import Shape
from greenprof.static.coreml import classical
from greenprof.static.coreml import network as coreml_network
from greenprof.static.coreml import program as coreml_program
from greenprof.static.coreml.file import Message
from greenprof.static.input_shapes import bind, by_name

_GREY_SPACES = (10, 40)  # ImageFeatureType.ColorSpace


def read(spec: Message, inputs: object, dims: Mapping[str, int] | None, function: str | None) -> Graph:
    graph = Graph("Core ML")
    description, function = _chosen_function(graph, spec, function)
    features = {feature.name: feature for feature in description.input}
    defaults = {name: _default_shape(feature.type) for name, feature in features.items()}
    flexible = {name: _flexible_axes(feature.type) for name, feature in features.items()}
    declared = {
        name: None if shape is None else [f"{name}[{n}]" if n in flexible[name] else s for n, s in enumerate(shape)]
        for name, shape in defaults.items()
    }
    given = by_name(inputs, list(features))
    binding = bind(declared, given, dims)
    if binding.resized and spec.WhichOneof("Type") == "mlProgram":
        name = binding.resized[0]
        raise ArgumentError(
            f"Input {name!r} takes the shape {declared[name]}, not {binding.shapes[name]}. An ML Program's fixed "
            "sizes cannot be changed, so convert the model again with the new shape or a flexible one."
        )
    for name, feature in features.items():
        shape, default = binding.shapes[name], defaults[name]
        if shape is not None and default is not None:
            shape = tuple(default[n] if f"{name}[{n}]" in binding.open_dims else s for n, s in enumerate(shape))
            if any(f"{name}[{axis}]" in binding.open_dims for axis in flexible[name]):
                graph.note(
                    "flexible_input",
                    f"Input {name} has a flexible shape, and the counts are for the shape {list(shape)}. "
                    "To count another shape, pass it in `inputs`.",
                )
        graph.inputs[name] = Tensor(shape, _bits(feature.type))
    tensors = _walk(graph, spec, function, dict(graph.inputs), "", 0)
    graph.outputs += [tensors[feature.name] for feature in description.output if feature.name in tensors]
    return graph


def _chosen_function(graph: Graph, spec: Message, wanted: str | None) -> tuple[Message, str]:
    functions = {entry.name: entry for entry in spec.description.functions} or {"main": spec.description}
    name = wanted or spec.description.defaultFunctionName or next(iter(functions))
    if name not in functions:
        message = f"The model has no function {name!r}. {suggestion(name, functions)}"
        if wanted:
            raise ArgumentError(message)
        raise FileError(message)  # the file's own default is wrong
    if len(functions) > 1:
        graph.note(
            "function_chosen",
            f"The model has several functions ({', '.join(functions)}), and the counts are for {name}. "
            "To count another, pass its name as `function`.",
        )
    return functions[name], name


def _walk(
    graph: Graph, spec: Message, function: str, tensors: dict[str, Tensor], prefix: str, nesting: int
) -> dict[str, Tensor]:
    check_limits(nesting=nesting)
    kind = spec.WhichOneof("Type") or "nothing"
    if kind == "mlProgram":
        return tensors | coreml_program.walk(graph, spec.mlProgram, function, tensors, prefix)
    if kind.startswith("neuralNetwork"):
        made = coreml_network.walk(graph, getattr(spec, kind), spec.description, tensors, prefix)
        return tensors | made
    if kind.startswith("pipeline"):
        pipeline = spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline
        for number, stage in enumerate(pipeline.models):
            name = pipeline.names[number] if number < len(pipeline.names) else f"model{number}"
            tensors = _walk(graph, stage, "main", tensors, f"{prefix}{name}/", nesting + 1)
        return tensors
    operands: dict[Slot, Tensor] = {f.name: tensors.get(f.name, Tensor()) for f in spec.description.input}
    made = {f.name: Tensor(_default_shape(f.type), _bits(f.type)) for f in spec.description.output}
    node = Node(prefix.rstrip("/") or kind, kind, f"model:{kind}", operands, list(made.values()))
    if kind != "nothing":
        classical.add_weights(graph, getattr(spec, kind), kind, node)
    graph.nodes.append(node)
    return tensors | made


def _default_shape(kind: Message) -> Shape | None:
    if kind.HasField("imageType"):
        image = kind.imageType
        channels = 1 if image.colorSpace in _GREY_SPACES else 3
        return 1, channels, image.height, image.width
    if kind.HasField("multiArrayType"):
        array = kind.multiArrayType
        if array.shape:
            return tuple(array.shape)
        if array.enumeratedShapes.shapes:
            return tuple(array.enumeratedShapes.shapes[0].shape)
        return tuple(axis.lowerBound for axis in array.shapeRange.sizeRanges)
    return (1,) if kind.HasField("doubleType") or kind.HasField("int64Type") else None


def _flexible_axes(kind: Message) -> set[int]:
    if kind.HasField("imageType"):
        return {2, 3} if kind.imageType.WhichOneof("SizeFlexibility") else set()
    array = kind.multiArrayType
    choices = zip(*(entry.shape for entry in array.enumeratedShapes.shapes), strict=False)
    ranges = [(axis.lowerBound, axis.upperBound) for axis in array.shapeRange.sizeRanges]
    return {axis for axis, sizes in enumerate(ranges or choices) if len(set(sizes)) > 1}


def _bits(kind: Message) -> int:
    """The low bits of an ArrayDataType are its width. Core ML computes in at most 32."""
    width = kind.multiArrayType.dataType & 0xFF
    return min(width, 32) if width else 32
