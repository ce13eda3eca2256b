"""Counts and times every module call, in every thread, and follows the phases of training."""

from __future__ import annotations

import functools
import sys
import threading
import timeit
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, cast

from greenprof._util import clocks
from greenprof.results.records.memory import PhaseName
from greenprof.results.records.notes import Note, info, warning
from greenprof.system import peaks
from greenprof.torch_utils import compat, devices
from greenprof.torch_utils.nested import tensors_in
from greenprof.tracing.backward import LONGEST_LOG, BackwardPass, NodeOwners, count_saved_bytes
from greenprof.tracing.events import (
    MOST_REPEATS,
    BackwardStart,
    ModelCall,
    PhaseLog,
    ThreadState,
    ThreadStates,
    TracerListener,
)
from greenprof.tracing.gpu.queued import QueuedWork
from greenprof.tracing.gpu.sampling import GpuLayers
from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.hot_path import MOST_SPANS, counting_call
from greenprof.tracing.layer_table import LayerTrace, spans_from
from greenprof.tracing.libraries.onnxruntime import SessionTracer
from greenprof.tracing.modules.call_tree import CallSite, CallTree
from greenprof.tracing.modules.interception import Listener, ModuleCall
from greenprof.tracing.modules.phase_hooks import Ending, HookedCall, Phase
from greenprof.tracing.phases import BACKWARD, DATA, FORWARD, OPTIMIZER, PhaseClock

if TYPE_CHECKING:
    from torch.nn import Module


class LayerTracer(Listener):
    """Times layers and phases from `attach` until `detach`, and tells its `listeners` of the events in events.py.

    `hot_path` handles the usual call of a module, and comes here for the rest.
    """

    def __init__(
        self, clock: clocks.Clock, timeline: GpuTimeline, *, is_exact: bool, make_log: Callable[[], PhaseLog] = PhaseLog
    ) -> None:
        self.now: Callable[[], float] = clock.now
        self.listeners: list[TracerListener] = []
        self.calls = CallTree()
        self.local = ThreadStates(self.calls.top, threading.get_ident(), make_log)
        self.home = self.local.thread  # the state of the thread that began the profile
        self.spans: list[object] = []  # flat, because a tuple for each call would wake the garbage collector
        self.span_room = MOST_SPANS
        self.owners = NodeOwners()
        # Told when the profile's own thread enters or leaves the phases, if a GPU is in use.
        self.on_gpu_work: Callable[[Mark, bool], None] | None = None
        self.has_backward = self._are_saved_tensors_hidden = False
        self.last_backward_owner: CallSite | None = None  # where the latest backward pass ended, or failed
        self.wait_s: float | None = None  # for other ranks, at the end of backward passes
        self._timeline = timeline
        self._gpu = GpuLayers(timeline, is_exact=is_exact)
        self._queued = QueuedWork(self.now)
        self._phases = PhaseClock(self.now())
        self._sessions = SessionTracer()
        self._notes: list[Note] = []
        self._first_calls_s = self._events_s = 0.0  # our own time

    def attach(self) -> None:
        super().attach()
        self._sessions.attach(self.foreign_call_begins, self.failed)

    def detach(self) -> None:
        super().detach()
        self._sessions.detach()
        self._tell("tracing_ends")

    def prepare(self, torch: ModuleType) -> None:
        self._is_cuda_initialized = torch.cuda.is_initialized
        self.owners.next_number = compat.NEXT_NODE_NUMBER.get(int)
        for private in compat.missing():
            text = f"torch {torch.__version__} lacks `torch.{private.path}`, so {private.loss}. Upgrade greenprof."
            self._notes.append(warning("torch_name_missing", text))
        self._tell("tracing_begins")

    def wrap(self, inner: ModuleCall) -> ModuleCall:
        return counting_call(self, inner)

    def at_work(self) -> tuple[PhaseName, CallSite | None]:
        """Gives the calling thread's phase and layer."""
        return self.local.thread.at_work()

    def _tell(self, event: str, *details: object) -> list[Ending]:
        """Calls this method of each listener, and gives their endings. One that fails keeps nothing from the others."""
        endings, began_at = [], self.now()
        for listener in self.listeners:
            try:
                if ending := getattr(listener, event)(*details):
                    endings.append(ending)
            except Exception as error:
                self.failed(error)
        self._events_s += self.now() - began_at
        return endings

    def _end_all(self, endings: list[Ending]) -> None:
        began_at = self.now()
        while endings:
            try:
                endings.pop()()
            except Exception as error:
                self.failed(error)
        self._events_s += self.now() - began_at

    # Calls of modules

    def site_for(self, module: Module, thread: ThreadState) -> CallSite | None:
        """Finds or makes the site of a call that the hot path has not met before."""
        began_at = self.now()
        site = self.calls.site_for(module, thread.site, thread.depths)
        self._first_calls_s += self.now() - began_at
        return site

    def begin(
        self,
        thread: ThreadState,
        site: CallSite,
        module: Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        records_graph: bool,
    ) -> tuple[CallSite, float]:
        """Begins an outermost call, a recursive one or one on a GPU. Gives its site and the time."""
        is_outermost, is_repeat, mark = thread.site.caller is None, False, None
        try:
            if is_outermost:
                thread.events = None
                if thread.backward_pass is not None and thread.backward_pass.is_open:
                    thread.backward_pass.pause()
                    site = self._site_if_recomputed(thread, site)
                if records_graph:
                    thread.first_node = self.owners.next_number()
                if self._is_cuda_initialized():
                    site, mark = self._begin_if_on_gpu(thread, site, module, [*args, *kwargs.values()], records_graph)
                if site.read_inputs:
                    site.read_inputs(site, args, kwargs)
                if self._queued.device:
                    self._queued.call_begins(site)
                is_plain = not (records_graph or thread.phases or self._timeline.is_in_use or self._queued.device)
                log = thread.log
                is_same = log.repeating is site.member and log.is_training == getattr(module, "training", False)
                if not (is_repeat := is_plain and is_same):
                    call = ModelCall(site, module, args, kwargs, records_graph)
                    thread.endings = self._tell("call_begins", thread, call) or [bool]  # only a repeat has none
            elif thread.events is not None and thread.events.weight:
                self._gpu.enter(thread.events, site, module, [*args, *kwargs.values()], None)
            if site.is_recursive:
                thread.depths[site] = 1 if is_outermost else thread.depths.get(site, 0) + 1
        except Exception as error:
            self.failed(error)
        now = self.now()
        if is_repeat:
            thread.phases = FORWARD
            self._phases.change(FORWARD, now)
            thread.log.repeats.append(now)
        elif is_outermost:
            self._set_phases(thread, thread.phases | FORWARD, now, mark)
        return site, now

    def _site_if_recomputed(self, thread: ThreadState, site: CallSite) -> CallSite:
        """Gives the site of a call that a checkpoint makes again during the backward pass."""
        owner = thread.backward_pass.paused_owner if thread.backward_pass and thread.is_in_backward else None
        return site if owner is None else self.calls.site_of_recomputation(site, owner)

    def _begin_if_on_gpu(
        self, thread: ThreadState, site: CallSite, module: Module, inputs: list[object], records_graph: bool
    ) -> tuple[CallSite, Mark | None]:
        """Starts timing an outermost call with CUDA events, if it runs on a GPU. Gives its site and first mark."""
        if not self._gpu.runs_on_gpu(module, site.member, inputs):
            return site, None
        site = self._site_if_recomputed(thread, self.calls.site_for(module, self.calls.gpu_top, thread.depths) or site)
        mark = self._timeline.mark_all()
        thread.events = self._gpu.open_forward(site, module, inputs, records_graph)
        self._gpu.enter(thread.events, site, module, inputs, mark)
        return site, mark

    def end(self, thread: ThreadState, site: CallSite, caller: CallSite, began: float, ended: float) -> None:
        """Ends a call that `begin` began."""
        if site.is_recursive:
            thread.depths[site] = depth = thread.depths.get(site, 1) - 1
            site.reentered_s += ended - began if depth > 0 else 0.0
        if caller.caller is not None:
            if thread.events is not None and thread.events.weight:
                self._gpu.leave(thread.events, site, caller)
            return
        log = thread.log
        if len(log.repeats) & 1:
            thread.phases = 0
            self._phases.change(-FORWARD, ended)
            log.repeats.append(ended)
            if len(log.repeats) >= MOST_REPEATS:
                log.make_room_for_repeats()
        else:
            self._end_outermost(thread, site, ended)
        if thread.backward_pass is not None and thread.backward_pass.is_open:
            thread.backward_pass.resume()
        if 0 >= self.span_room > -MOST_SPANS:
            self.span_room -= 1
            self.spans += (site, began, ended, thread.number)

    def _end_outermost(self, thread: ThreadState, site: CallSite, ended: float) -> None:
        events, endings, mark = thread.events, thread.endings, None
        thread.events, thread.endings = None, []
        try:
            if site.calls <= 2:
                self._queued.meet(site, _device_of(site))
            if self._queued.device:
                self._queued.phase_ends()
                ended = self.now()
            if events is not None:
                self._gpu.forward.close(events, mark := self._timeline.mark_all(), thread.log.sampling_slowed)
                self._gpu.note_memory(site)
        finally:
            self._set_phases(thread, thread.phases & ~FORWARD, ended, mark)
            # An event inside a repeated call, such as an ONNX session's run, takes that call out of the log.
            if not endings and (module := site.module()) is not None:
                endings = self._tell("call_begins", thread, ModelCall(site, module, (), {}, False))
            self._end_all(endings)

    def end_recorded_call(
        self, thread: ThreadState, site: CallSite, caller: CallSite, args: tuple[object, ...], output: object
    ) -> None:
        """Notes whose the autograd nodes are that a call has just made, and what they keep for backward."""
        if not site.requires_grad:
            site.requires_grad = any(tensor.grad_fn is not None for tensor in tensors_in(output))
            thread.has_new_output |= site.requires_grad  # a layer that was frozen until now has kept nothing yet
        if caller.caller is not None:
            self.owners.note(thread, caller)
            return
        self.owners.note(thread, None)
        if not thread.is_home:
            self.owners.label(thread, tensors_in(output), tensors_in(args))
        if thread.has_new_output and not self._are_saved_tensors_hidden:
            thread.has_new_output = False
            try:
                count_saved_bytes(self.owners.reachable(thread, tensors_in(output), since=thread.first_node))
            except compat.SavedTensorsHidden:
                self._are_saved_tensors_hidden = True

    def foreign_call_begins(self, model: object) -> Callable[[], float]:
        """Begins a call of a model that is not torch's. Gives what to call at its end, which gives its time."""
        thread, began_at = self.local.thread, self.now()
        before, caller = thread.phases, thread.site
        endings = self._tell("foreign_call_begins", thread, model)
        self._change_phases(thread, before | FORWARD, began_at)

        def end() -> float:
            ended_at = self.now()
            caller.children_s += ended_at - began_at
            self._change_phases(thread, before, ended_at)
            self._end_all(endings)
            return ended_at - began_at

        return end

    # The other phases

    def phase_begins(self, phase: Phase, subject: object) -> Ending | None:
        thread = self.local.thread
        if phase == "backward":
            return self._begin_backward(thread, cast(HookedCall, subject))
        if phase == "data" and not thread.is_home and not thread.trains:  # a thread that prefetches holds nobody up
            return None
        before = thread.phases
        during = {"data": before | DATA, "optimizer": before | OPTIMIZER, "closure": before & ~OPTIMIZER}
        endings = self._tell("phase_begins", thread, phase, subject)
        self._change_phases(thread, during[phase])
        end_watch = self._gpu.watch_optimizer(subject) if phase == "optimizer" else bool

        def end() -> None:
            end_watch()
            self._change_phases(thread, before)
            self._end_all(endings)

        return end

    def _begin_backward(self, thread: ThreadState, call: HookedCall) -> Ending:
        """Hooks the graph of a backward pass, and gives the function that ends the pass."""
        began_at, phases_before = self.now(), thread.phases
        site_before, events_before, pass_before = thread.site, thread.events, thread.backward_pass
        # A pass that is open may have been paused already, by the forward pass that we are in.
        outer = pass_before if thread.is_in_backward and site_before.caller is None else None
        has_log = len(thread.numbers) > 1
        nodes = self.owners.reachable(thread if has_log else self.home, call.args[0])
        models = {owner.outermost for _, _, owner in nodes if owner}
        is_on_gpu = bool(self.calls.gpu_top.sites) and any(model.caller is self.calls.gpu_top for model in models)
        events = self._gpu.open_backward(models) if is_on_gpu else None
        makes_graph = call.args[3] if len(call.args) > 3 else call.kwargs.get("create_graph")
        note_owner = (lambda owner: self.owners.note(self.local.thread, owner)) if makes_graph else None
        this_pass = BackwardPass(self.now, events, self._note_backward_thread, self.failed, note_owner)
        wanted = call.args[4] if len(call.args) > 4 else call.kwargs.get("inputs")  # autograd then skips some nodes
        this_pass.hook(nodes, runs_in_order=not wanted and not self.owners.has_labels)
        if is_on_gpu and self._gpu.backward_may_set_peak():
            this_pass.after_each(nodes, peaks.read_allocator)
        last_node: list[Mark] = []  # what follows it in a rank is the wait for the others' gradients
        if outer is None and devices.is_distributed():
            this_pass.on_last_node = lambda: last_node.append(self._timeline.mark_all())
        self.has_backward = thread.trains = True
        self._events_s += self.now() - began_at

        # Inside a forward pass, as for a gradient penalty, this counts as a child of the calling layer.
        if events_before is not None:
            events_before.switch(None)
        if outer is not None:
            outer.pause()
        self._change_phases(thread, phases_before | BACKWARD, began_at)
        is_in_backward = outer is not None or bool(phases_before & BACKWARD)
        start = BackwardStart(nodes, models, wanted or (), is_in_backward, bool(phases_before & FORWARD))
        endings = self._tell("backward_begins", thread, start)
        thread.backward_pass, thread.site, thread.events = this_pass, self.calls.top, None
        endings_before, thread.endings = thread.endings, []

        def end() -> None:
            thread.backward_pass, thread.site, thread.events = pass_before, site_before, events_before
            thread.endings, self.last_backward_owner = endings_before, this_pass.owner
            this_pass.end()
            if site_before.caller is not None:
                self.owners.note(thread, site_before)
            site_before.children_s += self.now() - began_at
            mark = self._change_phases(thread, phases_before)
            if last_node:
                self._timeline.then(functools.partial(self._add_wait, last_node[0], mark or Mark(self.now())))
            if events is not None:
                self._gpu.backward.close(events, mark or Mark(self.now()), thread.log.sampling_slowed)
            if events_before is not None:
                events_before.switch(site_before if events_before.weight else site_before.outermost, mark)
            if outer is not None:
                outer.resume()
            self._end_all(endings)

        return end

    def _add_wait(self, began: Mark, ended: Mark) -> None:
        self.wait_s = (self.wait_s or 0.0) + max(0.0, ended.at - began.at)

    def leave_out(self, wall_s: float) -> ThreadState | None:
        """Takes time that has just passed out of the current layer. Gives the thread whose work it held up."""
        thread = self.local.thread
        if not thread.is_home and not thread.phases:  # autograd runs a GPU's nodes in a thread of its own
            if not thread.is_in_backward:
                return None
            thread = self.home
        if thread.site.caller is not None:
            thread.site.children_s += wall_s
        elif thread.backward_pass is not None:
            thread.backward_pass.leave_out(wall_s)
        return thread

    def _note_backward_thread(self, backward_pass: BackwardPass) -> None:
        self.local.thread.backward_pass = backward_pass

    def _change_phases(self, thread: ThreadState, phases: int, now: float | None = None) -> Mark | None:
        """Changes the thread's phases at the point that the GPUs reach with the work that is queued so far."""
        mark = None
        try:
            if self._queued.device and now is None:
                self._queued.phase_ends()
            mark = self._timeline.mark_all() if self._timeline.is_in_use else None
        finally:
            self._set_phases(thread, phases, now or self.now(), mark)
        return mark

    def _set_phases(self, thread: ThreadState, phases: int, now: float, mark: Mark | None) -> None:
        """Sets all of the thread's phases, so that a change which an interrupt cut short is mended by the next."""
        before, thread.phases = thread.phases, phases
        if self._timeline.is_in_use:
            self._queue_phases(thread, before, phases, now, mark)
        else:
            self._phases.change(phases - before, now)
            thread.log.phases_change(phases, now)

    def _queue_phases(self, thread: ThreadState, before: int, phases: int, now: float, mark: Mark | None) -> None:
        """Has a change of phases wait for the time at which the GPUs reach its mark."""

        def change() -> None:
            self._phases.change(phases - before, mark.at if mark else now)
            thread.log.phases_change(phases, mark.at if mark else now)

        self._timeline.then(change)
        try:
            if mark and thread.is_home and self.on_gpu_work and bool(before) != bool(phases):
                self.on_gpu_work(mark, bool(phases))
            if not phases:
                self._timeline.read()
        except Exception as error:
            self.failed(error)

    # The result

    def report(self, started_at: float, stopped_at: float) -> LayerTrace:
        """Sums up the work so far whose marks the GPU timeline has read. It changes nothing."""
        wall_s = max(stopped_at - started_at, 1e-9)
        sites = list(self.calls.sites)
        on_gpu = [site for site in sites if site.outermost.caller is self.calls.gpu_top]
        phases = self._phases.stopped(stopped_at)
        calls = sum(site.calls for site in sites)
        recurring_s = self._events_s + self._timeline.cost_s + (calls and calls * _cost_per_call_s())
        for site in self.calls.top.sites.copy().values():
            if self._queued.device is None:  # the report may be made in another thread
                self._queued.meet(site, site.device)
        has_no_split = self._queued.has_no_split
        return LayerTrace(
            outside_s=None if has_no_split or (self.failure and not calls) else max(0.0, wall_s - phases.in_models_s()),
            phases={} if has_no_split else phases.totals(wall_s),
            traced_share=self._gpu.share_sampled(),
            overhead_s=self._first_calls_s + recurring_s,
            recurring_overhead_s=recurring_s,
            notes=[*self._notes, *self._gpu.notes(), *self._queued.notes(), *self._notes_on_failures()],
            calls=self.calls,
            sites=sites,
            gpu_timed=self._gpu.with_gpu_times(sites, on_gpu) if on_gpu else {},
            has_backward=self.has_backward and self.owners.next_number is not int,
            session_rows=self._sessions.rows(),
            make_spans=functools.partial(spans_from, self.spans.copy(), self.home.number, started_at),
        )

    def _notes_on_failures(self) -> list[Note]:
        notes = []
        if self.failure:
            text = f"Some layer figures are missing, because tracing failed ({self.failure})."
            notes.append(warning("tracing_failed", text))
        if self.owners.has_forgotten_owners:
            text = (
                f"A backward pass reached more than {LONGEST_LOG // 4:,} module calls back. "
                "The backward time of the earliest of them is in the total, but in no layer."
            )
            notes.append(warning("backward_incomplete", text))
        if self._are_saved_tensors_hidden and self.has_backward:
            text = "This version of torch does not show what a layer keeps for backward. Upgrade it for `saved_bytes`."
            notes.append(info("saved_bytes_unknown", text))
        return notes


def _device_of(model: CallSite) -> object:
    """Gives the device of a model's output. Until that has been measured, it is that of a layer or of a weight."""
    module, layers = model.member.module(), model.layers()
    weight = next(module.parameters(), None) if module is not None and not layers else None
    return model.device or next((one.device for one in reversed(layers) if one.device), getattr(weight, "device", None))


@functools.cache
def _cost_per_call_s() -> float:
    """Measures what counting one call takes on this machine. It uses a tracer of its own, and patches nothing."""
    torch, clock = sys.modules["torch"], clocks.Clock()
    tracer = LayerTracer(clock, GpuTimeline(clock), is_exact=True)
    tracer.prepare(torch)
    tracer.is_listening = True
    module, value = torch.nn.Identity(), torch.empty(1, device="cpu")
    call = tracer.wrap(lambda _, output: output)
    with torch.no_grad():
        call(module, value)
        tracer.home.log.repeating = tracer.calls.sites[0].member  # it stands for a layer, which has no events
        tracer.home.log.is_training = True
        return min(timeit.repeat(lambda: call(module, value), number=10, repeat=5)) / 10
