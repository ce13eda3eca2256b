"""Makes a `MemoryPlan` from the user's model and inputs."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError, describe
from greenprof.memory.locations import LineFinder, Location
from greenprof.memory.planning import cuda_kernels, limits, stand_ins_leftovers
from greenprof.memory.planning.dry_run import DryRunResult, rehearse
from greenprof.memory.planning.planner_largest_batch import largest_batch
from greenprof.memory.planning.planner_options import rehearse_options
from greenprof.memory.planning.setup import MakeOptimizer, Setup, batch_size_of
from greenprof.memory.planning.stand_ins import CPU
from greenprof.results.memory import MemoryPlan, PlanRecords
from greenprof.results.records.memory_places import in_words
from greenprof.results.records.notes import Failures, Note, info, warning
from greenprof.results.result import add_notes
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments, arguments_for, as_arguments, is_module
from greenprof.torch_utils.nested import is_tensor
from greenprof.torch_utils.tensors import packed_tensors
from greenprof.tracing.layer_table import name_without_table

_MEASURE_INSTEAD = "To measure it instead, run a small batch inside `gp.profile(memory=True)`."


def setup_for(
    given: object, inputs: object, optimizer: object, loss: Callable[[Any], Any] | None, device: object
) -> Setup:
    settings = given.keywords if isinstance(given, functools.partial) and not given.args else {}
    method = given.func if isinstance(given, functools.partial) and not given.args else given
    generate = method if callable(method) and getattr(method, "__name__", None) == "generate" else None
    model = getattr(generate, "__self__", given)
    if not is_module(model):
        raise ArgumentError(f"plan_memory takes a torch.nn.Module or its `generate`, not a {type(given).__name__}.")
    if generate and optimizer is not None:
        raise ArgumentError("Generation does not train. Leave out optimizer=, or give the model itself.")
    if inputs is None:
        raise ArgumentError("plan_memory needs inputs: examples, or shapes such as (8, 3, 224, 224).")
    model = compat.uncompiled(model)
    _check_weights(model)
    arguments = _with_tensors(model, inputs, settings)
    planned_for = limits.device_for(model, device)
    return Setup(
        model=model,
        inputs=arguments,
        device=planned_for,
        batch_size=batch_size_of(arguments),
        generate=generate,
        optimizer=None if optimizer is None else _maker_of(optimizer),
        loss=loss,
        autocast=_autocast_around(planned_for.partition(":")[0]),
    )


def _autocast_around(device: str) -> torch.dtype | None:
    if kind := next((kind for kind in (device, "cpu") if torch.is_autocast_enabled(kind)), None):
        return torch.get_autocast_dtype(kind)
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    # Without a GPU, torch turns autocast for CUDA off, but still notes its type.
    return torch.get_autocast_dtype("cuda") if depth and device == "cuda" and not torch.cuda.is_available() else None


def plan(setup: Setup, limit: int | None, name: str | None) -> MemoryPlan:
    failures, notes = Failures(), list[Note]()
    with failures.contained("Reading the free memory"):
        limit = limit or limits.free_bytes(setup.model, setup.device)
    try:
        made = _plan(setup, limit, name)
    finally:  # a plan that fails may have left some too
        with failures.contained("Looking for tensors that the plan left behind"):
            notes = stand_ins_leftovers.clear(setup.shapes.fake_mode)
    add_notes(made, [*notes, *failures.notes])
    return made


def _plan(setup: Setup, limit: int | None, name: str | None) -> MemoryPlan:
    outcome = _rehearsed_or_explained(setup)
    largest, notes = _largest_batch(setup, outcome, limit)
    if outcome.read_at:
        text = (
            f"The model's control flow depends on the values of its inputs ({outcome.read_at}). This plan holds for "
            "the given values, and is only a lower bound for others."
        )
        notes.append(warning("plan_depends_on_values", text))
    if setup.device != "cpu":
        notes.append(info("cuda_emulated", cuda_kernels.EMULATED))
    options = rehearse_options(setup, outcome, limit, largest)
    named = {f"input {number}": value for number, value in enumerate(setup.inputs.args)} | setup.inputs.kwargs
    work = "Training" if setup.optimizer else "Generation with" if setup.generate else "Inference with"
    return MemoryPlan(
        name=name or f"{work} {type(setup.model).__name__}",
        device=setup.device,
        optimizer=getattr(setup.optimizer, "__name__", None),
        input_shapes={key: tuple(value.shape) for key, value in named.items() if is_tensor(value)},
        batch_size=setup.batch_size,
        peak_tensor_bytes=outcome.peak_bytes,
        limit_bytes=limit,
        fits=None if limit is None else max(outcome.needs) <= limit,
        max_batch_size=largest,
        records=PlanRecords(memory=outcome.rows, options=options, peak=outcome.peak, note_details=notes),
    )


def _check_weights(model: torch.nn.Module) -> None:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ArgumentError("The model has lazy layers, whose sizes are not known yet. Call it once first.")
    odd = next((type(one).__name__ for one in model.parameters() if type(one) is not torch.nn.Parameter), None)
    is_opaque = any(isinstance(one, torch.jit.ScriptModule) or packed_tensors(one) for one in model.modules())
    if odd or is_opaque:
        what = f"weights of the type {odd}" if odd else "scripted or quantised parts"
        raise NotApplicableError(f"A model with {what} cannot be planned. {_MEASURE_INSTEAD}")


def _with_tensors(model: torch.nn.Module, inputs: object, settings: dict[str, Any]) -> Arguments:
    """Shapes become tensors, also where they stand beside settings such as `max_new_tokens`."""
    if isinstance(inputs, dict):
        plain = {name: value for name, value in inputs.items() if isinstance(value, int | float | str | None)}
        settings, inputs = settings | plain, {name: value for name, value in inputs.items() if name not in plain}
    args, kwargs = as_arguments(arguments_for(model, inputs, CPU, has_values=False))
    return Arguments(args, settings | kwargs)


def _maker_of(optimizer: Any) -> MakeOptimizer:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):  # Trainer's is a wrapper
        optimizer = optimizer.optimizer

    def make(stand_ins: dict[int, torch.Tensor]) -> torch.optim.Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            if not (weights := [weight for weight in stand_ins.values() if weight.requires_grad]):
                raise ArgumentError("All of the model's weights are frozen, so there is nothing to train.")
            return optimizer(weights)
        if any(id(weight) not in stand_ins for group in optimizer.param_groups for weight in group["params"]):
            raise ArgumentError("The optimizer has parameters that are not this model's. Give its class instead.")
        groups = [one | {"params": [stand_ins[id(p)] for p in one["params"]]} for one in optimizer.param_groups]
        return type(optimizer)(groups)  # type: ignore[call-arg]

    if not callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentError(f"optimizer must be a class such as torch.optim.AdamW, not {optimizer!r:.60}.")
    named = getattr(optimizer, "func", optimizer)
    make.__name__ = getattr(named, "__name__", type(named).__name__).replace("<lambda>", "the given optimizer")
    return make


def _rehearsed_or_explained(setup: Setup) -> DryRunResult:
    try:
        return rehearse(setup)
    except GreenprofError:
        raise
    except Exception as error:  # the model's own code may raise anything on tensors without data
        lines = LineFinder(None).lines_in(reversed(list(traceback.walk_tb(error.__traceback__))))
        place = in_words(Location("other", None, lines).as_place(name_without_table))
        if compat.needs_values(error):
            raise NotApplicableError(
                f"The model's control flow or sizes depend on the data in its tensors{place and ' '}{place}, so its "
                f"memory cannot be known from shapes alone. {_MEASURE_INSTEAD}"
            ) from error
        raise ArgumentError(
            f"The step fails on tensors of these shapes{place and ' '}{place} ({describe(error)}). Check the inputs. "
            f"If the model needs real values, its memory cannot be planned. {_MEASURE_INSTEAD}"
        ) from error


def _largest_batch(setup: Setup, outcome: DryRunResult, limit: int | None) -> tuple[int | None, list[Note]]:
    if limit is None:
        text = (
            f'The free memory of {setup.device} is not known here. To learn what fits, give it, as in `limit="24 GB"`.'
        )
        return None, [info("limit_unknown", text)]

    def needs_at(size: int) -> list[int]:
        try:
            return rehearse(dataclasses.replace(setup, batch_size=size)).needs
        except ValueError:
            if size > 1:
                raise
            return [limit + 1]  # batch norm cannot train on one row

    try:
        largest = setup.batch_size and largest_batch(needs_at, {setup.batch_size: outcome.needs}, limit)
        reason = "no input has a batch axis on which the memory depends"
    except Exception as error:
        largest, reason = (
            None,
            f"the model fails when the first axis of its inputs has another size ({describe(error)})",
        )
    text = f"The largest batch is unknown, because {reason}."
    return largest, [info("largest_batch_unknown", text)] if largest is None else []
