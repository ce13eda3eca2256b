"""`plan_memory()` checks its arguments here, and leaves the work to modules that import torch."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from greenprof._util.arguments import check_count, check_flag, check_name
from greenprof.errors import ArgumentError, require
from greenprof.memory.planning import limits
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
    accumulation: int = 1,
    keep_output: bool = True,
    quantize: Literal["nf4", "int8"] | None = None,
) -> MemoryPlan:
    """Predicts a job's memory from shapes alone, and whether it fits, as a `MemoryPlan`.

    It runs the model's code on fake tensors, and leaves the model untouched. Call it inside `torch.autocast` to plan
    mixed precision. The batch is the first axis of the inputs. Scripted models, those that torch itself quantised,
    those whose sizes depend on their activations, and LBFGS cannot be planned. Measure those with
    `profile(memory=True)`.

    model: a module, which may be on the meta device, or a transformers model's `generate`.
    inputs: examples or shapes. For `generate`, add `max_new_tokens`.
    optimizer: a class such as `torch.optim.AdamW`, a function of the parameters, or an optimizer. It plans training.
        bitsandbytes' optimizers work too, and a paged one's state is not counted.
    loss: a function of the model's output. By default it is the output's `loss`, or else the sum of its first tensor.
    limit: bytes, text such as `"24 GB"`, or a card such as `"T4"`, `"A100 80GB"` or `"RTX 4090"`. By default it is the
        device's free memory, plus what the weights already take there.
    device: `"cpu"` or `"cuda"`, which this machine need not have. By default it is where the weights are.
    name: the result's name.
    accumulation: the number of batches in one step.
    keep_output: whether the loop holds the model's output until it has the next, as `out = model(x)` does.
    quantize: `"nf4"` or `"int8"`, to plan every linear layer but the output's as bitsandbytes would hold it.

    >>> gp.plan_memory(model, batch, optimizer=torch.optim.AdamW, limit="T4").fits
    True
    """
    check_name(name)
    check_count("accumulation", accumulation, least=1)
    check_flag("keep_output", keep_output)
    if quantize not in (None, "nf4", "int8"):
        raise ArgumentError(f'quantize must be "nf4" or "int8", not {quantize!r:.60}.')
    if accumulation > 1 and optimizer is None:
        raise ArgumentError("accumulation is of gradients, so it needs an optimizer= to train with.")
    if loss is not None and (optimizer is None or not callable(loss)):
        raise ArgumentError("loss must be a function of the model's output, and needs an optimizer= to train with.")
    require("torch", "greenprof[torch]")
    from greenprof.memory.planning import planner

    given = limits.parsed(limit)
    if given and given.card and str(device).startswith("cpu"):
        raise ArgumentError(f'The limit is that of a card, {given.card}, so leave out device="cpu".')
    setup = planner.setup_for(model, inputs, optimizer, loss, device or ("cuda" if given and given.card else None))
    changes: dict[str, Any] = {"accumulation": int(accumulation), "keeps_output": keep_output, "quantize": quantize}
    plan = planner.plan(dataclasses.replace(setup, limit=given, **changes), name)
    remember(plan)
    return plan
