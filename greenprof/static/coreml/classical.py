"""Core ML's models other than networks: linear models, trees, support vectors and steps that prepare features."""

from collections.abc import Iterator

from greenprof.flops.graph import Graph, Node, Tensor
from greenprof.static.coreml.file import Message

# For each kind, the fields that are learned. The first is that of a product with the input, where it has one.
_LEARNED = {
    "glm": ("weights", "offset"),
    "supportVector": ("SupportVectors", "coefficients", "rho", "probA", "probB"),
    "treeEnsemble": (None, "treeEnsemble"),
    "kNearestNeighbors": ("nearestNeighborsIndex",),
}
_PREPARES_FEATURES = """scaler imputer normalizer oneHotEncoder featureVectorizer dictVectorizer categoricalMapping
arrayFeatureExtractor identity nonMaximumSuppression"""


def add_weights(graph: Graph, model: Message, kind: str, node: Node) -> None:
    """Whatever else the model stores is a constant. A kind that is not known here keeps its missing cost rule."""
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
    """How many floating-point numbers there are, and of how many bits."""
    for field, value in fields:
        items = [value] if hasattr(value, "ListFields") or not hasattr(value, "__len__") else value
        if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT) and field.name != "relativeHitRate":
            yield len(items), 64 if field.type == field.TYPE_DOUBLE else 32
        elif field.type == field.TYPE_MESSAGE:
            for item in items:
                yield from _widths_in(item.ListFields())
