"""The options of a benchmark, checked before any work is done."""

import dataclasses

from greenprof._util.arguments import check_count, check_flag, check_idle, check_positive
from greenprof.errors import ArgumentError


@dataclasses.dataclass
class BenchmarkOptions:
    """The arguments of `benchmark()`, and the `threads` and `concurrency` that only a sweep sets."""

    items: float = 1
    warmup: int | None = None
    iterations: int | None = None
    seconds: float | None = None
    device: str | None = None
    layers: bool = True
    energy: bool = True
    estimate: bool = True
    roofline: bool = False
    layer_energy: bool | float = False
    idle: bool = False
    threads: int | None = None
    concurrency: int = 1

    def __post_init__(self) -> None:
        check_positive("items", self.items)
        self.items = float(self.items)
        for name in ("layers", "energy", "estimate", "roofline"):
            check_flag(name, getattr(self, name))
        check_idle(self.idle, self.energy)
        if not isinstance(self.layer_energy, bool):
            check_positive("layer_energy, if not True or False,", self.layer_energy)
        if self.layer_energy and not self.energy:
            raise ArgumentError("layer_energy needs the energy sensors, so it cannot be combined with energy=False.")
        if (self.roofline or self.layer_energy) and not self.layers:
            raise ArgumentError("roofline and layer_energy need the layer table, so layers cannot be False.")
        if self.warmup is not None:
            check_count("warmup", self.warmup, least=0)
            self.warmup = int(self.warmup)  # JSON cannot hold a NumPy integer
        if self.iterations is not None:
            check_count("iterations", self.iterations)
            self.iterations = int(self.iterations)
        if self.seconds is not None:
            check_positive("seconds", self.seconds)
            self.seconds = float(self.seconds)
        if self.device is not None and not isinstance(self.device, str):
            if not hasattr(self.device, "type"):
                raise ArgumentError(f'device must be text, such as "cuda", not {self.device!r:.80}.')
            self.device = str(self.device)

    def with_rounds_for(self, candidates: int) -> "BenchmarkOptions":
        """Gives the options for this many candidates together, with enough rounds for an interval."""
        iterations = self.iterations and max(self.iterations, 12)
        return dataclasses.replace(self, iterations=iterations, seconds=self.seconds and self.seconds * candidates)
