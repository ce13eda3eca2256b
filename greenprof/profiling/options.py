"""The options of a profile."""

from dataclasses import dataclass
from typing import Literal

from greenprof._util.arguments import check_flag, check_idle, check_positive
from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError


@dataclass(frozen=True)
class ProfileOptions:
    layers: bool | Literal["exact"] = True
    energy: bool = True
    estimate: bool = True
    items: float | None = None
    ops: bool = False
    idle: bool = False
    roofline: bool = False
    memory: bool = False
    autosave: PathLike | None = None

    def __post_init__(self) -> None:
        check_flag("layers", self.layers, also=("exact",))
        for name in ("ops", "energy", "estimate", "roofline", "memory"):
            check_flag(name, getattr(self, name))
        check_idle(self.idle, self.energy)
        for name in ("roofline", "memory"):
            if getattr(self, name) and not self.layers:
                raise ArgumentError(f"{name}=True follows the calls of models, so layers cannot be False.")
        if self.items is not None:
            check_positive("items", self.items)
        if self.autosave is not None:
            as_path(self.autosave)
