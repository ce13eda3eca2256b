"""`greenprof inspect --train`."""

import inspect
from pathlib import Path

import greenprof as gp
from greenprof.cli import models
from greenprof.errors import ArgumentError, require, suggestion
from greenprof.torch_utils.example_inputs import arguments_for, is_module


def plan(
    model: str,
    shapes: list[str] | None,
    batch: int | None,
    allow_pickle: bool,
    *,
    optimizer: str,
    limit: str | None,
    device: str | None,
) -> gp.MemoryPlan:
    if Path(model).suffix.lower() in (".onnx", ".mlpackage", ".mlmodel", ".mlmodelc"):
        raise ArgumentError("--train needs a torch model. An ONNX or Core ML graph has no backward pass.")
    torch = require("torch", "greenprof[torch]")
    classes = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
    if optimizer.lower() not in classes:
        names = [kind.__name__ for kind in classes.values()]
        raise ArgumentError(f"torch.optim has no {optimizer!r}. {suggestion(optimizer, names)}")
    job = models.prepare(model, shapes, batch, None, allow_pickle, to_run=False, needs_values=False)
    assert is_module(job.model)
    inputs = arguments_for(job.model, job.inputs, torch.device("cpu"), has_values=False)
    # A language model's loss keeps a second copy of its logits, which is often what sets the peak.
    tokens = inputs.kwargs.get("decoder_input_ids", inputs.kwargs.get("input_ids", next(iter(inputs.args), None)))
    predicts_tokens = type(job.model).__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration"))
    if predicts_tokens and "labels" in inspect.signature(job.model.forward).parameters:
        inputs.kwargs.setdefault("labels", tokens)
    return gp.plan_memory(
        job.model, inputs, optimizer=classes[optimizer.lower()], limit=limit, device=device, name=f"Training {job.name}"
    )
