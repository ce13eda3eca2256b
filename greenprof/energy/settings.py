"""`configure()` takes what users know of their grid and their CPU."""

import dataclasses
from typing import Any, NamedTuple

from greenprof._util.arguments import check_not_negative, check_positive
from greenprof.energy import carbon
from greenprof.errors import ArgumentError

_UNSET: Any = object()  # the default of a setting that the caller leaves as it is


class CpuWatts(NamedTuple):
    """The power of all this machine's CPUs together, at rest and at full load."""

    idle_w: float | None
    full_w: float


_cpu_watts: CpuWatts | None = None


def configure(
    *,
    country: str | None = _UNSET,
    intensity: float | None = _UNSET,
    pue: float | None = _UNSET,
    price: float | None = _UNSET,
    cpu_watts: float | tuple[float, float] | None = _UNSET,
) -> dict[str, Any]:
    """Describes where later measurements run, and gives the settings in force.

    What you leave out stays, and `None` removes a setting. The environment variables `GREENPROF_COUNTRY`,
    `GREENPROF_INTENSITY`, `GREENPROF_PUE`, `GREENPROF_PRICE` and `GREENPROF_CPU_WATTS` (`125`, or `20,125`) give the
    defaults.

    country: an ISO code or an English name, for its grid's carbon intensity.
    intensity: grams of CO2e per kWh, in place of a country's.
    pue: the data centre's power over that of its computers. By default it is 1.
    price: the price of a kWh, in any currency.
    cpu_watts: for the estimate, what all the machine's CPUs draw at full load, or a pair of watts at rest and at full
        load. Measured watts are better than a data sheet's.

    >>> settings = gp.configure(country="DE", pue=1.2, price=0.30)
    """
    global _cpu_watts
    watts = _cpu_watts if cpu_watts is _UNSET else None if cpu_watts is None else _checked(cpu_watts)
    arguments: dict[str, Any] = carbon.Settings(country, intensity, pue, price)._asdict()
    carbon.configure({name: value for name, value in arguments.items() if value is not _UNSET})
    _cpu_watts = watts
    return _in_force()


def _in_force() -> dict[str, Any]:
    settings = dataclasses.asdict(carbon.current())
    if watts := cpu_watts():
        settings["cpu_watts"] = watts.full_w if watts.idle_w is None else tuple(watts)
    return settings


def cpu_watts() -> CpuWatts | None:
    """Gives the watts that the user has given, if any. `configure` wins over the environment."""
    return _cpu_watts or carbon.from_environment("cpu_watts", _parsed)


def _parsed(text: str) -> CpuWatts:
    return _checked([float(number) for number in text.split(",")] if "," in text else float(text))


def _checked(watts: Any) -> CpuWatts:
    if not isinstance(watts, tuple | list):
        check_positive("cpu_watts", watts)
        return CpuWatts(None, float(watts))
    if len(watts) != 2:
        raise ArgumentError(f"cpu_watts must be one number, or two (at rest and at full load), not {watts!r:.40}.")
    idle_w, full_w = watts
    check_not_negative("cpu_watts", idle_w)
    check_positive("cpu_watts", full_w)
    if idle_w > full_w:
        raise ArgumentError(f"In cpu_watts, the watts at rest come first and are the smaller, unlike {watts!r:.40}.")
    return CpuWatts(float(idle_w), float(full_w))
