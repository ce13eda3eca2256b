"""Which of torch's operators may multiply and accumulate. Any other has no MACs, even if it has no cost rule."""

import re

_MAY_HAVE_PRODUCTS = re.compile(
    r"""mm(_|$)|matmul|gemm|conv(\d|olution|_)|attention|rnn|lstm|gru|transformer_encoder|(^|_)(tri|q)?linear(_|$)
    |dist(_|$)|^linalg_|cholesky|solve|^(geqrf|ormqr|addr)$""",
    re.VERBOSE,
)
_WITHOUT_PRODUCTS = re.compile(
    r"upsample|fused_(lstm|gru)_cell|reorder_conv|flatten_weight|^dist$|^linalg_(check_errors|cross|vector_norm)"
)


def may_have_products(name: str) -> bool:
    """For an operator of torch's own, by its name."""
    name = name.strip("_")
    return bool(_MAY_HAVE_PRODUCTS.search(name)) and not _WITHOUT_PRODUCTS.search(name)
