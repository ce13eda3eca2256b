"""Makes a `MemoryPlan` from dry runs: of the user's step, of other batch sizes, and of ways to need less memory."""

import dataclasses
import functools
import math
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch

from greenprof._util.progress_bar import progress
from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError, describe
from greenprof.memory.locations import LineFinder, Location
from greenprof.memory.planning import cuda_kernels, quantized
from greenprof.memory.planning.dry_run import DryRunResult, MakeOptimizer, Setup, batch_size_of, dry_run, needed_bytes
from greenprof.memory.planning.limits import Limit
from greenprof.memory.planning.options import tried_options
from greenprof.results.memory import MemoryPlan, PlanRecords
from greenprof.results.records.memory import in_words
from greenprof.results.records.notes import Failures, Note, info, warning
from greenprof.system import memory_limit
from greenprof.torch_utils import compat, fake_tensors
from greenprof.torch_utils.example_inputs import Arguments, arguments_for, is_module
from greenprof.torch_utils.nested import is_tensor
from greenprof.torch_utils.tensors import packed_tensors, storages_of
from greenprof.tracing.layer_table import name_without_table

_MEASURE_INSTEAD = "To measure it instead, run a small batch inside `gp.profile(memory=True)`."
_LARGEST = 1 << 40
_MOST_TRIES = 40
_GUESSES_BEFORE_HALVING = 6
_CLOSE = 1e-5

Needs = list[int]  # the bytes that each operator of a dry run needs


def plan(setup: Setup, name: str | None) -> MemoryPlan:
    """Dry-runs a setup, and then its other batch sizes and the options that save memory."""
    failures, has_left_fakes = Failures(), False
    with failures.contained("Reading the free memory"):
        if setup.limit is None and (free_bytes := _free_bytes(setup.model, setup.device)) is not None:
            setup = dataclasses.replace(setup, limit=Limit(free_bytes, is_free_memory=True))
    try:
        with progress("Planning") as report:
            given = _dry_run_or_explain(setup)
            needed = needed_bytes(setup, given)
            fits = None if setup.limit is None else setup.limit.admits(needed, setup.device)
            verdict = {None: "", True: "it fits; ", False: "it does not fit; "}[fits]
            report(0.2, f"{verdict}finding the largest batch")
            largest, notes = _largest_batch(setup, given, bool(fits))
            options = tried_options(setup, given, fits, largest, lambda share, step: report(share, verdict + step))
    finally:  # a plan that fails may have left some too
        with failures.contained("Looking for tensors that the plan left behind"):
            has_left_fakes = setup.kernels.close()
    if given.read_at:
        text = (
            f"The model's control flow depends on the values of its inputs ({given.read_at}). This plan holds for "
            "the given values, and is only a lower bound for others."
        )
        notes.append(warning("plan_depends_on_values", text))
    if setup.device != "cpu":
        notes.append(info("cuda_emulated", cuda_kernels.EMULATED))
    if has_left_fakes:
        notes.append(warning("stand_ins_kept", fake_tensors.LEFT_BEHIND))
    named = {f"input {number}": value for number, value in enumerate(setup.inputs.args)} | setup.inputs.kwargs
    work = "Training" if setup.optimizer else "Generation with" if setup.generate else "Inference with"
    return MemoryPlan(
        name=name or f"{work} {type(setup.model).__name__}",
        device=setup.device,
        optimizer=getattr(setup.optimizer, "__name__", None),
        input_shapes={key: tuple(value.shape) for key, value in named.items() if is_tensor(value)},
        batch_size=setup.batch_size,
        peak_tensor_bytes=given.peak_bytes,
        needed_bytes=needed,
        limit_bytes=setup.limit and setup.limit.bytes,
        card=setup.limit and setup.limit.card,
        accumulation=setup.accumulation if setup.optimizer else None,
        keep_output=setup.keeps_output if setup.optimizer else None,
        quantize=setup.quantize,
        fits=fits,
        max_batch_size=largest,
        records=PlanRecords(memory=given.rows, options=options, peak=given.peak, note_details=notes + failures.notes),
    )


def setup_for(
    given: object, inputs: object, optimizer: object, loss: Callable[[Any], Any] | None, device: object
) -> Setup:
    """Checks the arguments of `plan_memory`, and makes the setup that they describe."""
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
    planned_for = _device_for(model, device)
    return Setup(
        model=model,
        inputs=arguments,
        device=planned_for,
        batch_size=batch_size_of(arguments),
        generate=generate,
        optimizer=None if optimizer is None else _optimizer_maker(optimizer),
        loss=loss,
        autocast=_autocast_around(planned_for.partition(":")[0]),
    )


def _device_for(model: torch.nn.Module, asked: object) -> str:
    """Picks the device: by default where the weights are, and for the meta device this machine's GPU if it has one."""
    if asked is None:
        places = [weight.device for weight in model.parameters() if not weight.is_meta]
        fallback = "cpu" if places or not torch.cuda.is_available() else "cuda"
        asked = next((place for place in places if place.type != "cpu"), fallback)
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", str(asked))
    if match is None:
        raise ArgumentError(f'Memory can be planned for device="cpu" or "cuda", but not for {str(asked)!r:.40}.')
    return f"cuda:{match[2] or 0}" if match[1] else "cpu"


def _free_bytes(model: torch.nn.Module, device: str) -> int | None:
    """Gives a device's free memory plus what the model takes there, or None if there is no such device."""
    gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
    tensors = (*model.parameters(), *model.buffers(), *gradients)
    storages = {id(one): one for tensor in tensors for one in storages_of(tensor)}
    # Weights that are mapped from a file cannot be resized. They are in the file cache, which counts as free.
    taken = sum(one.nbytes() for one in storages.values() if str(one.device) == device and one.resizable())
    if device == "cpu":
        return memory_limit.read().free_bytes + taken
    if int(device.partition(":")[2]) >= torch.cuda.device_count():
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached + taken


def _autocast_around(device: str) -> torch.dtype | None:
    """Gives the type of the `torch.autocast` that the caller is inside, if any."""
    if kind := next((kind for kind in (device, "cpu") if torch.is_autocast_enabled(kind)), None):
        return torch.get_autocast_dtype(kind)
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    # Without a GPU, torch turns autocast for CUDA off, but still notes its type.
    return torch.get_autocast_dtype("cuda") if depth and device == "cuda" and not torch.cuda.is_available() else None


def _check_weights(model: torch.nn.Module) -> None:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ArgumentError("The model has lazy layers, whose sizes are not known yet. Call it once first.")
    others = (one for one in model.parameters() if type(one) is not torch.nn.Parameter)
    odd = next((type(one).__name__ for one in others if not quantized.is_quantized(one)), None)
    is_opaque = any(isinstance(one, torch.jit.ScriptModule) or packed_tensors(one) for one in model.modules())
    if odd or is_opaque:
        what = f"weights of the type {odd}" if odd else "scripted or quantised parts"
        raise NotApplicableError(f"A model with {what} cannot be planned. {_MEASURE_INSTEAD}")


def _with_tensors(model: torch.nn.Module, inputs: object, settings: dict[str, Any]) -> Arguments:
    """Turns shapes into tensors, also where they stand beside settings such as `max_new_tokens`."""
    if isinstance(inputs, dict):
        plain = {name: value for name, value in inputs.items() if isinstance(value, int | float | str | None)}
        settings, inputs = settings | plain, {name: value for name, value in inputs.items() if name not in plain}
    args, kwargs = arguments_for(model, inputs, fake_tensors.CPU, has_values=False)
    return Arguments(args, settings | kwargs)


def _optimizer_maker(optimizer: Any) -> MakeOptimizer:
    """Gives a function that makes an optimizer like the user's, but for the fake weights."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):  # Trainer's is a wrapper
        optimizer = optimizer.optimizer

    def make(fakes: dict[int, torch.Tensor]) -> torch.optim.Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            if not (weights := [weight for weight in fakes.values() if weight.requires_grad]):
                raise ArgumentError("All of the model's weights are frozen, so there is nothing to train.")
            made = optimizer(weights)
            return quantized.stand_in_for(made, made.param_groups) or made
        trained = (weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad)
        if any(id(weight) not in fakes for weight in trained):
            raise ArgumentError("The optimizer has parameters that are not this model's. Give its class instead.")
        groups = [
            one | {"params": [fakes[id(p)] for p in one["params"] if id(p) in fakes]} for one in optimizer.param_groups
        ]
        return quantized.stand_in_for(optimizer, groups) or type(optimizer)(groups)  # type: ignore[call-arg]

    if not callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentError(f"optimizer must be a class such as torch.optim.AdamW, not {optimizer!r:.60}.")
    named = getattr(optimizer, "func", optimizer)
    make.__name__ = getattr(named, "__name__", type(named).__name__).replace("<lambda>", "the given optimizer")
    return make


def _dry_run_or_explain(setup: Setup) -> DryRunResult:
    try:
        return dry_run(setup)
    except GreenprofError:
        raise
    except Exception as error:  # the model's own code may raise anything on tensors without data
        lines = LineFinder(None).lines_in(reversed(list(traceback.walk_tb(error.__traceback__))))
        place = in_words(Location("other", None, lines).as_place(name_without_table))
        if isinstance(error, fake_tensors.NeedsValuesError):
            raise NotApplicableError(
                f"The model's control flow or sizes depend on the data in its tensors{place and ' '}{place}, so its "
                f"memory cannot be known from shapes alone. {_MEASURE_INSTEAD}"
            ) from error
        raise ArgumentError(
            f"The step fails on tensors of these shapes{place and ' '}{place} ({describe(error)}). Check the inputs. "
            f"If the model needs real values, its memory cannot be planned. {_MEASURE_INSTEAD}"
        ) from error


def _largest_batch(setup: Setup, given: DryRunResult, fits: bool) -> tuple[int | None, list[Note]]:
    """Gives the largest batch that fits, or else a note that says why it is unknown."""
    if setup.limit is None:
        text = f'The free memory of {setup.device} is not known here. To learn what fits, give it, as in `limit="T4"`.'
        return None, [info("limit_unknown", text)]

    limit, results = setup.limit.bytes, {setup.batch_size or 0: given}

    def needs_at(size: int) -> list[int]:
        try:
            results[size] = dry_run(dataclasses.replace(setup, batch_size=size))
            return results[size].needs
        except ValueError:
            if size > 1:
                raise
            return [limit + 1]  # batch norm cannot train on one row

    try:
        largest = setup.batch_size and largest_batch(needs_at, {setup.batch_size: given.needs}, limit)
        if largest and setup.device != "cpu":
            largest = _largest_on_cuda(setup, results, largest, fits)
        reason = "no input has a batch axis on which the memory depends"
    except Exception as error:
        largest = None
        reason = f"the model fails when the first axis of its inputs has another size ({describe(error)})"
    text = f"The largest batch is unknown, because {reason}."
    return largest, [info("largest_batch_unknown", text)] if largest is None else []


def _largest_on_cuda(setup: Setup, results: dict[int, DryRunResult], most: int, fits: bool) -> int:
    """Searches below the batch whose tensors alone would fit, for one that leaves the allocator its slack too.

    Each allocation is usually a straight line in the batch size, so two dry runs give the trace of any other.
    """
    assert setup.limit and setup.batch_size
    limit = setup.limit

    def fits_at(size: int) -> bool:
        nearest = sorted((known for known in results if known > 1), key=lambda known: abs(math.log(known / size)))
        result = results.get(size) or _between(results, nearest[:2], size)
        result = result or results.setdefault(size, dry_run(dataclasses.replace(setup, batch_size=size)))
        return limit.admits(needed_bytes(setup, result), setup.device)

    low, high = (setup.batch_size, most) if fits else (0, min(most, setup.batch_size - 1))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits_at(middle) else (low, middle - 1)
    return low


def _between(results: dict[int, DryRunResult], sizes: list[int], size: int) -> DryRunResult | None:
    """Gives the traces at a batch size from those at two others, unless their allocations differ in kind."""
    if len(sizes) < 2:
        return None
    first, second = (results[known] for known in sizes)
    if [[min(0, event) for event in trace] for trace in first.traces] != [
        [min(0, event) for event in trace] for trace in second.traces
    ]:
        return None
    along, apart = size - sizes[0], sizes[1] - sizes[0]
    traces = [
        [a if a < 0 else max(0, a + (b - a) * along // apart) for a, b in zip(*pair, strict=True)]
        for pair in zip(first.traces, second.traces, strict=True)
    ]
    return first._replace(traces=traces)


def largest_batch(needs_at: Callable[[int], Needs], known: dict[int, Needs], limit: int) -> int | None:
    """Searches for the largest batch under a limit. It is 0 if no row fits, and None if the size makes no difference.

    What each operator needs is usually a straight line in the batch size. So two dry runs give a guess, and a third
    checks it. Where that fails, as with a loss over all pairs in a batch, the search goes on from the nearest two.
    """
    for tries in range(_MOST_TRIES):
        fits = max((size for size, needs in known.items() if max(needs) <= limit), default=0)
        too_large = min((size for size, needs in known.items() if max(needs) > limit), default=_LARGEST + 1)
        if too_large - fits <= 1:
            return None if fits == _LARGEST else fits
        if len(known) == 1:
            size, expected = 2 * fits or too_large // 2, None
        else:
            size, expected = _guess(known, fits or too_large, limit)
        if tries >= _GUESSES_BEFORE_HALVING:
            size, expected = math.isqrt(max(1, fits) * too_large), None
        if not fits < size < too_large:
            size, expected = min(max(size, fits + 1), too_large - 1), None
        needs = known[size] = needs_at(size)
        if expected is not None and max(needs) <= limit and abs(max(needs) - expected) <= _CLOSE * expected:
            return None if size == _LARGEST else size
    return fits


def _guess(known: dict[int, Needs], near: int, limit: int) -> tuple[int, float | None]:
    """Extrapolates the batch size that meets the limit, and what it should need if every operator's line is known."""
    small, large = sorted(sorted(known, key=lambda size: abs(math.log(size / near)))[:2])
    are_alike = len(known[small]) == len(known[large])  # a batch of one takes short cuts
    pairs = zip(known[small], known[large], strict=True) if are_alike else [(max(known[small]), max(known[large]))]
    lines = [(low, (high - low) / (large - small)) for low, high in pairs]
    sizes = (small + (limit - low) / slope if slope > 0 else _LARGEST * (low <= limit) for low, slope in lines)
    size = min(_LARGEST, math.floor(min(sizes)))
    return size, max(low + slope * (size - small) for low, slope in lines) if are_alike else None
