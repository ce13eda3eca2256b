"""Multiply-accumulates of convolutions, matrix products, recurrent cells and attention. Bias is left out."""

import math
from collections.abc import Callable

from greenprof.flops.graph import Node, Slot, Tensor, UnresolvedError

Formula = Callable[[Node], int]


def convolution(weight: Slot = 1) -> Formula:
    """Makes the formula of a convolution, in which each output meets one filter. Transposed, each input does."""

    def macs(node: Node) -> int:
        is_transposed = "transpose" in node.key or node.attributes.get("transposed")
        positions = node.operand() if is_transposed else node.output
        return positions.size * math.prod(node.operand(weight, "weight").dims[1:])

    return macs


def convolution_backward(node: Node) -> int:
    """Counts one forward pass for the input's gradient and one for the weight's. A frozen weight has none."""
    positions = node.operand("input" if node.attributes["transposed"] else "grad_output")
    return positions.size * math.prod(node.operand("weight").dims[1:]) * sum(node.attributes["output_mask"][:2])


def matrix_product(node: Node) -> int:
    """Counts a matrix product. Each stored value of a sparse operand meets one row or column of the other."""
    left = node.operand("mat1", "batch1", "mat", 0, "x", "input", "self", "X")
    is_transposed = node.attributes.get("transA") or node.attributes.get("transpose_x")
    summed_axis = -1
    if is_transposed and len(left.dims) > 1:
        summed_axis = 0 if node.attributes.get("transBatchA") else -2
    right = node.find("mat2", "batch2", "vec", "other", "weight", "dense", 1, "y")
    sparse = [one for one in (left, right) if one and one.sparse]
    if len(sparse) > 1:  # the cost then depends on where their values are
        raise UnresolvedError
    dense_macs = math.prod(node.output.dims) * left.dims[summed_axis]
    return dense_macs * sparse[0].size // (math.prod(sparse[0].dims) or 1) if sparse else dense_macs


def grouped_product(node: Node) -> int:
    """Counts torch's `grouped_mm`. It cuts two matrices along their summed axis, so an element meets only one group."""
    is_cut = len(node.operand("self").dims) == len(node.operand("mat2").dims) == 2
    return matrix_product(node) // (node.output.dims[0] if is_cut else 1)


def sampled_product(node: Node) -> int:
    """Counts a product that is computed only where the sparse operand `self` has values."""
    return node.operand("self").size * node.operand("mat1").dims[-1]


def classical(*slots: Slot) -> Formula:
    """Makes the formula of a linear model or an SVM, in which each row of the input meets each weight once."""

    def macs(node: Node) -> int:
        matrix, shape = node.find(*slots), node.operand().shape or ()
        return 0 if matrix is None else matrix.size * (shape[0] if len(shape) == 2 else 1)

    return macs


def summed_products(node: Node) -> int:
    """Counts `addbmm`, which adds up a batch of matrix products."""
    return node.operand("batch1").size * node.output.dims[-1]


def bilinear(node: Node) -> int:
    return node.output.size * node.operand("input1").dims[-1] * node.operand("input2").dims[-1]


def rows_of(node: Node) -> int:
    """Counts the feature vectors in a node's first input, which is the time steps times the batch."""
    return math.prod(node.operand().dims[:-1])


def recurrent(node: Node) -> int:
    """Counts a recurrent layer. Each step meets every weight matrix once, in every layer and direction."""
    return rows_of(node) * sum(
        tensor.size
        for slot, tensor in node.inputs.items()
        if slot in (1, 2) or (str(slot).startswith(("weight", "params")) and len(tensor.dims) == 2)
    )


def recurrent_kernel(*weights: str, passes: int = 1) -> Formula:
    """Makes the formula of oneDNN's or cuDNN's recurrent layer, whose matrices are in the arguments `weights`."""

    def macs(node: Node) -> int:
        named = (tensor for slot, tensor in node.inputs.items() if str(slot).partition(".")[0] in weights)
        return passes * rows_of(node) * sum(tensor.size for tensor in named if len(tensor.dims) == 2)

    return macs


def _cached_length(node: Node, slot: Slot) -> int:
    past = node.find(slot)
    return 0 if past is None else past.dims[-2]


def attended_length(node: Node) -> int:
    """Gives the number of keys that each query meets, with those in a KV cache."""
    if node.key in ("ms.attention", "ms.qattention"):
        return node.operand().dims[-2] + _cached_length(node, 4 if node.key == "ms.attention" else 8)
    key = node.find(1, "key")
    if node.key == "ms.groupqueryattention":
        total = node.operand(6).value
        return int(total.flat[0]) if total is not None else node.operand().dims[1] + _cached_length(node, 3)
    if node.key == "ms.multiheadattention":
        dims = (key or node.operand()).dims  # five axes mean that keys are packed with values or queries
        return dims[2 if len(dims) == 4 else 1] + _cached_length(node, 6)
    return node.operand(1, "key").dims[-2] + _cached_length(node, 4)


def attention(node: Node) -> int:
    """Counts queries by keys, then weights by values. Both count in full, whatever the mask."""
    is_packed = node.find(1, "key") is None
    queries = node.output if is_packed else node.operand(0, "query")  # packed queries are as large as the output
    return attended_length(node) * (queries.size + node.output.size)


def attention_backward(node: Node) -> int:
    """Counts two forward passes, as eager attention makes. A fused kernel's second pass over the scores is left out."""
    query, value = node.operand("query").dims, node.operand("value").dims
    return 2 * math.prod(query[:-1]) * attended_length(node) * (query[-1] + value[-1])


def fused_encoder(*weights: str) -> Formula:
    """Makes the formula of one of torch's fused encoder kernels, which skip padding by taking a nested tensor."""

    def macs(node: Node) -> int:
        batch = node.operand()
        lengths = [batch.dims[1]] * batch.dims[0] if batch.items is None else [row.dims[0] for row in batch.items]
        projections = sum(lengths) * sum(node.operand(name).size for name in weights)
        return projections + 2 * sum(length * length for length in lengths) * node.attributes["embed_dim"]

    return macs


def projected_attention(node: Node) -> int:
    """Counts an attention operator that makes its own queries, keys and values."""
    widths = node.operand(1).dims[1]
    queries = rows_of(node) * node.attributes.get("qkv_hidden_sizes", [widths // 3])[0]
    return node.operand().size * widths + attended_length(node) * (queries + node.output.size)


def attention_scores(node: Node) -> int:
    """Counts the elements of the matrices of scores, over all heads."""
    heads = node.attributes.get("num_heads") or node.attributes.get("q_num_heads") or 1
    dims = node.output.dims
    return math.prod(dims[:-1]) * (heads if len(dims) == 3 else 1) * attended_length(node)


def linear_attention(node: Node) -> int:
    """Counts linear attention. Each step writes the state and reads it, and a delta rule reads it once more."""
    state = node.outputs[1]
    passes = 2 if "delta" in node.attributes.get("update_rule", "gated_delta") else 1
    return node.operand().dims[1] * state.size * passes + node.output.size * state.dims[-2]


def experts(*slots: int) -> Formula:
    """Makes the formula of a mixture of experts, in which each token meets the matrices of `k` experts."""

    def macs(node: Node) -> int:
        matrices = [node.inputs[slot] for slot in slots if slot in node.inputs]
        packing = 8 // node.attributes.get("expert_weight_bits", 4) if node.key == "ms.qmoe" else 1
        per_expert = sum(math.prod(matrix.dims[1:]) for matrix in matrices) * packing
        return rows_of(node) * node.attributes.get("k", 1) * per_expert

    return macs


def einsum_costs(node: Node) -> tuple[int, int]:
    """Counts an einsum's MACs and other operations, from left to right. A product that sums nothing has no MACs."""
    terms, kept = _einsum_axes(node.attributes["equation"], list(node.inputs.values()))
    macs = others = 0

    def reduced(term: dict[str, int], needed: set[str]) -> dict[str, int]:
        nonlocal others
        if set(term) - needed:
            others += math.prod(term.values())
        return {axis: size for axis, size in term.items() if axis in needed}

    left = reduced(terms[0], kept.union(*terms[1:]))
    for number, term in enumerate(terms[1:], 2):
        needed = kept.union(*terms[number:])
        right = reduced(term, needed | set(left))
        both = left | {axis: size for axis, size in right.items() if left.get(axis, 1) == 1}
        if set(both) - needed:
            macs += math.prod(both.values())
        else:
            others += math.prod(both.values())
        left = {axis: size for axis, size in both.items() if axis in needed}
    return macs, others


def _einsum_axes(equation: str, operands: list[Tensor]) -> tuple[list[dict[str, int]], set[str]]:
    """Parses an equation into each operand's axes with their sizes, and the axes of the result."""
    sources, arrow, result = equation.replace(" ", "").partition("->")
    terms = []
    for text, operand in zip(sources.split(","), operands, strict=True):
        before, _, after = text.partition("...")
        hidden = [f".{n}" for n in reversed(range(len(operand.dims) - len(before) - len(after)))]
        terms.append(dict(zip([*before, *hidden, *after], operand.dims, strict=True)))
    hidden_axes = {axis for term in terms for axis in term if axis.startswith(".")}
    if not arrow:
        return terms, hidden_axes | {letter for letter in sources if letter.isalpha() and sources.count(letter) == 1}
    return terms, set(result) | (hidden_axes if "..." in result else set())
