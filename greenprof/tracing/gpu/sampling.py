"""Times layers on a GPU, with CUDA events on a random sample of the calls.

An event costs the host about as much as launching a small layer does. So every call of a model gets events at its
edges, which makes the model's total exact, and only some get them at every layer. Calls are grouped by their kind,
which is known before the call, and by how long they took. Each group's exact time is shared out as its own samples
were, so a rare long call does not stand for many short ones. While the GPU is behind the host, events delay nothing,
and every call gets them. Otherwise their measured cost has a budget, and a call that uses it up goes on without them.
The GPU then keeps up with the host, so the host's times of the layers are the right ones to share its time out by.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from greenprof.results.records.notes import Note, info, warning
from greenprof.results.units import quantity
from greenprof.system import peaks
from greenprof.torch_utils import compat, devices
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.module_tree import ModuleInfo

if TYPE_CHECKING:
    from torch.nn import Module

_ALWAYS_SAMPLED = 8  # the first calls of each kind
_BUDGET = 0.0125  # of the time, for the delay that the events at layers cause
_ALLOWANCE_S = 1e-3  # beyond that, so that the first call of a small model is sampled
_CHECK_EVERY = 8  # events
_HOST_BOUND = 0.25  # a call whose work ends later than the host's part by less than this share of it
_SURE_BACKLOG_S = 2e-3
_MOST_UNEXPLAINED = 0.02  # of a kind's time in groups with too few samples, before every call is sampled again
_ENOUGH_SAMPLES = 8
_CALLS_WITH_MEMORY = 2  # of each kind, since asking the allocator is too slow for every call
_FULLER = 1.02  # a backward pass that begins this much fuller than any before it may set a new peak
_MOST_RECENT_KINDS = 16
_NOTABLE_SHARE = 0.03  # of the time in calls that are unlike any sample, above which a note warns


class GpuLayers:
    """Does the part of layer tracing that only calls on a CUDA device need: their times and their memory."""

    def __init__(self, timeline: GpuTimeline, *, is_exact: bool) -> None:
        self._timeline, budget = timeline, None if is_exact else _Budget(timeline)
        self.forward, self.backward = (
            SampledTimes(timeline, budget, has_host_times=True),
            SampledTimes(timeline, budget),
        )
        self._recent_kinds: set[Hashable] = set()  # of the calls since the last backward pass
        self._has_gpu_weights: dict[ModuleInfo, bool] = {}
        self._allocated_before: dict[CallSite, int] = {}
        self._fullest_backward_bytes = 0
        self._steps_watched: Counter[int] = Counter()  # by the optimizer's `id`

    def runs_on_gpu(self, module: Module, member: ModuleInfo, inputs: Sequence[object]) -> bool:
        if not devices.can_record_events():
            return False
        if _first_gpu([*inputs, next(module.parameters(), None)]) is not None:
            return True
        if member not in self._has_gpu_weights:  # its first layers may be on the CPU and later ones not
            tensors = itertools.chain(module.parameters(), module.buffers())
            self._has_gpu_weights[member] = _first_gpu(tensors) is not None
        return self._has_gpu_weights[member]

    def open_forward(self, site: CallSite, module: Module, inputs: Sequence[object], records_graph: bool) -> CallEvents:
        """Starts timing a model's call, whose kind follows from its mode and the rough sizes of its inputs."""
        kind = (site, module.training, records_graph, *map(_kind_of_input, inputs))
        if records_graph and len(self._recent_kinds) < _MOST_RECENT_KINDS:
            self._recent_kinds.add(kind)
        return self.forward.open(kind)

    def open_backward(self, models: Iterable[CallSite]) -> CallEvents:
        """Starts timing a backward pass, whose kind follows from the calls since the last one."""
        kinds, self._recent_kinds = self._recent_kinds, set()
        return self.backward.open(frozenset([*kinds, *models]))

    def enter(
        self, events: CallEvents, site: CallSite, module: Module, inputs: Sequence[object], mark: Mark | None
    ) -> None:
        """Notes that a layer begins, on the GPU of its weights or else on that of its inputs."""
        began_at = self._timeline.now()
        site.gpu = _first_gpu([*compat.own_parameters(module), *inputs])
        if events.kind.calls <= _CALLS_WITH_MEMORY:
            self._allocated_before[site] = peaks.read_allocator()
        else:  # a call that was given up may have left one
            self._allocated_before.pop(site, None)
        self._timeline.cost_s += self._timeline.now() - began_at
        events.switch(site, mark)

    def leave(self, events: CallEvents, site: CallSite, caller: CallSite) -> None:
        """Notes that a layer ends, and that its caller goes on."""
        events.switch(caller, self._timeline.mark(site.gpu))
        began_at = self._timeline.now()
        self.note_memory(site)
        self._timeline.cost_s += self._timeline.now() - began_at

    def note_memory(self, site: CallSite) -> None:
        """Notes how much the allocated memory grew in a layer's call, if `enter` took a reading."""
        if (before := self._allocated_before.pop(site, None)) is not None:
            # What follows a model's last layer, such as its loss, makes temporaries that no layer's edge shows.
            is_a_model = site.outermost is site and bool(site.sites)
            growth, earlier = peaks.read_allocator(with_temporaries=is_a_model) - before, site.allocated_growth_bytes
            site.allocated_growth_bytes = growth if earlier is None else max(growth, earlier)

    def backward_may_set_peak(self) -> bool:
        """Says whether to read the allocator after each node: below an old record, in the fullest pass so far."""
        if not peaks.needs_samples():
            return False
        allocated_bytes = peaks.read_allocator()
        if allocated_bytes <= _FULLER * self._fullest_backward_bytes:
            return False
        self._fullest_backward_bytes = allocated_bytes
        return True

    def watch_optimizer(self, optimizer: object) -> Callable[[], object]:
        """Samples the temporaries of an optimizer's first steps, if below an old record. Gives what ends that."""
        if not peaks.needs_samples() or self._steps_watched[id(optimizer)] >= _CALLS_WITH_MEMORY:
            return bool
        self._steps_watched[id(optimizer)] += 1
        return peaks.sample_after_each_operator()

    def with_gpu_times(self, sites: Sequence[CallSite], on_gpu: Sequence[CallSite]) -> dict[CallSite, CallSite]:
        """Copies each site, with the GPU's times in place of the host's, which only say how long launching took."""
        copies = {site: copy.copy(site) for site in sites}
        launch_s = {site: max(0.0, site.gross_s - site.children_s) for site in on_gpu if site.calls}
        forward_s, backward_s = self.forward.seconds(launch_s), self.backward.seconds({})
        for site in on_gpu:
            timed = copies[site]
            timed.gross_s, timed.children_s, timed.reentered_s = forward_s.get(site, 0.0), 0.0, 0.0
            timed.is_sampled = site.outermost in self.forward.sampled_models
        for site in reversed(on_gpu):
            if site.caller in copies:
                copies[site.caller].gross_s += copies[site].gross_s
                copies[site.caller].children_s += copies[site].gross_s
        estimated = {site.outermost for site in backward_s}
        for site, timed in copies.items():
            timed.is_sampled |= site.outermost in self.backward.sampled_models
            timed.backward_s = (site.backward_s or 0.0) + backward_s.get(site, 0.0)
            was_missed = site.outermost in self.backward.sampled_models and site not in backward_s
            if was_missed and site.outermost not in estimated:  # only the model's total is known
                timed.backward_s = self.backward.model_s(site) if site.outermost is site else None
            elif was_missed and site.requires_grad and site.member.weights:
                timed.backward_s = None
        return copies

    def share_sampled(self) -> float:
        return min(self.forward.share_sampled(), self.backward.share_sampled())

    def notes(self) -> list[Note]:
        if self.share_sampled() == 1:
            return []
        text = (
            f"Layer times on the GPU are sampled: {quantity(self.share_sampled(), 'share')} of the calls were timed "
            "layer by layer. Calls, MACs, phases and each model's total time are exact. To time every layer in every "
            'call, use `%%greenprofile --exact` or `profile(layers="exact")`.'
        )
        notes = [info("layer_times_sampled", text)]
        unexplained = max(self.forward.share_unexplained(), self.backward.share_unexplained())
        if unexplained > _NOTABLE_SHARE:
            text = (
                f"{quantity(unexplained, 'share')} of the models' time was in calls unlike any that were sampled, "
                "so that part may be charged to the wrong layers."
            )
            notes.append(warning("unsampled_calls", text))
        return notes


class _Budget:
    """Keeps the delay that sampling causes within its share of the time since the profile began."""

    def __init__(self, timeline: GpuTimeline) -> None:
        self.spent_s = 0.0
        self._timeline, self._began_at = timeline, timeline.now()

    def allows(self, delay_s: float) -> bool:
        return self.spent_s + delay_s <= _ALLOWANCE_S + _BUDGET * (self._timeline.now() - self._began_at)


class CallEvents:
    """Records which layer the GPU works for, from each mark to the next, in one model call or backward pass."""

    def __init__(self, timeline: GpuTimeline, kind: _Kind, weight: float, budget: _Budget | None) -> None:
        self.kind = kind
        self.weight = weight  # one over its chance of being sampled, or 0 if it was not
        self.delay_s = 0.0  # the cost of its events while the GPU had nothing else to do
        self._timeline, self._budget = timeline, budget
        self._switches: list[tuple[Mark, CallSite | None]] = []
        self._cost_before_s = timeline.cost_s
        self._was_given_up = False

    def switch(self, owner: CallSite | None, mark: Mark | None = None) -> None:
        """Charges the work from here on to `owner`. Several threads may call it: autograd has one for each GPU."""
        owner = owner.outermost if owner and self._was_given_up else owner
        if self._was_given_up and owner is not None and owner is self._switches[-1][1]:
            return
        self._switches.append((mark or self._timeline.mark(owner.gpu if owner else None), owner))
        if self.weight and owner is not None and len(self._switches) % _CHECK_EVERY == 0:
            self._keep_to_budget()

    def _keep_to_budget(self) -> None:
        """Books the cost since the last look, unless the GPU is behind, and gives the call up if it is over budget."""
        timeline = self._timeline
        cost_s, self._cost_before_s = timeline.cost_s - self._cost_before_s, timeline.cost_s
        if not timeline.has_reached(self._switches[-_CHECK_EVERY // 2][0]):
            return
        self.delay_s += cost_s
        if self._budget:
            self._budget.spent_s += cost_s
        if self._budget and not self._budget.allows(0.0):
            self.weight, self._was_given_up = 0.0, True
            self._switches[:] = [(mark, owner and owner.outermost) for mark, owner in self._switches]

    def is_host_bound(self) -> bool:
        """Says whether the GPU ended the call about when the host did. Call it once the marks have been read."""
        first, last = self._switches[0][0], self._switches[-1][0]
        allowed_s = _HOST_BOUND * (last.host_at - first.host_at)
        has_caught_up = last.at - last.host_at <= allowed_s
        # A model that waits for the GPU near its end looks host-bound from its edges alone.
        self.kind.waits_inside |= has_caught_up and any(
            mark.at - mark.host_at > allowed_s for mark, _ in self._switches
        )
        return has_caught_up and not self.kind.waits_inside

    def seconds(self) -> dict[CallSite, float]:
        """Gives each layer's time. Call it once the marks have been read."""
        seconds: dict[CallSite, float] = defaultdict(float)
        reached = list(itertools.accumulate((mark.at for mark, _ in self._switches), max))
        for (_, owner), (start, end) in zip(self._switches, itertools.pairwise(reached), strict=False):
            if owner is not None:
                seconds[owner] += end - start
        if not self._was_given_up:
            self.kind.events_per_call = max(self.kind.events_per_call, len(self._switches))
        else:  # it would have had two for each layer
            layers = sum(_layers_in(site) for site in seconds)
            self.kind.events_per_call = max(self.kind.events_per_call, 2 * layers)
        return seconds


class SampledTimes:
    """Estimates the layers' self times from a sample of the forward passes, or of the backward passes."""

    def __init__(self, timeline: GpuTimeline, budget: _Budget | None, *, has_host_times: bool = False) -> None:
        self._has_host_times = has_host_times
        self.sampled_models: set[CallSite] = set()  # the outermost sites of which some calls were not sampled
        self._timeline, self._budget = timeline, budget  # without a budget, every call is sampled
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self._model_s: dict[CallSite, float] = defaultdict(float)
        self._random = random.Random(0)  # the user's random state is not ours to advance

    def open(self, kind_of_call: Hashable) -> CallEvents:
        """Decides whether a call is timed layer by layer, and gives its record."""
        kind = self._kinds[kind_of_call]
        kind.calls += 1
        cost_s = kind.events_per_call * self._timeline.cost_per_mark_s()
        delay_s = max(0.0, cost_s - max(0.0, self._timeline.backlog_s() - _SURE_BACKLOG_S))
        if self._budget is None or not delay_s:
            chance = 1.0
        elif kind.is_host_bound and self._has_host_times:  # events would only blur the host's own times
            chance = 0.0
        else:
            chance = kind.rate(delay_s) if self._budget.allows(delay_s) else 0.0
        return CallEvents(self._timeline, kind, 1 / chance if self._random.random() < chance else 0.0, self._budget)

    def close(self, events: CallEvents, mark: Mark, was_slowed: Callable[[], None]) -> None:
        events.switch(None, mark)
        self._timeline.then(functools.partial(self._add, events, was_slowed))

    def share_sampled(self) -> float:
        """Gives the share of the calls that were timed layer by layer."""
        groups = self._groups()
        return sum(group.samples for group in groups) / sum(group.calls for group in groups) if groups else 1.0

    def seconds(self, unsampled_s: dict[CallSite, float]) -> dict[CallSite, float]:
        """Gives each site's time, scaled to its model's total. `unsampled_s` serves for sites that are in no sample."""
        seconds: dict[CallSite, float] = defaultdict(float)
        for kind in self._kinds.values():
            for size, group in kind.groups.items():
                sampled_s = (group if group.has_samples else self._most_like(kind, size)).sampled_s
                if unsampled_s and group.samples < group.calls and group.host_bound_s > group.total_s / 2:
                    sampled_s = {site: time_s for site, time_s in unsampled_s.items() if site.outermost in group.models}
                scale = group.total_s / (sum(sampled_s.values()) or 1)
                for site, time_s in sampled_s.items():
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

    def model_s(self, model: CallSite) -> float:
        return self._model_s.get(model, 0.0)

    def share_unexplained(self) -> float:
        """Gives the share of the time that neither a sample of its own group nor the host's times explain."""
        unexplained_s = sum(group.total_s - group.host_bound_s for group in self._groups() if not group.samples)
        return unexplained_s / (sum(self._model_s.values()) or 1)

    def _groups(self) -> list[_Group]:
        return [group for kind in self._kinds.values() for group in kind.groups.values()]

    def _most_like(self, kind: _Kind, size: int) -> _Group:
        """Finds the sampled calls of the same models that took most nearly as long, preferring the same kind."""
        wanted = kind.groups[size]
        candidates = [
            (abs(other_size - size), other is not kind, group)
            for other in self._kinds.values()
            for other_size, group in other.groups.items()
            if group.has_samples and group.models == wanted.models
        ]
        return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else wanted

    def _add(self, events: CallEvents, was_slowed: Callable[[], None]) -> None:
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
        events.kind.is_host_bound = events.is_host_bound() and not events.weight
        group.host_bound_s += total_s * events.kind.is_host_bound
        if events.delay_s > 2 * _BUDGET * total_s:
            was_slowed()


@dataclass
class _Kind:
    """The calls that look alike before they run, and the share of them that is sampled."""

    calls: int = 0
    events_per_call: int = 0
    is_host_bound: bool = False  # in its latest call, if that had no events at its layers
    waits_inside: bool = False
    groups: dict[int, _Group] = field(default_factory=lambda: defaultdict(_Group))  # by log2 of the time taken

    def rate(self, delay_s: float) -> float:
        """Gives the chance that spreads the budget over the calls. It is 1 while some group has too few samples."""
        groups = self.groups.values()
        total_s = sum(group.total_s for group in groups)
        undersampled = (group for group in groups if group.samples < min(group.calls, _ENOUGH_SAMPLES))
        if self.calls <= _ALWAYS_SAMPLED or sum(group.total_s for group in undersampled) > _MOST_UNEXPLAINED * total_s:
            return 1.0
        return min(1.0, _BUDGET / 2 * total_s / (sum(group.calls for group in groups) or 1) / delay_s) or 1.0


@dataclass
class _Group:
    """The calls of one kind whose times were within a factor of two."""

    calls: int = 0
    samples: int = 0
    total_s: float = 0.0
    host_bound_s: float = 0.0
    sampled_s: dict[CallSite, float] = field(default_factory=lambda: defaultdict(float))  # each over its chance
    models: frozenset[CallSite] = frozenset()

    @property
    def has_samples(self) -> bool:
        return any(self.sampled_s.values())


def _layers_in(model: CallSite) -> int:
    sites = [model]
    for site in sites:
        sites += site.layers()
    return len(sites)


def _first_gpu(values: Iterable[object]) -> int | None:
    return next((value.device.index for value in values if is_tensor(value) and value.device.type == "cuda"), None)


def _kind_of_input(value: object) -> Hashable:
    """Gives a rough key for an input: a tensor's size to a factor of two, or a flag or word that picks a branch."""
    if is_tensor(value):
        return int(value.numel()).bit_length()
    is_choice = isinstance(value, bool) or (isinstance(value, str) and len(value) < 20 and value.isidentifier())
    return value if is_choice else type(value).__name__
