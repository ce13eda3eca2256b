"""Holds all that greenprof assumes about transformers: its `generate`, its KV caches and gradient checkpointing.

`generate` itself is not wrapped, because a bound method that was taken before the profile would pass that by. It asks
its stopping criteria once for each token, and its local variables then hold the sequences and the KV cache.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from greenprof._util.patching import Function, LibraryHooks, Wrappers, hide_this_frame
from greenprof._util.stacks import locals_of, outward_from
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor

if TYPE_CHECKING:
    from torch import UntypedStorage
    from torch.nn import Module


_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_DEEPEST = 5  # levels of a cache
_HOLD_NOTHING = frozenset([bool, int, str, type(None)])
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing")


class Token:
    """One round of `generate`, which makes a token for each sequence that has not ended. Do not keep it."""

    def __init__(self, frame: FrameType, input_ids: Any, length_before: int | None) -> None:
        self._variables = locals_of(frame)
        self.batch_size, self.length = map(int, input_ids.shape[:2])
        # With an assistant, one round may accept several tokens. Beam search has no count of unfinished sequences.
        each = self.length - (length_before or _prompt_length(frame) or self.length - 1)
        sequences = self._variables.get("unfinished_sequences", self._variables.get("batch_size", len(input_ids)))
        self.counts = sequences if each <= 1 else sequences * each
        self.is_a_draft = self._variables.get("candidate_input_ids") is input_ids

    def cache_bytes(self) -> int | None:
        """Gives the size of the KV cache, or None where this model keeps its state in a place that is not known."""
        options = self._variables.get("model_kwargs") or {}
        cache = cache_in(options)
        if cache is None or options.get("use_cache") is False:
            return 0 if options.get("use_cache") is False else None
        return sum(storage.nbytes() for storage in cache_storages(cache)) or None


class TokenCount:
    """Sums `Token.counts` on their own device, because reading each would make the host wait for a GPU."""

    def __init__(self) -> None:
        self._settled = 0
        self._running: Any = 0

    def add(self, token: Token) -> None:
        self._running = self._running + token.counts

    def total(self) -> int:
        """Gives the tokens so far. Call it between two generations, whose batches may differ."""
        running, self._running = self._running, 0
        self._settled += sum(running.tolist()) if is_tensor(running) else running
        return self._settled


class GenerationListener(Protocol):
    """A subscriber to `GENERATION`, which is told when `generate` begins and when each round of tokens comes."""

    def generation_begins(self) -> None: ...
    def token_came(self, token: Token) -> None: ...
    def failed(self, error: Exception) -> None: ...


class _Latest(threading.local):
    """The generation that this thread is in, or was in last."""

    length: int | None = None
    frame_id: int | None = None  # of the `generate` that began it, until its first token


_latest = _Latest()


def _wrappers(utils: ModuleType) -> Wrappers:
    return [
        (utils.GenerationMixin, "_prepare_generation_config", _announcing_start),
        (utils.StoppingCriteriaList, "__call__", _announcing_token),
    ]


GENERATION: LibraryHooks[GenerationListener] = LibraryHooks("transformers.generation.utils", _wrappers)


def _timing_compiled_calls(original: Function, is_active: Callable[[], bool]) -> Function:
    """Wraps the method that gives `generate` its compiled `__call__`, which no wrapper of ours is round."""

    def get_compiled_call(self: object, *args: object, **kwargs: object) -> object:
        compiled = original(self, *args, **kwargs)
        return _as_a_module(type(self).__name__)(compiled) if is_active() else compiled

    return get_compiled_call


@functools.cache
def _as_a_module(model_name: str) -> type:
    """Makes a class of module that only calls a function, so that the call is traced as that of a model."""

    def __init__(self: Any, function: Function) -> None:
        sys.modules["torch"].nn.Module.__init__(self)
        self.forward = function

    return type(f"{model_name} (compiled)", (sys.modules["torch"].nn.Module,), {"__init__": __init__})


COMPILED_CALLS: LibraryHooks[GenerationListener] = LibraryHooks(
    "transformers.modeling_utils", lambda utils: [(utils.PreTrainedModel, "get_compiled_call", _timing_compiled_calls)]
)


def _announcing_start(original: Function, is_active: Callable[[], bool]) -> Function:
    """Wraps the method that `generate` calls first."""
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def prepare(*args: object, **kwargs: object) -> object:
        if not is_compiling() and is_active():
            _announce_start(sys._getframe(1))
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    compat.hide_from_dynamo(prepare)
    compat.hide_from_dynamo(_announce_start, with_callees=True)
    return prepare


def _announcing_token(original: Function, is_active: Callable[[], bool]) -> Function:
    """Wraps the stopping criteria, which `generate` asks after each round of tokens."""
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def __call__(self: object, input_ids: object, *args: object, **kwargs: object) -> object:
        try:
            is_done = original(self, input_ids, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        if not is_compiling() and is_active():
            _announce_token(sys._getframe(1), input_ids)
        return is_done

    compat.hide_from_dynamo(__call__)
    compat.hide_from_dynamo(_announce_token, with_callees=True)
    return __call__


def _announce_start(frame: FrameType) -> None:
    callers = outward_from(frame)[1:]
    if frame.f_code.co_name != "generate" or _is_an_assistants(callers):
        return
    # A model's own `generate`, such as Whisper's, does some work and then calls the usual one.
    if any(id(caller) == _latest.frame_id and caller.f_code.co_name == "generate" for caller in callers):
        return
    _latest.length, _latest.frame_id = None, id(frame)
    for listener in GENERATION.listeners:
        try:
            listener.generation_begins()
        except Exception as error:
            listener.failed(error)


def _announce_token(frame: FrameType, input_ids: object) -> None:
    callers = outward_from(frame)[1:]
    if _is_an_assistants(callers) or not any(caller.f_code.co_name == "generate" for caller in (frame, *callers)):
        return
    token = None
    for listener in GENERATION.listeners:
        try:
            token = token or Token(frame, input_ids, _latest.length)
            if not token.is_a_draft:
                _latest.length, _latest.frame_id = token.length, None
                listener.token_came(token)
        except Exception as error:
            listener.failed(error)


def _is_an_assistants(callers: list[FrameType]) -> bool:
    """Says whether this `generate` only drafts tokens for another, as in speculative decoding."""
    return any(caller.f_code.co_name == "_assisted_decoding" for caller in callers)


def _prompt_length(frame: FrameType) -> int | None:
    """Gives the prompt's length in assisted decoding, whose first round may accept several tokens."""
    prompt = locals_of(frame.f_back).get("input_ids") if frame.f_back else None
    return int(prompt.shape[1]) if is_tensor(prompt) and frame.f_code.co_name == "_assisted_decoding" else None


def cache_in(values: object) -> object:
    """Finds the KV cache among a model's keyword arguments or outputs."""
    if not isinstance(values, Mapping):
        return None
    return next((values[name] for name in _CACHE_NAMES if name in values and values[name] is not None), None)


def cache_storages(cache: object) -> list[UntypedStorage]:
    """Lists the storages in a KV cache, each once."""
    tensor_type, found = sys.modules["torch"].Tensor, {}
    level: list[Any] = [cache]
    for _ in range(_DEEPEST + 1):  # each version lays its caches out differently, so all their parts are searched
        inside: list[object] = []
        for value in level:
            if (kind := type(value)) in _HOLD_NOTHING:
                continue
            if issubclass(kind, tensor_type):
                if value.dim() > 1:  # the rest are counters
                    storage = value.untyped_storage()
                    found[id(storage)] = storage
            elif issubclass(kind, (tuple, list, dict)):
                inside += value.values() if issubclass(kind, dict) else value
            elif kind.__name__.endswith(("Cache", "Layer")):
                inside += vars(value).values()
        level = inside
    return list(found.values())


def switch_of(model: Module) -> str | None:
    """Gives the name of the method that turns on a model's gradient checkpointing, if it offers one."""
    is_offered = getattr(model, "supports_gradient_checkpointing", True)
    return next((name for name in _SWITCHES if is_offered and hasattr(model, name)), None)


def is_on(modules: Iterable[Module]) -> bool:
    """Says whether any of these modules has gradient checkpointing on."""
    return any(vars(module).get("gradient_checkpointing") for module in modules)
