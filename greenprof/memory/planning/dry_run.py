"""Runs a setup on stand-ins, under the same tracer and follower as a real profile."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from greenprof._util import clocks
from greenprof.errors import ArgumentError, warnings_ignored
from greenprof.memory import allocations_rows, tracker_workspace
from greenprof.memory.locations import LineFinder
from greenprof.memory.planning import cuda_kernels, dry_run_generating
from greenprof.memory.planning.dry_run_swapping import ResizedTargets, inputs_for, swap_weights
from greenprof.memory.planning.setup import Setup
from greenprof.memory.planning.stand_ins import StandIns
from greenprof.memory.tracker import MemoryTracker
from greenprof.results.records.memory import MemoryRow, Peak
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import is_tensor, tensors_in
from greenprof.torch_utils.restoring import random_state_kept, stand_ins_removed, state_kept
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.libraries import transformers_checkpointing
from greenprof.tracing.tracer import LayerTracer


class DryRunResult(NamedTuple):
    peak_bytes: int
    rows: list[MemoryRow]
    peak: Peak
    needs: list[int]  # the bytes that each operator needs, with an allowance for its workspace
    read_at: str | None


def rehearse(setup: Setup) -> DryRunResult:
    if setup.generate is None:
        return _Rehearsal(setup).of(_Rehearsal.train if setup.optimizer else _Rehearsal.infer)
    first = _Rehearsal(setup).of(_Rehearsal.generate_first_tokens)
    if not dry_run_generating.has_tokens_between(setup):
        return first
    last = _Rehearsal(setup).of(_Rehearsal.generate_last_token)
    return max(first, last, key=lambda outcome: outcome.peak_bytes)._replace(needs=first.needs + last.needs)


class _Rehearsal:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._clock = setup, clocks.Clock()
        self._tracer = LayerTracer(self._clock, GpuTimeline(self._clock), is_exact=True)
        self._follower = MemoryTracker(self._tracer, LineFinder(None), planned_device=setup.device)
        self._stand_ins = StandIns(self._operator_ran, setup.shapes)
        self._needs: list[int] = []

    def of(self, work: Callable[["_Rehearsal", Arguments], None]) -> DryRunResult:
        began_at = self._clock.now()
        with _left_untouched(self._setup), contextlib.ExitStack() as stack:
            stack.callback(self._restore_real_gradients)
            self._weights = swap_weights(self._setup, self._stand_ins)
            inputs = inputs_for(self._setup, self._stand_ins)
            for listener in (self._follower, self._tracer):
                listener.attach()
                stack.callback(listener.detach)
            self._follower.count_from_the_start([*self._weights.values(), *tensors_in(tuple(inputs))])
            if self._setup.device.startswith("cuda"):
                stack.enter_context(cuda_kernels.as_on_cuda())
            with self._stand_ins:
                work(self, inputs)
        if self._follower.failure:
            raise RuntimeError(self._follower.failure)
        steps, trace = self._follower.peak_steps(), self._tracer.report(began_at, self._clock.now())
        if (found := allocations_rows.peak_of(steps, trace.name_of)) is None:
            raise ArgumentError("The model and its inputs have no tensors.")
        peak, size = found
        if peak.place:  # its line may be the one that asked for the plan
            peak = dataclasses.replace(peak, place=dataclasses.replace(peak.place, lines=()))
        return DryRunResult(
            size, allocations_rows.at_peak(steps, trace.name_of), peak, self._needs or [size], self._stand_ins.read_at
        )

    def _restore_real_gradients(self) -> None:
        while self._stand_ins.real_weights:
            weight, gradient = self._stand_ins.real_weights.popitem()[1]
            weight.grad = gradient

    def infer(self, inputs: Arguments) -> None:
        with torch.no_grad(), self._autocast():
            self._setup.model.eval()(*inputs.args, **inputs.kwargs)

    def train(self, inputs: Arguments) -> None:
        """Two steps, because the optimizer's state exists only from the second."""
        setup, model = self._setup, self._setup.model
        assert setup.optimizer
        if not model.training:
            model.train()
        if setup.has_checkpoints:
            getattr(model, transformers_checkpointing.switch_of(model) or "")()
        optimizer = setup.optimizer(self._weights)
        if setup.device.startswith("cuda"):
            cuda_kernels.choose_foreach(optimizer)
        self._stand_ins.guess = lambda: 1 if self._tracer.at_work()[0] == "optimizer" else None
        for batches in (1, 2 if setup.accumulates else 1):
            for _ in range(batches):
                with torch.enable_grad():
                    with self._autocast():
                        loss = _checked(self._loss_of(model(*inputs.args, **inputs.kwargs)))
                    loss.backward()
                del loss
            optimizer.step()
            optimizer.zero_grad()

    def _loss_of(self, output: object) -> object:
        if self._setup.loss is None:
            return _usual_loss(output)
        with ResizedTargets(self._setup):
            return self._setup.loss(output)

    def generate_first_tokens(self, inputs: Arguments) -> None:
        with self._generation():
            dry_run_generating.first_tokens(self._setup, inputs)

    def generate_last_token(self, inputs: Arguments) -> None:
        with self._generation():
            dry_run_generating.last_token(self._setup, inputs, self._forget_peak)

    @contextlib.contextmanager
    def _generation(self) -> Iterator[None]:
        token = dry_run_generating.ordinary_token(self._setup)
        self._setup.model.eval()
        self._stand_ins.guess = lambda: token if self._tracer.at_work()[0] == "other" else None
        with self._autocast():
            yield

    def _forget_peak(self) -> None:
        self._follower.forget_peaks()
        self._needs.clear()

    @contextlib.contextmanager
    def _autocast(self) -> Iterator[None]:
        dtype = self._setup.autocast
        try:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                yield
        finally:  # torch leaves its copies of the weights in place while the caller's own autocast is open
            torch.clear_autocast_cache()

    def _operator_ran(self, operator: Any, args: Sequence[object], kwargs: dict[str, object], result: object) -> None:
        if not operator.is_view:
            self._follower.operator_ran(operator, args, kwargs, result)
            name = compat.schema_of(operator).name
            size = tracker_workspace.estimated_bytes(name, args, result, is_on_cpu=self._setup.device == "cpu")
            self._needs.append(self._follower.bytes_alive() + size)
            if (
                size and name not in tracker_workspace.CONVOLUTIONS
            ):  # it can be many times the tensors, so it is in the peak
                taken = compat.empty_fake(self._setup.shapes.fake_mode, (size,), (1,), torch.uint8)
                self._follower.operator_ran(torch.ops.aten.empty.memory_format, (), {}, taken)
        elif operator is torch.ops.aten.lift_fresh.default:
            self._follower.operator_ran(operator, (), kwargs, result)


@contextlib.contextmanager
def _left_untouched(setup: Setup) -> Iterator[None]:
    """A closure may reach a real weight past its stand-in, and give it a gradient."""
    gradients = [(weight, compat.gradient_of(weight)) for weight in setup.model.parameters()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_ins_removed(setup.model, compat.is_fake))
        stack.enter_context(state_kept(setup.model, depth=4))
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings_ignored())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(compat.compiler_off())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # about settings that only the rehearsal has
        for weight, gradient in gradients:
            weight.grad = None
            stack.callback(setattr, weight, "grad", gradient)
        yield


def _usual_loss(output: object) -> object:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    first = next(tensors_in(output), None)
    return loss if loss is not None else None if first is None else first.sum()


def _checked(loss: object) -> torch.Tensor:
    if not is_tensor(loss) or not loss.requires_grad:
        raise ArgumentError(
            "The loss has no gradient. Check that some weights are not frozen, or give `loss=`, "
            "a function of the model's output."
        )
    return loss if loss.dim() == 0 else loss.sum()
