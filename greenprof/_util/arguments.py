"""Checks the options of the public functions, and raises an `ArgumentError` that names the option."""

import math
import numbers

from greenprof.errors import ArgumentError


def check_flag(name: str, value: object, *, also: tuple[str, ...] = ()) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value in also):
        choices = ", ".join(map(repr, (*also, True)))
        raise ArgumentError(f"{name} must be {choices} or False, not {value!r:.80}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name} must be a number above zero, not {value!r:.80}.")


def check_not_negative(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a number that is zero or greater, not {value!r:.80}.")


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"A name must be text, not {name!r:.80}.")


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")


def check_idle(idle: object, energy: bool) -> None:
    check_flag("idle", idle)
    if idle and not energy:
        raise ArgumentError("idle=True needs the energy sensors, so it cannot be combined with energy=False.")
