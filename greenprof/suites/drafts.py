"""A suite file from a few choices, for the wizard and the form."""

import re
from collections.abc import Mapping, Sequence

import yaml

from greenprof.errors import ArgumentError
from greenprof.suites.cases import FAMILY

_SIZES = {
    "convolution": {"batch": 1, "channels": 16, "height": 32, "width": 32, "output_channels": 32},
    "matrix": {"matrix_m": 128, "matrix_k": 128, "matrix_n": 128},
    "attention": {"sequence_length": 64, "embedding_dim": 64, "num_heads": 4},
    "lookup": {"vocab_size": 1024, "sequence_length": 64, "embedding_dim": 64},
}


def usual_sizes(operator: str) -> tuple[str, str]:
    """What an operator's sizes are, and values to offer."""
    sizes = _SIZES.get(FAMILY[operator])
    if sizes is None:
        return "input_shape", "1, 16, 32, 32"
    return ", ".join(sizes), ", ".join(map(str, sizes.values()))


def case_of(operator: str, text: str) -> dict[str, object]:
    words = re.split(r"[\s,x×]+", text.strip())
    keys = list(_SIZES.get(FAMILY[operator], ()))
    if not all(word.isdecimal() for word in words) or (keys and len(words) != len(keys)):
        meaning, example = usual_sizes(operator)
        raise ArgumentError(f"Give the sizes of {operator} ({meaning}) as whole numbers, for example: {example}.")
    sizes = list(map(int, words))
    if FAMILY[operator] == "convolution":
        return {"operator": operator, "input_shape": sizes[:4], "output_channels": sizes[4]}
    if keys:
        return {"operator": operator, **dict(zip(keys, sizes, strict=True))}
    return {"operator": operator, "input_shape": sizes}


def text_of(
    presets: Sequence[str],
    cases: Sequence[Mapping[str, object]],
    precisions: Sequence[str],
    backends: Sequence[str],
    runs: int,
    folder: str,
) -> str:
    content: dict[str, object] = {"output_dir": folder, "warmup": 2, "runs": runs, "backends": list(backends)}
    if presets:
        content["network_presets"] = [{"name": name, "precision_modes": list(precisions)} for name in presets]
    if cases:
        content["benchmarks"] = [{**case, "precision_modes": list(precisions)} for case in cases]
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
