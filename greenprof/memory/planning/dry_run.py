"""Runs a setup on stand-ins, under the same tracer and follower as a real profile."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from greenprof._util import clocks
from greenprof.errors import ArgumentError, warnings_ignored
from greenprof.memory import allocations, tracker
from greenprof.memory.locations import LineFinder
from greenprof.memory.planning import cuda_kernels
from greenprof.memory.tracker import MemoryTracker
from greenprof.results.records.memory import MemoryRow, Peak
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.fake_tensors import CPU, KnownShapes, StandIns, is_small
from greenprof.torch_utils.nested import is_leaf, is_tensor, mapped, tensors_in
from greenprof.torch_utils.restoring import random_state_kept, stand_ins_removed, state_kept
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.libraries import transformers
from greenprof.tracing.tracer import LayerTracer

MakeOptimizer = Callable[[dict[int, torch.Tensor]], torch.optim.Optimizer]  # from the stand-ins, by their weights' `id`


@dataclass(frozen=True)
class Setup:
    model: torch.nn.Module
    inputs: Arguments
    device: str
    batch_size: int | None  # it may differ from the inputs'
    generate: Callable[..., Any] | None = None
    optimizer: MakeOptimizer | None = None
    loss: Callable[[Any], torch.Tensor] | None = None
    autocast: torch.dtype | None = None
    weight_dtype: torch.dtype | None = None
    has_checkpoints: bool = False
    accumulates: bool = False
    shapes: KnownShapes = field(default_factory=KnownShapes)  # all rehearsals of one plan share it


def batch_size_of(inputs: Arguments) -> int | None:
    """The first axis of the first input that has one."""
    return next((len(tensor) or None for tensor in tensors_in(tuple(inputs)) if tensor.dim()), None)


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
    if not has_tokens_between(setup):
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
        if (found := allocations.peak_of(steps, trace.name_of)) is None:
            raise ArgumentError("The model and its inputs have no tensors.")
        peak, size = found
        if peak.place:  # its line may be the one that asked for the plan
            peak = dataclasses.replace(peak, place=dataclasses.replace(peak.place, lines=()))
        return DryRunResult(
            size, allocations.at_peak(steps, trace.name_of), peak, self._needs or [size], self._stand_ins.read_at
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
            getattr(model, transformers.switch_of(model) or "")()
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
            first_tokens(self._setup, inputs)

    def generate_last_token(self, inputs: Arguments) -> None:
        with self._generation():
            last_token(self._setup, inputs, self._forget_peak)

    @contextlib.contextmanager
    def _generation(self) -> Iterator[None]:
        token = ordinary_token(self._setup)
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
            size = tracker.estimated_bytes(name, args, result, is_on_cpu=self._setup.device == "cpu")
            self._needs.append(self._follower.bytes_alive() + size)
            if size and name not in tracker.CONVOLUTIONS:  # it can be many times the tensors, so it is in the peak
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


# Rehearses `generate`. Its peak is in the prefill or at the last token, so the tokens between them are left out.

_NEED_EVERY_TOKEN = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")
_CALLS = 2  # the prefill, and one step of decoding


class _Enough(Exception):
    pass


def new_tokens(setup: Setup) -> int:
    kwargs, model = setup.inputs.kwargs, setup.model
    settings = kwargs.get("generation_config") or model.generation_config
    if not (count := kwargs.get("max_new_tokens") or getattr(settings, "max_new_tokens", None)):
        raise ArgumentError("The memory of generation depends on its length. Give `max_new_tokens` among the inputs.")
    return int(count)


def ordinary_token(setup: Setup) -> int:
    """One that ends no sequence."""
    ends = setup.inputs.kwargs.get("eos_token_id", getattr(setup.model.generation_config, "eos_token_id", None))
    return next(token for token in itertools.count() if token not in (ends if isinstance(ends, list) else [ends]))


def first_tokens(setup: Setup, inputs: Arguments) -> None:
    _generate(setup, inputs, lambda: None)


def last_token(setup: Setup, inputs: Arguments, forget_peak: Callable[[], None]) -> None:
    """The tokens so far are given as a longer prompt, whose prefill does not count."""
    added, kwargs = new_tokens(setup) - _CALLS, dict(inputs.kwargs)
    args = list(inputs.args)
    if setup.model.config.is_encoder_decoder:  # type: ignore[union-attr]
        rows = setup.batch_size or 1
        start = kwargs.get("decoder_input_ids", torch.full((rows, 1), ordinary_token(setup)))
        kwargs["decoder_input_ids"] = _longer(start, added)
    else:
        args[:1] = [_longer(prompt, added) for prompt in args[:1]]
        names = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "token_type_ids")
        kwargs |= {name: _longer(kwargs[name], added) for name in names if kwargs.get(name) is not None}
    kwargs |= {"max_new_tokens": _CALLS} | ({"min_new_tokens": _CALLS} if "min_new_tokens" in kwargs else {})
    _generate(setup, Arguments(tuple(args), kwargs), forget_peak)


def has_tokens_between(setup: Setup) -> bool:
    return new_tokens(setup) > _CALLS and not _needs_every_token(setup)


def _needs_every_token(setup: Setup) -> bool:
    """Beam search, and outputs that are kept for each token, cannot be reached by a longer prompt."""
    kwargs = setup.inputs.kwargs
    settings = vars(kwargs.get("generation_config") or setup.model.generation_config) | kwargs
    return (settings.get("num_beams") or 1) > 1 or any(map(settings.get, _NEED_EVERY_TOKEN))


def _longer(tensor: torch.Tensor, added: int) -> torch.Tensor:
    return torch.cat([tensor, tensor[:, -1:].expand(-1, added, *tensor.shape[2:])], dim=1)


def _generate(setup: Setup, inputs: Arguments, decoding_begins: Callable[[], None]) -> None:
    calls = itertools.count(1)

    def before_call(*_: Any) -> None:
        if (number := next(calls)) > _CALLS and not _needs_every_token(setup):
            raise _Enough
        if number == _CALLS:
            decoding_begins()

    assert setup.generate
    # An adapter's `generate` calls the model inside it.
    called = getattr(setup.model, "get_base_model", lambda: setup.model)()
    with called.register_forward_pre_hook(before_call), contextlib.suppress(_Enough):
        setup.generate(*inputs.args, **inputs.kwargs)


# Puts stand-ins in the place of a model's tensors and of its inputs.


def swap_weights(setup: Setup, stand_ins: StandIns) -> dict[int, torch.Tensor]:
    """The caller puts the real ones back. Gives the stand-ins of the parameters, by the `id` of the real ones."""
    swapped: dict[int, torch.Tensor] = {}
    by_region: dict[tuple[object, ...], torch.Tensor] = {}

    def for_weight(weight: torch.Tensor) -> torch.Tensor:
        region = compat.storage_id(weight), weight.storage_offset(), weight.shape  # tied weights share one
        if region not in by_region:
            by_region[region] = stand_ins.without_data(weight, _dtype_of(weight, setup))
        return torch.nn.Parameter(by_region[region], weight.requires_grad)

    def for_buffer(buffer: torch.Tensor) -> torch.Tensor:
        dtype = _dtype_of(buffer, setup)
        if buffer.is_meta or not is_small(buffer.numel(), dtype) or (buffer.is_floating_point() and buffer.dim()):
            return stand_ins.without_data(buffer, dtype)
        return stand_ins.with_data(buffer.detach().to(CPU, dtype, copy=True))

    modules = list(setup.model.modules())
    for module in modules:
        for table, stand_in in zip(compat.tables_of_tensors(module), (for_weight, for_buffer), strict=True):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in swapped:
                    swapped[id(tensor)] = stand_in(tensor)
                table[name] = None if tensor is None else swapped[id(tensor)]
    for own in map(vars, modules):  # a recurrent layer, for one, also keeps its weights in a list
        for name, value in own.items():
            if is_tensor(value):
                own[name] = swapped.get(id(value), value)
            elif type(value) is list and any(id(item) in swapped for item in value):
                own[name] = [swapped.get(id(item), item) for item in value]
    return swapped


def inputs_for(setup: Setup, stand_ins: StandIns) -> Arguments:
    """At the setup's batch size. Whole numbers, such as token ids and masks, keep their values."""
    given_rows = batch_size_of(setup.inputs)
    made: dict[int, torch.Tensor] = {}

    def for_input(tensor: torch.Tensor) -> torch.Tensor:
        rows = setup.batch_size if tensor.dim() and len(tensor) == given_rows else None
        elements = tensor.numel() if rows is None else tensor[0].numel() * rows
        if tensor.is_floating_point() or tensor.is_meta or not is_small(elements, tensor.dtype):
            return stand_ins.without_data(tensor, _dtype_of(tensor, setup), rows).requires_grad_(tensor.requires_grad)
        values = tensor.to(CPU, copy=True)
        return stand_ins.with_data(values if rows is None else values[torch.arange(rows) % len(values)])

    def for_value(value: object) -> object:
        if is_tensor(value):
            return made[id(value)] if id(value) in made else made.setdefault(id(value), for_input(value))
        return copy.deepcopy(value) if type(value).__name__.endswith("Cache") else value  # the model would write to it

    return mapped(for_value, setup.inputs, is_leaf)


class ResizedTargets(torch.overrides.TorchFunctionMode):
    """A loss function has its labels at hand for the given batch. This gives it as many as the batch being tried."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._rows, self._given_rows = setup.batch_size, batch_size_of(setup.inputs)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(self._resized, (args, kwargs or {}), is_tensor)
        return function(*args, **kwargs)

    def _resized(self, tensor: torch.Tensor) -> torch.Tensor:
        is_a_target = type(tensor) is torch.Tensor and tensor.dim() and not tensor.requires_grad
        if not is_a_target or self._rows == self._given_rows or len(tensor) != self._given_rows:
            return tensor
        return torch.zeros((self._rows or 0, *tensor.shape[1:]), dtype=tensor.dtype)


def _dtype_of(tensor: torch.Tensor, setup: Setup) -> torch.dtype:
    return setup.weight_dtype if setup.weight_dtype and tensor.is_floating_point() else tensor.dtype
