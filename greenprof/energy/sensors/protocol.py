"""What an energy sensor tells the meter. A sensor only reads; the meter does all the arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from greenprof.errors import describe

# A machine holds all the other parts, except an extra one.
Part = Literal["cpu", "memory", "gpu", "other", "machine", "extra"]
DomainKey = tuple[str, str, object]


class ReadError(Exception):
    """A reading failed for a known reason, maybe with a known fix."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.fix = reason, fix


def checked_reading(read: Callable[[], float]) -> float | ReadError:
    """Gives a reading, or why there is none. The error was never raised, so it holds no frames alive."""
    try:
        value = float(read())
    except ReadError as error:
        return ReadError(error.reason, error.fix)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a user's meter may raise anything, and call sys.exit too
        return ReadError(f"A reading failed ({describe(error)}).")
    return value if math.isfinite(value) and value >= 0 else ReadError(f"The sensor returned nonsense ({value}).")


@dataclass(frozen=True)
class Domain:
    """One part of the machine whose energy can be read, or the reason why it cannot."""

    sensor: str
    name: str
    part: Part
    scope: str
    joules: Callable[[], float] | None = None  # a running counter
    watts: Callable[[], float] | None = None  # the fallback, and the check on a counter that stands still
    period_s: float = 0.1  # how often the reading is expected to change, until that has been learned
    is_period_certain: bool = False  # then a short window need not show the counter ticking more than once
    wrap_j: float | None = None
    max_w: float = 5000.0  # more than this is a reset or nonsense, not power
    overlap: str | None = None  # set where adding this domain to the total would count energy twice
    may_mirror: str | None = None  # domains that share this key may be views of one counter
    may_be_an_apu: bool = False  # a GPU of which it is unknown whether the CPU package includes it
    read_with: str | None = None  # domains that share this key come from one reading, and are read in turn
    may_rest: bool = False  # a part that powers down, so that a counter standing still is no fault
    remark: str | None = None
    problem: ReadError | None = None
    source: object = None  # tells apart devices that have had one name

    @property
    def key(self) -> DomainKey:
        """The key under which what has been learned about a counter is kept."""
        return self.sensor, self.name, self.source


class Sensor(Protocol):
    """One vendor's way of reading energy. To add one, write a file beside this and list it in `registry`."""

    name: str

    def domains(self) -> list[Domain]:
        """Lists what can be read, at the start of each measurement. It is empty without such hardware."""
