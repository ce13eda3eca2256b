"""What both trainers' callbacks share: their base class, and the profile whose figures they log."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import statistics
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from greenprof._util import clocks
from greenprof._util.arguments import check_name
from greenprof._util.clocks import Clock
from greenprof.errors import ArgumentError, describe, suggestion
from greenprof.profiling.instruments import ProfileOptions
from greenprof.profiling.recording import Autosave, Recording
from greenprof.profiling.window import Progress
from greenprof.results.metrics import Numbers, known_numbers
from greenprof.results.records.usage import GpuRow, TimelinePoint, Usage
from greenprof.results.result import is_finished
from greenprof.results.run import Run

CHECKPOINT_KEY = "greenprof"  # under which a trainer's checkpoint keeps the totals so far


_PREFIX = "greenprof/"
# What goes on from a checkpoint. Rates and means are those of the present run.
_SUMS = ("wall_s", "energy_j", "process_energy_j", "carbon_g", "cost", "energy_estimate_j", "carbon_estimate_g")
_PEAKS = ("peak_rss_bytes", "peak_allocated_bytes", "peak_tensor_bytes")
_TOTALS = (*_SUMS, "step_s", "items_per_s", "mfu", "energy_per_item_j", "peak_rss_bytes", "peak_tensor_bytes")
# Until the sensors have answered one sample, a CPU that they cover looks like one that needs an estimate.
_SAMPLES_BEFORE_ESTIMATE = 2

# Not `warnings`, which a filter can turn into an exception.
_logger = logging.getLogger("greenprof")


class ProfilingCallback:
    """The base of both callbacks. An instance also derives from its framework's class, which is imported only then."""

    _declared_class: type[ProfilingCallback]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        declared = vars(cls).get("_declared_class", cls)
        return object.__new__(_with_bases(declared, cls._framework_classes()))

    def __init__(self, name: str | None = None, **options: Any) -> None:
        check_name(name)
        self._name, self._options = name, _checked_options(options)
        self._profile: TrainingProfile | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles by the declared class, since the class that `__new__` made cannot be found by its name."""
        return _blank, (self._declared_class,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """Gives a copy the settings, and no run."""
        return vars(self) | {"_profile": None}

    @property
    def run(self) -> Run | None:
        """The profile of the latest training. It is None until that has ended."""
        return self._profile.run if self._profile else None

    @staticmethod
    def _framework_classes() -> tuple[type, ...]:
        raise NotImplementedError

    def _start_profile(self, earlier: object, *, is_first_rank: bool) -> TrainingProfile:
        """Starts a new profile. `earlier` is what a resumed checkpoint holds under `CHECKPOINT_KEY`."""
        if self._profile:  # it is still open only if nothing told us that the last training had stopped
            self._profile.finish(KeyboardInterrupt("Training began again before it had ended"))
        # The ranks would overwrite each other's file.
        options = self._options if is_first_rank else dataclasses.replace(self._options, autosave=None)
        self._profile = TrainingProfile(earlier)
        self._profile.start(self._name, options)
        return self._profile


@functools.cache
def _with_bases(declared: type, framework_classes: tuple[type, ...]) -> Any:
    """Makes a subclass of `declared`, under the same name, that also derives from the framework's classes."""
    names = {"__module__": declared.__module__, "__qualname__": declared.__qualname__, "__doc__": declared.__doc__}
    missing = [base for base in framework_classes if not issubclass(declared, base)]
    return type(declared.__name__, (declared, *missing), names | {"_declared_class": declared})


def _blank(declared: type[ProfilingCallback]) -> ProfilingCallback:
    return declared.__new__(declared)


def _checked_options(given: dict[str, Any]) -> ProfileOptions:
    """Checks the options of `profile()` now, because nothing of ours may raise once training has begun."""
    known = [field.name for field in dataclasses.fields(ProfileOptions)]
    for name in given:
        if name not in known:
            raise ArgumentError(f"There is no option {name!r}. {suggestion(name, known)}")
    options = ProfileOptions(**given)
    if options.autosave is not None:
        Autosave(options.autosave)  # this checks its folder
    return options


class TrainingProfile:
    """The profile of one training run, which gives the figures to log. It holds no model.

    No method raises an `Exception`: a failure costs its figures, and training goes on. `earlier` is what
    `totals_to_carry` gave for the checkpoint that this run resumes from.
    """

    def __init__(self, earlier: object = None) -> None:
        self._earlier = _resumable(earlier if isinstance(earlier, Mapping) else {})
        self.run: Run | None = None
        self.steps = StepTimer(clocks.current)
        self._samples = _LiveSamples()
        self._recording: Recording | None = None
        self._usage: Usage | None = None
        self._samples_in_usage = 0
        self._failed_actions: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._recording is not None

    def start(self, name: str | None, options: ProfileOptions) -> None:
        with self.contained("Starting the profile"):
            self._recording = Recording(name, options)
            try:
                self._recording.start(on_progress=self._samples.add)
            except BaseException as error:
                self.finish(error)
                raise
        self.steps.skip_time()

    def figures_so_far(self) -> Numbers:
        """Gives what to log now, and begins a new interval for the step time and the power."""
        with self.contained("Reading the profile"):
            if usage := self._recent_usage():
                means = {"step_s": self.steps.take_mean_s(), "power_w": self._samples.take_power_w()}
                peak = {"peak_rss_bytes": usage.memory.peak_bytes if usage.memory else None}
                figures = means | self._memory_now(usage.timeline) | peak
                figures |= self._energy_so_far(usage, self._samples_in_usage)
                return _prefixed(self._with_earlier(figures))
        return {}

    def totals_to_carry(self) -> Numbers:
        """Gives the totals so far, for a checkpoint to keep."""
        figures: dict[str, float | None] = {}
        with self.contained("Reading the profile"):
            if self.run:
                figures = self._totals(self.run)
            elif self._recording and (usage := self._recording.usage_so_far()):
                figures = self._energy_so_far(usage, self._samples.count) | {
                    "wall_s": usage.wall_s,
                    "process_energy_j": usage.energy.process_j,
                    "peak_rss_bytes": usage.memory.peak_bytes if usage.memory else None,
                    "peak_allocated_bytes": _fullest_gpus_peak(usage.gpus),
                }
        return self._earlier | _resumable(self._with_earlier(figures))

    def finish(self, error: BaseException | None = None) -> Numbers:
        """Closes the profile, and gives the figures of the whole run. Later calls give none."""
        if (recording := self._recording) is None:
            return {}
        with self.contained("Finishing the profile"):
            try:
                recording.finish(error)
            except KeyboardInterrupt as interrupt:  # it may have come while a GPU was being waited for
                recording.finish(interrupt)
                raise
            finally:
                self._recording = self._usage = None
                self.run = recording.run if is_finished(recording.run) else None
            if self.run:
                return _prefixed(self._with_earlier(self._totals(self.run)))
        return {}

    @contextlib.contextmanager
    def contained(self, action: str) -> Iterator[None]:
        """Turns an exception in the block into one logged warning."""
        try:
            yield
        except Exception as error:
            if action not in self._failed_actions:  # it would fail again at every log
                self._failed_actions.add(action)
                _logger.warning("%s failed, so greenprof's figures may be missing (%s).", action, describe(error))

    def _with_earlier(self, figures: Mapping[str, object]) -> Numbers:
        """Adds the checkpoint's totals to the figures. A figure that this run does not know stays unknown."""
        known = known_numbers(figures)
        for tag in known.keys() & self._earlier.keys():
            both = known[tag], self._earlier[tag]
            known[tag] = sum(both) if tag in _SUMS else max(both)
        return known

    def _recent_usage(self) -> Usage | None:
        """Gives the usage as of the last sample. Caching it keeps logging at every step of a quick model cheap."""
        count = self._samples.count
        if self._recording and (self._usage is None or count > self._samples_in_usage):
            self._usage, self._samples_in_usage = self._recording.usage_so_far(), count
        return self._usage

    def _memory_now(self, timeline: Sequence[TimelinePoint]) -> dict[str, float | None]:
        if (sample := self._samples.latest) is None:
            return {"rss_bytes": timeline[-1].rss_bytes if timeline else None}
        fullest_gpu_bytes = max((used_bytes for used_bytes, _ in sample.gpus.values()), default=None)
        return {"rss_bytes": sample.rss_bytes, "gpu_memory_bytes": fullest_gpu_bytes}

    def _energy_so_far(self, usage: Usage, samples: int) -> dict[str, float | None]:
        energy_j, estimate, grid = usage.energy.energy_j, usage.energy.estimate, usage.energy.grid
        figures: dict[str, float | None] = {}
        if energy_j:
            figures["energy_j"] = energy_j
            figures["carbon_g"] = grid.carbon_g(energy_j) if grid else None
            figures["cost"] = grid.cost(energy_j) if grid else None
        if estimate and samples >= _SAMPLES_BEFORE_ESTIMATE:
            figures["energy_estimate_j"] = estimate.energy_j.value
            figures["carbon_estimate_g"] = grid.carbon_g(estimate.energy_j.value) if grid else None
        return figures

    def _totals(self, run: Run) -> dict[str, float | None]:
        totals = {tag: getattr(run, tag) for tag in _TOTALS} | self._memory_now(run.records.timeline)
        if self.steps.was_paused_between_steps:  # the run cannot tell a frequent checkpoint from part of a step
            totals["step_s"] = self.steps.median_s()
        elif run.step_s is None:  # without layers, the run has not seen the steps
            totals["step_s"] = self.steps.take_mean_s()
        if run.energy_j:
            totals["power_w"] = run.energy_j / run.wall_s
        totals["peak_allocated_bytes"] = _fullest_gpus_peak(run.records.gpus)
        return totals


def _fullest_gpus_peak(gpus: Sequence[GpuRow]) -> int | None:
    return max((gpu.peak_allocated_bytes for gpu in gpus if gpu.peak_allocated_bytes), default=None)


def _resumable(figures: Mapping[str, object]) -> Numbers:
    return {tag: value for tag, value in known_numbers(figures).items() if tag in _SUMS + _PEAKS}


def _prefixed(figures: Mapping[str, object]) -> Numbers:
    return {_PREFIX + tag: value for tag, value in known_numbers(figures).items()}


class StepTimer:
    """Times the steps between two logs, without evaluation and saving. It never waits for a GPU."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._counted_until = clock.now()
        self._seconds, self._steps = 0.0, 0
        self._this_step_s, self._latest_steps_s = 0.0, deque[float](maxlen=1000)
        self._has_just_paused = False
        self.was_paused_between_steps = False

    def count_time(self) -> None:
        """Counts the time since the last call as training."""
        now = self._clock.now()
        self._seconds += now - self._counted_until
        self._this_step_s += now - self._counted_until
        self._counted_until = now

    def skip_time(self) -> None:
        """Leaves out the time since the last call, which went into something else, such as evaluation."""
        self._counted_until, self._has_just_paused = self._clock.now(), False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the time in this block. The time before it may still be counted."""
        uncounted_s = self._clock.now() - self._counted_until
        try:
            yield
        finally:
            self._counted_until, self._has_just_paused = self._clock.now() - uncounted_s, True

    def end_step(self) -> None:
        self.count_time()
        self._steps += 1
        self._latest_steps_s.append(self._this_step_s)
        self._this_step_s = 0.0
        self.was_paused_between_steps |= self._has_just_paused

    def median_s(self) -> float:
        return statistics.median(self._latest_steps_s)

    def take_mean_s(self) -> float | None:
        """Gives the mean time of a step, and begins a new interval."""
        if not self._steps:
            return None
        mean_s = self._seconds / self._steps
        self._seconds, self._steps = 0.0, 0
        return mean_s


class _LiveSamples:
    """Keeps the latest sample, and the mean power since the last log. The sampling thread calls `add`."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: Progress | None = None
        self._lock = threading.Lock()
        self._joules = self._seconds = self._power_known_until_s = 0.0
        self._power_w: float | None = None
        self._count_when_taken = 0

    def add(self, sample: Progress) -> None:
        with self._lock:
            self.latest = sample
            self.count += 1
            if sample.power_w is not None:  # a slow sensor skips samples, and then gives the mean over them
                seconds = sample.elapsed_s - self._power_known_until_s
                self._joules += sample.power_w * seconds
                self._seconds += seconds
                self._power_known_until_s = sample.elapsed_s

    def take_power_w(self) -> float | None:
        """Gives the mean power, and begins a new interval. Logs between two samples get the same figure."""
        with self._lock:
            if self.count > self._count_when_taken:
                self._power_w = self._joules / self._seconds if self._joules else None
                self._joules = self._seconds = 0.0
                self._count_when_taken = self.count
            return self._power_w
