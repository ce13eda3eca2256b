"""Opens a Core ML model, and reads it as a `Graph`: a program, a network, a pipeline or a classical model."""

import functools
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from greenprof._util.files import FileKind, opened, read_text
from greenprof.errors import ArgumentError, FileError, require, suggestion
from greenprof.flops.graph import Graph, Node, Slot, Tensor, check_limits
from greenprof.results.records import Shape
from greenprof.static.coreml import network, program
from greenprof.static.file_formats import Message, check_format, parse_errors_explained
from greenprof.static.input_shapes import bind, by_name

_GREY_SPACES = (10, 40)  # ImageFeatureType.ColorSpace
_MANIFEST = FileKind("a package's manifest", 10_000_000, lambda start: '"itemInfoEntries"' in start)
# The learned fields of each kind of classical model. The first is that of a product with the input, if there is one.
_LEARNED = {
    "glm": ("weights", "offset"),
    "supportVector": ("SupportVectors", "coefficients", "rho", "probA", "probB"),
    "treeEnsemble": (None, "treeEnsemble"),
    "kNearestNeighbors": ("nearestNeighborsIndex",),
}
_PREPARES_FEATURES = """scaler imputer normalizer oneHotEncoder featureVectorizer dictVectorizer categoricalMapping
arrayFeatureExtractor identity nonMaximumSuppression"""


def load(path: Path) -> Message:
    """Parses the specification in an .mlmodel or an .mlpackage. An ML Program's weights stay unread."""
    source = _root_model(path) if path.is_dir() else path
    schema = _schema()
    check_format(source)
    with parse_errors_explained(source, "a Core ML model", "convert"), opened(source) as file:
        spec = schema.Model.FromString(file.read())
    if spec.WhichOneof("Type") is None:
        raise FileError(f"{source} is not a Core ML model, or is cut short: it holds no network or program.")
    return spec


def read(spec: Message, inputs: object, dims: Mapping[str, int] | None, function: str | None) -> Graph:
    """Walks one function of a model. A flexible input that is given no shape takes its default one."""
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
    """Gives the description and name of the wanted function, or else of the model's default one."""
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
    """Adds the nodes of one model or pipeline stage, and gives `tensors` with its outputs added."""
    check_limits(nesting=nesting)
    kind = spec.WhichOneof("Type") or "nothing"
    if kind == "mlProgram":
        return tensors | program.walk(graph, spec.mlProgram, function, tensors, prefix)
    if kind.startswith("neuralNetwork"):
        return tensors | network.walk(graph, getattr(spec, kind), spec.description, tensors, prefix)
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
        _add_classical_weights(graph, getattr(spec, kind), kind, node)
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
    """Gives a feature's width, which is in the low bits of its ArrayDataType. Core ML computes in at most 32."""
    width = kind.multiArrayType.dataType & 0xFF
    return min(width, 32) if width else 32


def _add_classical_weights(graph: Graph, model: Message, kind: str, node: Node) -> None:
    """Stores the weights of a linear model, a tree ensemble or the like. Whatever else it holds is a constant."""
    learned_bytes = 0
    family = next((family for family in _LEARNED if kind.startswith(family)), None)
    for number, name in enumerate(_LEARNED[family] if family else ()):
        fields = [pair for pair in model.ListFields() if name and pair[0].name.endswith(name)]
        widths = list(_widths_in(fields))
        if count := sum(count for count, _ in widths):
            tensor = graph.store(Tensor((count,), widths[0][1]), is_learned=True)
            node.inputs["matrix" if number == 0 else str(name)] = tensor
            learned_bytes += tensor.bytes
    if family or kind in _PREPARES_FEATURES.split():
        node.key = "classical"
    graph.store(Tensor((max(0, model.ByteSize() - learned_bytes),), 8), is_learned=False)


def _widths_in(fields: list[tuple[Message, Message]]) -> Iterator[tuple[int, int]]:
    """Yields, for each field of floating-point numbers, how many there are and of how many bits."""
    for field, value in fields:
        items = [value] if hasattr(value, "ListFields") or not hasattr(value, "__len__") else value
        if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT) and field.name != "relativeHitRate":
            yield len(items), 64 if field.type == field.TYPE_DOUBLE else 32
        elif field.type == field.TYPE_MESSAGE:
            for item in items:
                yield from _widths_in(item.ListFields())


def _root_model(package: Path) -> Path:
    """Finds the model file that a package's manifest names."""
    manifest = package / "Manifest.json"
    if not manifest.exists():
        raise FileError(
            f"{package} has no Manifest.json, so it is not a complete .mlpackage. Copy or download the whole folder."
        )
    try:
        entries = json.loads(read_text(manifest, _MANIFEST))
        root = package / "Data" / entries["itemInfoEntries"][entries["rootModelIdentifier"]]["path"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(
            f"{manifest} is damaged: it does not say which file holds the model. Download or convert the model again."
        ) from error
    if not root.is_relative_to(package) or ".." in root.relative_to(package).parts:
        raise FileError(
            f"{manifest} is damaged: the model file that it names is outside the package. "
            "Download or convert the model again."
        )
    return root


@functools.cache
def _schema() -> ModuleType:
    """Imports coremltools' protobuf classes without its `__init__`, which takes seconds and imports torch."""
    found = None if "coremltools" in sys.modules else importlib.util.find_spec("coremltools")
    if found is None:
        return require("coremltools.proto.Model_pb2", "greenprof[coreml]")
    # Under their real names, so that a later `import coremltools` shares these classes.
    sys.modules["coremltools"] = importlib.util.module_from_spec(found)
    try:
        return require("coremltools.proto.Model_pb2", "greenprof[coreml]")
    finally:
        del sys.modules["coremltools"]
