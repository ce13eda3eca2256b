"""Tries the usual ways to need less memory, each in a dry run of its own."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from greenprof._util.progress_bar import Report
from greenprof.errors import describe
from greenprof.memory.planning import quantized
from greenprof.memory.planning.dry_run import DryRunResult, Setup, dry_run, needed_bytes
from greenprof.results.memory import ALL_TOGETHER, OptionRow
from greenprof.results.records.memory import bytes_by_kind
from greenprof.torch_utils.nested import tensors_in
from greenprof.tracing.libraries import transformers

_LEAST_SAVING = 0.005  # of the peak


class _Option(NamedTuple):
    """One of the usual ways to need less memory."""

    name: str
    how: str
    changes: dict[str, Any]  # to the setup


def tried_options(
    setup: Setup, given: DryRunResult, fits: bool | None, largest: int | None, report: Report
) -> list[OptionRow]:
    """Lists the options that save memory, the largest saving first. If none is enough, they are also tried together."""
    options, tried = list(_options(setup, given)), []
    for number, option in enumerate(options):
        report(0.4 + 0.5 * number / len(options), f"trying {option.name}")
        tried.append((option, _tried(setup, option, given)))
    if setup.batch_size and setup.batch_size > 1:
        report(0.9, "trying a smaller batch")
        tried.append(_smaller_batch(setup, given, setup.batch_size // 2 if fits or largest is None else largest))
    tried = [
        pair
        for pair in tried
        if pair[1].saving_bytes is None or pair[1].saving_bytes > _LEAST_SAVING * given.peak_bytes
    ]
    rows = sorted(
        (row for _, row in tried), key=lambda row: math.inf if row.saving_bytes is None else -row.saving_bytes
    )
    useful = [option for option, row in tried if row.saving_bytes]
    if any("weight_dtype" in option.changes for option in useful):
        useful = [option for option in useful if "autocast" not in option.changes]
    if fits is False and len(useful) > 1 and not any(row.fits for row in rows):
        changes = {name: value for option in useful for name, value in option.changes.items()}
        how = f"Combine {', '.join(option.name for option in useful[:-1])} and {useful[-1].name}."
        rows.append(_tried(setup, _Option(ALL_TOGETHER, how, changes), given))
    return rows


def _options(setup: Setup, given: DryRunResult) -> Iterator[_Option]:
    model, is_training = setup.model, setup.optimizer is not None
    packed = {id(layer.weight) for layer, _ in quantized.layers_of(model, setup.quantize)}
    weights = [weight for weight in model.parameters() if id(weight) not in packed]
    is_fp32 = 2 * sum(one.numel() for one in weights if one.dtype is torch.float32) > sum(
        one.numel() for one in weights
    )
    is_old = bool(setup.limit and setup.limit.is_before_ampere)
    half, short = (torch.float16, "fp16") if is_old else (torch.bfloat16, "bf16")
    if is_fp32 and is_training and setup.autocast is None:
        device = setup.device.partition(":")[0]
        how = f'Run the forward pass under `torch.autocast("{device}", {half})`'
        how += ", with a `GradScaler`" * is_old + f", or give Trainer `{short}=True`" * (device == "cuda")
        yield _Option(f"{short} autocast", how + ".", {"autocast": half})
    if is_fp32 and not (is_old and is_training):  # Adam's state underflows in fp16
        has_floats = any(tensor.is_floating_point() for tensor in tensors_in(tuple(setup.inputs)))
        how = f"Call `model.to({half})`" + f", and convert each floating-point input with `.to({half})`" * has_floats
        how = f"Load the model with `dtype={half}`" if packed else how  # transformers refuses to cast a quantised one
        how += ". Small updates are then rounded away, so check the loss." if is_training else "."
        yield _Option(f"{short} weights", how, {"weight_dtype": half})
    if is_training and (switch := transformers.switch_of(model)) and not transformers.is_on(model.modules()):
        how = f"Call `model.{switch}()`. Each step then repeats the forward pass."
        yield _Option("gradient checkpointing", how, {"has_checkpoints": True})
    if is_training and bytes_by_kind(given.rows, setup.device)["optimizer"] > 0.05 * given.peak_bytes:
        how = 'Use `torch.optim.Adafactor`, or give Trainer `optim="adafactor"`. Its learning rate needs tuning anew.'
        yield _Option("lighter optimizer (Adafactor)", how, {"optimizer": _adafactor})


def _smaller_batch(setup: Setup, given: DryRunResult, wanted: int) -> tuple[_Option, OptionRow]:
    """Finds a batch that fits. Accumulated gradients are alive in the forward pass, so it may have to be smaller."""
    assert setup.batch_size
    parts = math.ceil(setup.batch_size / max(1, wanted))
    size, steps = math.ceil(setup.batch_size / parts), parts * setup.accumulation
    option = _Option("smaller batch", f"Use batches of {size:,}.", {"batch_size": size})
    if setup.optimizer:
        how = f"Use batches of {size:,}, and step after every {steps:,} (`gradient_accumulation_steps={steps}`)."
        option = _Option("smaller batch with accumulation", how, {"batch_size": size, "accumulation": steps})
    row = _tried(setup, option, given)
    return _smaller_batch(setup, given, size * 2 // 3) if row.fits is False and wanted and size > 1 else (option, row)


def _adafactor(fakes: dict[int, torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adafactor([weight for weight in fakes.values() if weight.requires_grad])


def _tried(setup: Setup, option: _Option, given: DryRunResult) -> OptionRow:
    try:
        result = dry_run(changed := dataclasses.replace(setup, **option.changes))
    except Exception as error:  # the model's own code may raise anything
        return OptionRow(option=option.name, how=f"This could not be planned ({describe(error)}).")
    needed = needed_bytes(changed, result)
    return OptionRow(
        option=option.name,
        peak_tensor_bytes=result.peak_bytes,
        needed_bytes=needed,
        saving_bytes=given.peak_bytes - result.peak_bytes,
        fits=None if setup.limit is None else setup.limit.admits(needed, setup.device),
        how=option.how,
    )
