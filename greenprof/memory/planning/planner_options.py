"""The usual ways to need less memory, each rehearsed in turn."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from greenprof.errors import describe
from greenprof.memory.planning.dry_run import DryRunResult, rehearse
from greenprof.memory.planning.setup import Setup
from greenprof.results.memory import OptionRow
from greenprof.results.records.memory import bytes_by_kind
from greenprof.tracing.libraries import transformers_checkpointing


class _Option(NamedTuple):
    name: str
    how: str
    changes: dict[str, Any]  # to the setup


def rehearse_options(
    setup: Setup, given: DryRunResult, limit: int | None, largest_batch: int | None
) -> list[OptionRow]:
    """The largest saving comes first. If none is enough alone, they are also tried together."""
    options = list(_options(setup, given, largest_batch))
    rows = [_row(setup, option, given, limit) for option in options]
    useful = [option for option, row in zip(options, rows, strict=True) if (row.saving_bytes or 0) > 0]
    if any("weight_dtype" in option.changes for option in useful):
        useful = [option for option in useful if "autocast" not in option.changes]
    rows.sort(key=lambda row: math.inf if row.saving_bytes is None else -row.saving_bytes)
    if limit is not None and max(given.needs) > limit and len(useful) > 1 and not any(row.fits for row in rows):
        changes = {name: value for option in useful for name, value in option.changes.items()}
        how = f"Combine {', '.join(option.name for option in useful[:-1])} and {useful[-1].name}."
        rows.append(_row(setup, _Option("all together", how, changes), given, limit))
    return rows


def _options(setup: Setup, given: DryRunResult, largest_batch: int | None) -> Iterator[_Option]:
    model, is_training = setup.model, setup.optimizer is not None
    if any(weight.dtype is torch.float32 for weight in model.parameters()):
        if is_training and setup.autocast is None:
            device = setup.device.partition(":")[0]
            how = (
                f'Run the forward pass under `torch.autocast("{device}", torch.bfloat16)`, or give Trainer `bf16=True`.'
            )
            yield _Option("bf16 autocast", how, {"autocast": torch.bfloat16})
        how = (
            "Call `model.to(torch.bfloat16)`."
            + " Small updates are then rounded away, so check the loss." * is_training
        )
        yield _Option("bf16 weights", how, {"weight_dtype": torch.bfloat16})
    if (
        is_training
        and (switch := transformers_checkpointing.switch_of(model))
        and not transformers_checkpointing.is_on(model.modules())
    ):
        how = f"Call `model.{switch}()`. Each step then repeats the forward pass."
        yield _Option("gradient checkpointing", how, {"has_checkpoints": True})
    if setup.batch_size and setup.batch_size > 1:
        wanted = (
            largest_batch if largest_batch is not None and largest_batch < setup.batch_size else setup.batch_size // 2
        )
        parts = math.ceil(setup.batch_size / max(1, wanted))
        size = math.ceil(setup.batch_size / parts)
        if is_training:
            how = f"Use batches of {size:,}, and step after every {parts:,} (`gradient_accumulation_steps={parts}`)."
            yield _Option("smaller batch with accumulation", how, {"batch_size": size, "accumulates": True})
        else:
            yield _Option("smaller batch", f"Use batches of {size:,}.", {"batch_size": size})
    sizes = bytes_by_kind(given.rows, setup.device)
    if is_training and sizes["optimizer"] > 0.05 * sum(one.nbytes for one in model.parameters() if one.requires_grad):
        how = 'Use `torch.optim.Adafactor`, or give Trainer `optim="adafactor"`. Its learning rate needs tuning anew.'
        yield _Option("lighter optimizer (Adafactor)", how, {"optimizer": _adafactor})


def _adafactor(stand_ins: dict[int, torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adafactor([weight for weight in stand_ins.values() if weight.requires_grad])


def _row(setup: Setup, option: _Option, given: DryRunResult, limit: int | None) -> OptionRow:
    try:
        outcome = rehearse(dataclasses.replace(setup, **option.changes))
    except Exception as error:  # the model's own code may raise anything
        return OptionRow(option=option.name, how=f"This could not be planned ({describe(error)}).")
    return OptionRow(
        option=option.name,
        peak_tensor_bytes=outcome.peak_bytes,
        saving_bytes=given.peak_bytes - outcome.peak_bytes,
        fits=None if limit is None else max(outcome.needs) <= limit,
        how=option.how,
    )
