"""Tells when a backward pass, an optimizer step or a wait for a DataLoader begins and ends."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

Announce = Callable[[str, int, Any], None]


def install(torch: Any, announce: Announce, undo: contextlib.ExitStack) -> None:
    """torch has hooks only for optimizers, so for the others its functions are wrapped."""
    loading = torch.utils.data.dataloader
    places = [
        (torch.autograd, "_engine_run_backward", "backward"),
        (loading._BaseDataLoaderIter, "__next__", "data"),
        (loading.DataLoader, "_get_iterator", "data"),
    ]
    for owner, name, phase in places:
        wrap(owner, name, functools.partial(_announcing, phase, announce, torch.compiler.is_compiling), undo)
    _watch_optimizers(torch, announce, undo)


def wrap(owner: Any, name: str, decorate: Callable[[Any], Any], undo: contextlib.ExitStack) -> None:
    if original := vars(owner).get(name):
        setattr(owner, name, wrapper := decorate(original))
        undo.callback(_put_back, owner, name, wrapper, original)


def _announcing(phase: str, announce: Announce, is_compiling: Callable[[], bool], function: Any) -> Any:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling():
            return function(*args, **kwargs)
        announce(phase, 1, args[0] if args else None)
        try:
            return function(*args, **kwargs)
        finally:
            announce(phase, -1, None)

    return wrapper


def _put_back(owner: Any, name: str, wrapper: Any, original: Any) -> None:
    if vars(owner).get(name) is wrapper:  # somebody may have wrapped ours in turn
        setattr(owner, name, original)


def _watch_optimizers(torch: Any, announce: Announce, undo: contextlib.ExitStack) -> None:
    home = sys.modules["torch.optim.optimizer"]

    def hook(step: int, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            announce("optimizer", step, None)

    undo.enter_context(home.register_optimizer_step_pre_hook(functools.partial(hook, 1)))
    undo.enter_context(home.register_optimizer_step_post_hook(functools.partial(hook, -1)))
