"""Runs a step on fake tensors, under the same layer tracer and memory tracker as a real profile."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from greenprof._util import clocks
from greenprof.errors import ArgumentError, NotApplicableError
from greenprof.memory import allocations, tracker
from greenprof.memory.locations import LineFinder
from greenprof.memory.planning import allocator, cuda_kernels, quantized
from greenprof.memory.planning.limits import Limit
from greenprof.memory.tracker import MemoryTracker
from greenprof.results.records.memory import MemoryRow, Peak
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.fake_tensors import Args, FakeExecutor, FakeKernels, Kwargs, OperatorMode, left_untouched
from greenprof.torch_utils.nested import is_leaf, is_tensor, mapped, tensors_among, tensors_in
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.libraries import transformers
from greenprof.tracing.tracer import LayerTracer

MakeOptimizer = Callable[[dict[int, torch.Tensor]], torch.optim.Optimizer]  # from fake weights, by the real ones' `id`

_NEED_EVERY_TOKEN = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")
_GENERATED_TOKENS = 2  # by the prefill, and by one step of decoding


@dataclasses.dataclass(frozen=True)
class Setup:
    """One way to run a model, whose memory is to be predicted. A plan tries variations of the user's own."""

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
    accumulation: int = 1
    keeps_output: bool = True
    quantize: quantized.Quantization | None = None
    limit: Limit | None = None
    kernels: FakeKernels = dataclasses.field(default_factory=FakeKernels)  # all dry runs of one plan share them


class DryRunResult(NamedTuple):
    """The peak of a dry run, and the tensors that were alive at that moment."""

    peak_bytes: int
    rows: list[MemoryRow]
    peak: Peak
    needs: list[int]  # the bytes that each operator needs, with an allowance for its workspace
    read_at: str | None  # where the user's code branched on the values of its inputs
    traces: list[list[int]]  # of its allocations and releases. Generation has two: the prefill, and the last token.


def needed_bytes(setup: Setup, result: DryRunResult) -> int:
    """Gives what the device must have. On CUDA, that is what torch's allocator reserves, and the context."""
    if setup.device == "cpu":
        return max(result.needs)
    context = setup.limit.context_bytes() if setup.limit else 0
    capacity = setup.limit.usable_bytes(setup.device) - context if setup.limit else math.inf
    return context + max(allocator.reserved_bytes(trace, capacity) for trace in result.traces)


def dry_run(setup: Setup) -> DryRunResult:
    """Predicts a setup's memory. Generation peaks in the prefill or at the last token, so only those two are run."""
    if setup.generate is None:
        return _DryRun(setup).measure(_DryRun.train if setup.optimizer else _DryRun.infer)
    first = _DryRun(setup).measure(_DryRun.generate)
    if _new_tokens(setup) <= _GENERATED_TOKENS or _needs_every_token(setup):
        return first
    last = _DryRun(setup).measure(_DryRun.generate_last_token)
    return max(first, last, key=lambda result: result.peak_bytes)._replace(
        needs=first.needs + last.needs, traces=first.traces + last.traces
    )


def batch_size_of(inputs: Arguments) -> int | None:
    """Gives the size of the first axis of the first input that has one."""
    return next((len(tensor) or None for tensor in tensors_in(tuple(inputs)) if tensor.dim()), None)


class _DryRun:
    """One run of a setup on fake tensors. `measure` takes the method that does the work."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._clock = setup, clocks.Clock()
        self._tracer = LayerTracer(self._clock, GpuTimeline(self._clock), is_exact=True)
        self._tracker = MemoryTracker(self._tracer, LineFinder(None), planned_device=setup.device)
        self._executor = FakeExecutor(setup.kernels, setup.weight_dtype)
        self._needs: list[int] = []
        self._real_gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}  # each after its weight

    def measure(self, work: Callable[["_DryRun", Arguments], None]) -> DryRunResult:
        began_at = self._clock.now()
        with left_untouched(self._setup.model), torch.autocast("cpu", enabled=False), contextlib.ExitStack() as stack:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)  # about settings that only the dry run has
            stack.callback(self._restore_real_gradients)
            quantized.replace_layers(self._setup.model, self._setup.quantize)
            self._weights = self._executor.replace_weights(self._setup.model)
            inputs = self._inputs()
            for listener in (self._tracker, self._tracer):
                listener.attach()
                stack.callback(listener.detach)
            self._tracker.count_from_the_start([*self._weights.values(), *tensors_in(tuple(inputs))])
            if self._setup.device.startswith("cuda"):
                stack.enter_context(
                    cuda_kernels.as_on_cuda(bool(self._setup.limit and self._setup.limit.is_before_ampere))
                )
            with OperatorMode(self._run_operator):
                work(self, inputs)
        if self._tracker.failure:
            raise RuntimeError(self._tracker.failure)
        steps, trace = self._tracker.peak_steps(), self._tracer.report(began_at, self._clock.now())
        if (found := allocations.peak_of(steps, trace.name_of)) is None:
            raise ArgumentError("The model and its inputs have no tensors.")
        peak, size = found
        rows = allocations.at_peak(steps, trace.name_of)
        return DryRunResult(size, rows, peak, self._needs or [size], self._executor.read_at, [self._trace()])

    def _trace(self) -> list[int]:
        """Gives the allocations, with the workspace that cuBLAS keeps for the forward and the backward thread."""
        trace = allocations.trace_of(self._tracker.log)
        kept = [cuda_kernels.CUBLAS_WORKSPACE_BYTES] * (2 if self._setup.optimizer else 1)
        return kept + [event if event >= 0 else event - len(kept) for event in trace]

    def infer(self, inputs: Arguments) -> None:
        with torch.no_grad(), self._autocast():
            self._setup.model.eval()(*inputs.args, **inputs.kwargs)

    def train(self, inputs: Arguments) -> None:
        """Runs two steps, because the optimizer's state exists only from the second."""
        setup, model = self._setup, self._setup.model
        assert setup.optimizer
        if not model.training:
            model.train()
        if setup.has_checkpoints:
            getattr(model, transformers.switch_of(model) or "")()
        optimizer = setup.optimizer(self._weights)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise NotApplicableError(
                f"{type(optimizer).__name__} cannot be planned, since its history grows with the values of the loss. "
                "To measure it instead, run some steps inside `gp.profile(memory=True)`."
            )
        if setup.device.startswith("cuda"):
            cuda_kernels.choose_foreach(optimizer)
        self._executor.guess = lambda: 1 if self._tracer.at_work()[0] == "optimizer" else None
        kept = None  # a loop's variables hold these until the next forward pass has ended
        for batches in (1, min(2, setup.accumulation)):
            for _ in range(batches):
                with torch.enable_grad():
                    with self._autocast():
                        kept = model(*inputs.args, **inputs.kwargs)
                        loss = self._loss_of(kept)
                    kept = kept if setup.keeps_output else None
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def generate(self, inputs: Arguments, *, counts_prefill: bool = True) -> None:
        """Runs the prefill and one step of decoding, or every step if the settings call for that."""
        setup, calls = self._setup, itertools.count(1)
        assert setup.generate

        def before_call(*_: Any) -> None:
            if (number := next(calls)) > _GENERATED_TOKENS and not _needs_every_token(setup):
                raise _StopGenerating
            if number == _GENERATED_TOKENS and not counts_prefill:
                self._tracker.forget_peaks()
                self._needs.clear()
                self._tracker.forget_log()

        token = _ordinary_token(setup)
        self._executor.guess = lambda: token if self._tracer.at_work()[0] == "other" else None
        setup.model.eval()
        # An adapter's `generate` calls the model inside it.
        called = getattr(setup.model, "get_base_model", lambda: setup.model)()
        with self._autocast(), called.register_forward_pre_hook(before_call), contextlib.suppress(_StopGenerating):
            setup.generate(*inputs.args, **inputs.kwargs)

    def generate_last_token(self, inputs: Arguments) -> None:
        """Reaches the last token by giving those before it as a longer prompt, whose prefill does not count."""
        setup, args, kwargs = self._setup, list(inputs.args), dict(inputs.kwargs)
        added = _new_tokens(setup) - _GENERATED_TOKENS
        if setup.model.config.is_encoder_decoder:  # type: ignore[union-attr]
            start = kwargs.get("decoder_input_ids", torch.full((setup.batch_size or 1, 1), _ordinary_token(setup)))
            kwargs["decoder_input_ids"] = _longer(start, added)
        else:
            args[:1] = [_longer(prompt, added) for prompt in args[:1]]
            names = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "token_type_ids")
            kwargs |= {name: _longer(kwargs[name], added) for name in names if kwargs.get(name) is not None}
        kwargs["max_new_tokens"] = _GENERATED_TOKENS
        if "min_new_tokens" in kwargs:
            kwargs["min_new_tokens"] = _GENERATED_TOKENS
        self.generate(Arguments(tuple(args), kwargs), counts_prefill=False)

    def _inputs(self) -> Arguments:
        """Makes the inputs at the setup's batch size. A tensor that is given twice stays one tensor."""
        given_rows = batch_size_of(self._setup.inputs)
        made = {}
        for tensor in tensors_in(tuple(self._setup.inputs)):
            rows = self._setup.batch_size if tensor.dim() and len(tensor) == given_rows else None
            made[id(tensor)] = self._executor.replace_input(tensor, rows)

        def replaced(value: object) -> object:
            is_written_to = type(value).__name__.endswith("Cache")
            return copy.deepcopy(value) if is_written_to else made.get(id(value), value)

        return mapped(replaced, self._setup.inputs, is_leaf)

    def _loss_of(self, output: object) -> torch.Tensor:
        if self._setup.loss:
            with _ResizedTargets(self._setup):
                loss: object = self._setup.loss(output)
        else:
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
            loss = next(tensors_in(output), None) if loss is None else loss
        if not is_tensor(loss) or not loss.requires_grad:
            raise ArgumentError(
                "The loss has no gradient. Check that some weights are not frozen, or give `loss=`, "
                "a function of the model's output."
            )
        return loss if loss.dim() == 0 else loss.sum()

    @contextlib.contextmanager
    def _autocast(self) -> Iterator[None]:
        dtype = self._setup.autocast
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            yield
        torch.clear_autocast_cache()  # torch does that only when the outermost autocast ends

    def _run_operator(self, operator: Any, args: Args, kwargs: Kwargs) -> object:
        self._set_real_gradients_aside(args)
        result = self._executor.run(operator, args, kwargs)
        if not operator.is_view:
            self._tracker.operator_ran(operator, args, kwargs, result)
            name = compat.schema_of(operator).name
            size = tracker.estimated_bytes(name, args, result, is_on_cpu=self._setup.device == "cpu")
            self._needs.append(self._tracker.bytes_alive() + size)
            if size and name not in tracker.CONVOLUTIONS:  # it can be many times the tensors, so it is in the peak
                workspace = self._setup.kernels.empty((size,), (1,), torch.uint8)
                self._tracker.operator_ran(torch.ops.aten.empty.memory_format, (), {}, workspace)
            elif name in tracker.CONVOLUTIONS:
                self._tracker.log.append((size, True))
        elif operator is torch.ops.aten.lift_fresh.default:
            self._tracker.operator_ran(operator, (), kwargs, result)
        return result

    def _set_real_gradients_aside(self, args: Args) -> None:
        """Guards the real weights that a closure or a loss reaches, which would otherwise get fake gradients."""
        for weight in tensors_among(args):
            is_real = type(weight) in (torch.Tensor, torch.nn.Parameter)
            if is_real and weight.requires_grad and weight.is_leaf and id(weight) not in self._real_gradients:
                self._real_gradients[id(weight)] = weight, weight.grad
                weight.grad = None

    def _restore_real_gradients(self) -> None:
        while self._real_gradients:
            weight, gradient = self._real_gradients.popitem()[1]
            weight.grad = gradient


class _ResizedTargets(torch.overrides.TorchFunctionMode):
    """Resizes the labels that a loss function holds for the given batch, so that they fit the batch being tried."""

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


class _StopGenerating(Exception):
    """A hook raises this to leave `generate` once it has made enough tokens."""


def _generation_setting(setup: Setup, name: str) -> Any:
    """Looks a setting up as `generate` does: among its arguments, and then in its config."""
    kwargs = setup.inputs.kwargs
    config = kwargs.get("generation_config") or setup.model.generation_config
    return getattr(config, name, None) if kwargs.get(name) is None else kwargs[name]


def _new_tokens(setup: Setup) -> int:
    if not (count := _generation_setting(setup, "max_new_tokens")):
        raise ArgumentError("The memory of generation depends on its length. Give `max_new_tokens` among the inputs.")
    return int(count)


def _ordinary_token(setup: Setup) -> int:
    """Finds a token that ends no sequence."""
    ends = setup.inputs.kwargs.get("eos_token_id", getattr(setup.model.generation_config, "eos_token_id", None))
    return next(token for token in itertools.count() if token not in (ends if isinstance(ends, list) else [ends]))


def _needs_every_token(setup: Setup) -> bool:
    """Tells whether there are beams, or outputs that are kept for each token. A longer prompt has neither."""
    has_beams = (_generation_setting(setup, "num_beams") or 1) > 1
    return has_beams or any(_generation_setting(setup, name) for name in _NEED_EVERY_TOKEN)


def _longer(tensor: torch.Tensor, added: int) -> torch.Tensor:
    return torch.cat([tensor, tensor[:, -1:].expand(-1, added, *tensor.shape[2:])], dim=1)
