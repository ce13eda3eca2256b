"""Classical models, such as scikit-learn's, keep their weights in their nodes' attributes."""

from onnx import AttributeProto, NodeProto, TensorProto

from greenprof.flops.graph import Graph, Node
from greenprof.static.onnx import shapes as onnx_shapes

_LEARNED = {
    *("coefficients", "intercepts", "support_vectors", "rho", "prob_a", "prob_b"),
    *("nodes_values", "nodes_splits", "class_weights", "target_weights", "leaf_weights", "base_values"),
}


def add(graph: Graph, proto: NodeProto, node: Node) -> None:
    """The tables that say how a tree is built, or what its classes are called, are constants but not parameters."""
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.TENSOR:
            tensor = onnx_shapes.tensor(attribute.t.dims, attribute.t.data_type)
        elif attribute.floats:
            tensor = onnx_shapes.tensor([len(attribute.floats)], TensorProto.FLOAT)
        elif attribute.ints:
            tensor = onnx_shapes.tensor([len(attribute.ints)], TensorProto.INT64)
        elif attribute.strings:
            tensor = onnx_shapes.tensor([sum(map(len, attribute.strings))], TensorProto.UINT8)
        else:
            continue
        is_learned = attribute.name.removesuffix("_as_tensor") in _LEARNED
        graph.store(tensor, is_learned=is_learned)
        if is_learned:
            node.inputs[attribute.name] = tensor
