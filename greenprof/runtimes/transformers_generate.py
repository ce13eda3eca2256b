"""Runs the `generate` method of a transformers model, and notes when each token comes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from greenprof import clocks
from greenprof.results.records.notes import warning
from greenprof.runtimes.protocol import ModelFacts, TokenTimes
from greenprof.runtimes.python_callable import PythonCallable
from greenprof.runtimes.torch_module import facts_of, in_eval_mode

if TYPE_CHECKING:
    import torch


class TransformersGenerate(PythonCallable):
    def __init__(self, model: Callable[..., object], inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        method, fixed = _unwrapped(model)
        self._owner: torch.nn.Module = method.__self__  # type: ignore[attr-defined]
        options = fixed | self.inputs.kwargs
        if "streamer" in options or options.get("num_beams") not in (None, 0, 1):
            text = "Times per token are missing, because they cannot be taken with beam search or your own streamer."
            self.notes.append(warning("token_times_missing", text))
        else:
            self.function = lambda *args, **kwargs: model(*args, **kwargs, streamer=_Streamer(self.token_times))

    @staticmethod
    def accepts(model: object) -> bool:
        method, _ = _unwrapped(model)
        owner = getattr(method, "__self__", None)
        return getattr(method, "__name__", "") == "generate" and hasattr(owner, "generation_config")

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return facts_of(self._owner, self.inputs)

    def borrowed(self) -> contextlib.AbstractContextManager[object]:
        return in_eval_mode(self._owner)

    def calling(self) -> contextlib.AbstractContextManager[object]:
        return sys.modules["torch"].inference_mode()


def _unwrapped(function: object) -> tuple[object, dict[str, object]]:
    """The function inside any `functools.partial`, and the keywords that those fix."""
    keywords: dict[str, object] = {}
    while isinstance(function, functools.partial):
        keywords = function.keywords | keywords
        function = function.func
    return function, keywords


class _Streamer:
    """`generate` hands a streamer the prompt, and then each token as it comes."""

    def __init__(self, calls: list[TokenTimes]) -> None:
        self._now = clocks.current.now
        self._times = [(self._now(), 0)]
        self._has_seen_prompt = False
        calls.append(self._times)

    def put(self, tokens: torch.Tensor) -> None:
        if self._has_seen_prompt:
            self._times.append((self._now(), tokens.numel()))
        self._has_seen_prompt = True

    def end(self) -> None:
        pass
