"""Layer times on a GPU, from CUDA events on a random sample of the calls.

An event costs the host about as much as launching a small layer does. So every call of a model gets events at its
edges, which makes the model's total exact, and only some get them at every layer. Calls are grouped by their kind,
which is known before the call, and by how long they took. Each group's exact time is shared out as its own samples
were, so a rare long call does not stand for many short ones. While the GPU is behind the host, events delay nothing,
and every call gets them.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.modules.call_tree import CallSite

_ALWAYS_SAMPLED = 8  # the first calls of each kind
_BUDGET = 0.01  # of a kind's time, for the events of its layers
_EVENT_COST_S = 1e-5  # assumed, to choose the rate; no figure depends on it
_SURE_BACKLOG_S = 2e-3
_LOWEST_RATE = 0.02
_MOST_UNEXPLAINED = 0.02  # of a kind's time in groups with too few samples, before every call is sampled again
_ENOUGH_SAMPLES = 8


@dataclass
class _Group:
    calls: int = 0
    samples: int = 0
    total_s: float = 0.0
    sampled_s: dict[CallSite, float] = field(default_factory=lambda: defaultdict(float))  # each over its chance
    models: frozenset[CallSite] = frozenset()

    @property
    def has_pattern(self) -> bool:
        return any(self.sampled_s.values())


@dataclass
class _Kind:
    calls: int = 0
    rate: float = 1.0
    events_per_call: int = 0
    groups: dict[int, _Group] = field(default_factory=lambda: defaultdict(_Group))  # by log2 of the time taken

    def choose_rate(self) -> None:
        groups = self.groups.values()
        total_s = sum(group.total_s for group in groups)
        thin = (group for group in groups if group.samples < min(group.calls, _ENOUGH_SAMPLES))
        if sum(group.total_s for group in thin) > _MOST_UNEXPLAINED * total_s:
            self.rate = 1.0
            return
        call_s = total_s / sum(group.calls for group in groups)
        self.rate = min(1.0, max(_LOWEST_RATE, _BUDGET * call_s / (self.events_per_call * _EVENT_COST_S)))


class CallEvents:
    """Whose work the GPU was given, from each mark to the next, during one outermost call or backward pass."""

    def __init__(self, timeline: GpuTimeline, kind: _Kind, weight: float) -> None:
        self.kind = kind
        self.weight = weight  # one over its chance of being sampled, or 0 if it was not
        self._timeline = timeline
        self._switches: list[tuple[Mark, CallSite | None]] = []

    def switch(self, owner: CallSite | None, mark: Mark | None = None) -> None:
        """Several threads may call this: autograd has one for each GPU."""
        self._switches.append((mark or self._timeline.mark(owner.gpu if owner else None), owner))

    def seconds(self) -> dict[CallSite, float]:
        """Call it once its marks have been read."""
        seconds: dict[CallSite, float] = defaultdict(float)
        reached = list(itertools.accumulate((mark.at for mark, _ in self._switches), max))
        for (_, owner), (start, end) in zip(self._switches, itertools.pairwise(reached), strict=False):
            if owner is not None:
                seconds[owner] += end - start
        self.kind.events_per_call = max(self.kind.events_per_call, len(self._switches))
        return seconds


class SampledTimes:
    """The self times of the forward passes, or of the backward passes."""

    def __init__(self, timeline: GpuTimeline, *, is_exact: bool) -> None:
        self.sampled_models: set[CallSite] = set()  # the outermost sites of which some calls were not sampled
        self._timeline, self._is_exact = timeline, is_exact
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self._model_s: dict[CallSite, float] = defaultdict(float)
        self._random = random.Random(0)  # the user's random state is not ours to advance

    def open(self, kind_of_call: Hashable) -> CallEvents:
        kind = self._kinds[kind_of_call]
        kind.calls += 1
        is_free = self._timeline.backlog_s() > kind.events_per_call * _EVENT_COST_S + _SURE_BACKLOG_S
        chance = 1.0 if self._is_exact or is_free or kind.calls <= _ALWAYS_SAMPLED else kind.rate
        return CallEvents(self._timeline, kind, 1 / chance if self._random.random() < chance else 0.0)

    def close(self, events: CallEvents, mark: Mark) -> None:
        events.switch(None, mark)
        self._timeline.then(functools.partial(self._add, events))

    def share_sampled(self) -> float:
        groups = [group for kind in self._kinds.values() for group in kind.groups.values()]
        return sum(group.samples for group in groups) / sum(group.calls for group in groups) if groups else 1.0

    def seconds(self, unsampled_s: dict[CallSite, float]) -> dict[CallSite, float]:
        """Each site's time. `unsampled_s` stands in for the sites that no sample holds."""
        seconds: dict[CallSite, float] = defaultdict(float)
        for kind in self._kinds.values():
            for size, group in kind.groups.items():
                pattern = (group if group.has_pattern else self._most_like(kind, size)).sampled_s
                scale = group.total_s / (sum(pattern.values()) or 1)
                for site, time_s in pattern.items():
                    seconds[site] += scale * time_s
        seconds = {
            site: time_s for site, time_s in unsampled_s.items() if site.outermost in self.sampled_models
        } | seconds
        estimated_s: dict[CallSite, float] = defaultdict(float)
        for site, time_s in seconds.items():
            estimated_s[site.outermost] += time_s
        return {
            site: time_s and time_s * self._model_s[site.outermost] / estimated_s[site.outermost]
            for site, time_s in seconds.items()
        }

    def share_unexplained(self) -> float:
        """Of the time, the part in groups that have no sample of their own."""
        groups = [group for kind in self._kinds.values() for group in kind.groups.values()]
        return sum(group.total_s for group in groups if not group.samples) / (sum(self._model_s.values()) or 1)

    def _most_like(self, kind: _Kind, size: int) -> _Group:
        """The sampled calls of the same models that took most nearly as long, of the same kind if there is a choice."""
        wanted = kind.groups[size]
        candidates = [
            (abs(other_size - size), other is not kind, group)
            for other in self._kinds.values()
            for other_size, group in other.groups.items()
            if group.has_pattern and group.models == wanted.models
        ]
        return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else wanted

    def _add(self, events: CallEvents) -> None:
        seconds = events.seconds()
        total_s = sum(seconds.values())
        group = events.kind.groups[math.frexp(total_s)[1]]
        group.calls += 1
        group.samples += bool(events.weight)
        group.total_s += total_s
        group.models |= {site.outermost for site in seconds}
        for site, time_s in seconds.items():
            self._model_s[site.outermost] += time_s
            if events.weight:
                group.sampled_s[site] += events.weight * time_s
            else:
                self.sampled_models.add(site.outermost)
        events.kind.choose_rate()
