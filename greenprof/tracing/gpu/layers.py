"""The part of layer tracing that only calls on a CUDA device need."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from greenprof.results.records.notes import Note, info, warning
from greenprof.results.units import quantity
from greenprof.system import cuda_peaks
from greenprof.torch_utils import compat, devices
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.gpu.sampling import CallEvents, SampledTimes
from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.module_tree import ModuleInfo

if TYPE_CHECKING:
    from torch.nn import Module

_CALLS_WITH_MEMORY = 2  # of each kind, since asking the allocator is too slow for every call
_FULLER = 1.02
_MOST_RECENT_KINDS = 16
_NOTABLE_SHARE = 0.03


class GpuLayers:
    def __init__(self, timeline: GpuTimeline, *, is_exact: bool) -> None:
        self.forward = SampledTimes(timeline, is_exact=is_exact)
        self.backward = SampledTimes(timeline, is_exact=is_exact)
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
        kind = (site, module.training, records_graph, *map(_kind_of_input, inputs))
        if records_graph and len(self._recent_kinds) < _MOST_RECENT_KINDS:
            self._recent_kinds.add(kind)
        return self.forward.open(kind)

    def open_backward(self, models: Iterable[CallSite]) -> CallEvents:
        kinds, self._recent_kinds = self._recent_kinds, set()
        return self.backward.open(frozenset([*kinds, *models]))

    def enter(
        self, events: CallEvents, site: CallSite, module: Module, inputs: Sequence[object], mark: Mark | None
    ) -> None:
        """A container without weights of its own runs where its inputs are."""
        site.gpu = _first_gpu([*compat.own_parameters(module), *inputs])
        if events.kind.calls <= _CALLS_WITH_MEMORY:
            self._allocated_before[site] = cuda_peaks.read_allocator()
        events.switch(site, mark)

    def note_memory(self, site: CallSite) -> None:
        if (before := self._allocated_before.pop(site, None)) is not None:
            # What follows a model's last layer, such as its loss, makes temporaries that no layer's edge shows.
            is_a_model = site.outermost is site and bool(site.sites)
            growth, earlier = (
                cuda_peaks.read_allocator(with_temporaries=is_a_model) - before,
                site.allocated_growth_bytes,
            )
            site.allocated_growth_bytes = growth if earlier is None else max(growth, earlier)

    def backward_may_set_peak(self) -> bool:
        """Whether to read the allocator after each node: below an earlier record, in a pass that begins fuller."""
        if not cuda_peaks.needs_samples():
            return False
        allocated_bytes = cuda_peaks.read_allocator()
        if allocated_bytes <= _FULLER * self._fullest_backward_bytes:
            return False
        self._fullest_backward_bytes = allocated_bytes
        return True

    def watch_optimizer(self, optimizer: object) -> Callable[[], object]:
        """Below an earlier record, samples the temporaries of its first steps. Gives what to call at the end."""
        if not cuda_peaks.needs_samples() or self._steps_watched[id(optimizer)] >= _CALLS_WITH_MEMORY:
            return bool
        self._steps_watched[id(optimizer)] += 1
        return cuda_peaks.sample_after_each_operator()

    def with_gpu_times(self, sites: Sequence[CallSite], on_gpu: Sequence[CallSite]) -> dict[CallSite, CallSite]:
        """A copy of each site. The host's times for those on a GPU say only how long their work took to launch."""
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
        for site, timed in copies.items():
            timed.is_sampled |= site.outermost in self.backward.sampled_models
            timed.backward_s = (site.backward_s or 0.0) + backward_s.get(site, 0.0)
            was_missed = site.outermost in self.backward.sampled_models and site not in backward_s
            if was_missed and site.requires_grad and site.member.weights:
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


def _first_gpu(values: Iterable[object]) -> int | None:
    return next((value.device.index for value in values if is_tensor(value) and value.device.type == "cuda"), None)


def _kind_of_input(value: object) -> Hashable:
    """Tensors within a factor of two in size are of one kind. A flag or a short word may choose a branch."""
    if is_tensor(value):
        return int(value.numel()).bit_length()
    is_choice = isinstance(value, bool) or (isinstance(value, str) and len(value) < 20 and value.isidentifier())
    return value if is_choice else type(value).__name__
