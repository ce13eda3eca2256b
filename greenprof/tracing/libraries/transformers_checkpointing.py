"""Gradient checkpointing, as transformers' models and their like offer it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module

_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing")


def switch_of(model: Module) -> str | None:
    """The name of the method that turns it on."""
    is_offered = getattr(model, "supports_gradient_checkpointing", True)
    return next((name for name in _SWITCHES if is_offered and hasattr(model, name)), None)


def is_on(modules: Iterable[Module]) -> bool:
    return any(vars(module).get("gradient_checkpointing") for module in modules)
