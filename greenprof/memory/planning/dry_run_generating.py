"""Rehearses `generate`. Its peak is in the prefill or at the last token, so the tokens between them are left out."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from greenprof.errors import ArgumentError
from greenprof.memory.planning.setup import Setup
from greenprof.torch_utils.example_inputs import Arguments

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
