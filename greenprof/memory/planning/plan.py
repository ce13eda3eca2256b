"""`plan_memory()`: checks its arguments, and leaves the work to modules that import torch."""

from collections.abc import Callable
from typing import Any

from greenprof._util.arguments import check_name
from greenprof.errors import ArgumentError, require
from greenprof.results.history import remember
from greenprof.results.memory import MemoryPlan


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
    from greenprof.memory.planning import limits, planner

    limit_bytes = limits.parse_limit(limit)
    plan = planner.plan(planner.setup_for(model, inputs, optimizer, loss, device), limit_bytes, name)
    remember(plan)
    return plan
