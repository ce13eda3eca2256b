"""`plan_memory()` checks its arguments here, and leaves the work to modules that import torch."""

import math
import numbers
import re
from collections.abc import Callable
from typing import Any

from greenprof._util.arguments import check_name
from greenprof.errors import ArgumentError, require
from greenprof.results.history import remember
from greenprof.results.memory import MemoryPlan
from greenprof.results.units import factor_of

_AMOUNT = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([A-Za-z]*)\s*")


def plan_memory(
    model: object,
    inputs: object = None,
    *,
    optimizer: object = None,
    loss: Callable[[Any], Any] | None = None,
    limit: str | float | None = None,
    device: object = None,
    name: str | None = None,
) -> MemoryPlan:
    """Predict the peak memory of a training step, of inference or of generation, without allocating it.

    model: a `torch.nn.Module`, which may be on the meta device, or a transformers model's `generate`.
    inputs: examples or shapes: one value, a tuple, or a mapping by name. Their first axis is the batch.
    optimizer: a class such as `torch.optim.AdamW`, a function of the parameters, or an optimizer. It plans training.
    loss: a function of the model's output. By default the output's `loss`, or else the sum of its first tensor.
    limit: bytes, or text such as "24 GB". By default, the device's free memory.
    device: "cpu" or "cuda", which this machine need not have. By default, where the weights are.
    name: what `greenprof.runs(name)` finds the result by.

    Call it inside `torch.autocast` to plan for mixed precision.
    """
    check_name(name)
    if loss is not None and (optimizer is None or not callable(loss)):
        raise ArgumentError("loss must be a function of the model's output, and needs an optimizer= to train with.")
    require("torch", "greenprof[torch]")
    from greenprof.memory.planning import planner

    limit_bytes = _parse_limit(limit)
    plan = planner.plan(planner.setup_for(model, inputs, optimizer, loss, device), limit_bytes, name)
    remember(plan)
    return plan


def _parse_limit(limit: object) -> int | None:
    size: float | None = None
    if limit is None:
        return None
    if isinstance(limit, str) and (match := _AMOUNT.fullmatch(limit)) and (factor := factor_of(match[2] or "B", "B")):
        size = float(match[1]) * factor
    elif isinstance(limit, numbers.Real) and not isinstance(limit, bool):
        size = float(limit)
    if size is None or not 1 <= size < math.inf:
        raise ArgumentError(
            f'limit must be a number of bytes, or text such as "24 GB" or "512 MiB", not {limit!r:.60}.'
        )
    return int(size)
