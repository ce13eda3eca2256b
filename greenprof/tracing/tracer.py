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
from greenprof.errors import describe_failure
from greenprof.memory.model_state import ModelState
from greenprof.results.records.memory import PhaseName
from greenprof.results.records.notes import Note, info, warning
from greenprof.system import cuda_peaks
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in
from greenprof.tracing.backward import BackwardPass
from greenprof.tracing.flop_counter import FlopCounter
from greenprof.tracing.gpu.layers import GpuLayers
from greenprof.tracing.gpu.timeline import GpuTimeline, Mark
from greenprof.tracing.hot_path import MOST_SPANS, counting_call
from greenprof.tracing.inputs import InputWatch, WorkerStarts
from greenprof.tracing.layer_table import LayerTable, LayerTrace, spans_from
from greenprof.tracing.libraries.onnxruntime import SessionTracer
from greenprof.tracing.modules.call_tree import CallSite, CallTree
from greenprof.tracing.modules.interception import INTERCEPTION, Listener, ModuleCall
from greenprof.tracing.modules.phase_hooks import Ending, HookedCall, Phase
from greenprof.tracing.node_owners import LONGEST_LOG, NodeOwners, count_saved_bytes
from greenprof.tracing.phases import BACKWARD, DATA, FORWARD, OPTIMIZER, PhaseClock
from greenprof.tracing.steps.feed import StepFeed
from greenprof.tracing.steps.finder import MOST_REPEATS, ModelCall
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.thread_state import ThreadState, ThreadStates

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer


class LayerTracer(Listener):
    """Listens from `attach` until `detach`. `hot_path` handles the usual call, and comes here for the rest."""

    def __init__(
        self,
        clock: clocks.Clock,
        gpu_timeline: GpuTimeline,
        steps: StepRecorder | None = None,
        *,
        is_exact: bool,
        counts_flops: bool = False,
    ) -> None:
        self.now: Callable[[], float] = clock.now
        self.calls = CallTree()
        self.local = ThreadStates(
            self.calls.top, threading.get_ident(), (steps or StepRecorder(clock, gpu_timeline)).finder
        )
        self.spans: list[object] = []  # flat, because a tuple for each call would wake the garbage collector
        self.span_room = MOST_SPANS
        # Told when the profile's own thread enters or leaves the phases, if a GPU is in use.
        self.on_gpu_work: Callable[[Mark, bool], None] | None = None
        self._home = self.local.thread
        self._timeline = gpu_timeline
        self._gpu = GpuLayers(gpu_timeline, is_exact=is_exact)
        self._phases = PhaseClock(self.now())
        self.owners = NodeOwners(int)
        self._steps = StepFeed(gpu_timeline, self.owners)
        self.inputs, self.workers = InputWatch(), WorkerStarts(self.now)
        self.state = ModelState(self.calls.modules)
        self.last_backward_owner: CallSite | None = None  # where the latest backward pass ended, or failed
        self._sessions = SessionTracer(self)
        self._counter = FlopCounter(self.calls, lambda: self.at_work()[1], self._credit_flops) if counts_flops else None
        self._notes: list[Note] = []
        self._failure: str | None = None
        self.has_backward = self._are_saved_tensors_hidden = False
        self._slow_path_s = 0.0

    def attach(self) -> None:
        INTERCEPTION.subscribe(self)
        self._sessions.attach()

    def detach(self) -> None:
        INTERCEPTION.unsubscribe(self)
        self._sessions.detach()
        if self._counter:
            self._counter.stop()

    def prepare(self, torch: ModuleType) -> None:
        self._is_cuda_initialized = torch.cuda.is_initialized
        self.owners.next_number = compat.NEXT_NODE_NUMBER.get(int)
        for private in compat.missing():
            text = f"torch {torch.__version__} lacks `torch.{private.path}`, so {private.loss}. Upgrade greenprof."
            self._notes.append(warning("torch_name_missing", text))
        if self._counter:
            self._counter.start()

    def wrap(self, inner: ModuleCall) -> ModuleCall:
        return counting_call(self, inner)

    def failed(self, error: Exception) -> None:
        cause = describe_failure(error)
        self._failure = self._failure or cause

    def current_site(self) -> CallSite:
        return self.local.thread.site

    def is_home_in_a_phase(self) -> bool:
        """Any thread may ask."""
        return bool(self._home.phases)

    def at_work(self) -> tuple[PhaseName, CallSite | None]:
        """The calling thread's phase and layer."""
        return self.local.thread.at_work()

    def home_at_work(self) -> tuple[PhaseName, CallSite | None]:
        """Any thread may ask."""
        return self._home.at_work()

    def _credit_flops(self, flops: int, was_counted: bool) -> None:
        self._steps.add_flops(self.local.thread, flops, was_counted)

    def site_for(self, module: Module, thread: ThreadState) -> CallSite | None:
        began_at = self.now()
        try:
            return self.calls.site_for(module, thread.site, thread.depths)
        except Exception as error:
            self.failed(error)
            return None
        finally:
            self._slow_path_s += self.now() - began_at

    def begin(
        self,
        thread: ThreadState,
        site: CallSite,
        module: Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        records_graph: bool,
    ) -> tuple[CallSite, float]:
        """An outermost call, a recursive one or one on a GPU begins. Gives its site and the time."""
        is_outermost, mark = thread.site.caller is None, None
        try:
            if is_outermost:
                thread.sheet = None
                if thread.backward_pass is not None and thread.backward_pass.is_open:
                    thread.backward_pass.pause()
                    site = self._site_if_repeated(thread, site)
                if records_graph:
                    thread.first_node = self.owners.next_number()
                if self._is_cuda_initialized():
                    site, mark = self._begin_if_on_gpu(thread, site, module, [*args, *kwargs.values()], records_graph)
                if site.has_telling_inputs:
                    self.inputs.look(site, module, args, kwargs)
                if thread.steps.repeating is not site.member or records_graph or self._timeline.is_in_use:
                    self._begin_unlike_the_last(thread, site, module, args, kwargs, records_graph)
            elif thread.sheet is not None and thread.sheet.weight:
                self._gpu.enter(thread.sheet, site, module, [*args, *kwargs.values()], None)
            if site.is_recursive:
                thread.depths[site] = 1 if is_outermost else thread.depths.get(site, 0) + 1
        except Exception as error:
            self.failed(error)
        now = self.now()
        if is_outermost and (thread.phases or self._timeline.is_in_use):
            self._set_phases(thread, thread.phases | FORWARD, now, mark)
        elif is_outermost:  # the usual case, without the extra call
            thread.phases = FORWARD
            self._phases.change(FORWARD, now)
            if thread.steps.repeating is site.member and not records_graph:
                thread.steps.repeats.append(now)
            else:
                thread.steps.phases_change(FORWARD, now)
        return site, now

    def _begin_unlike_the_last(
        self,
        thread: ThreadState,
        site: CallSite,
        module: Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        records_graph: bool,
    ) -> None:
        self._steps.call_begins(thread, site, module, records_graph)
        is_in_backward = thread.backward_pass is not None and thread.backward_pass.is_open
        if self._counter and not is_in_backward and not thread.phases & DATA:
            thread.end_count = self._counter.call_begins(site, module, args, kwargs)

    def _site_if_repeated(self, thread: ThreadState, site: CallSite) -> CallSite:
        backward_pass = thread.backward_pass
        owner = backward_pass.paused_owner if backward_pass is not None and backward_pass.is_open else None
        return site if owner is None else self.calls.site_of_repeat(site, owner)

    def _begin_if_on_gpu(
        self, thread: ThreadState, site: CallSite, module: Module, inputs: list[object], records_graph: bool
    ) -> tuple[CallSite, Mark | None]:
        if not self._gpu.runs_on_gpu(module, site.member, inputs):
            return site, None
        site = self._site_if_repeated(thread, self.calls.site_for(module, self.calls.gpu_top, thread.depths) or site)
        mark = self._timeline.mark_all()
        thread.sheet = self._gpu.open_forward(site, module, inputs, records_graph)
        self._gpu.enter(thread.sheet, site, module, inputs, mark)
        return site, mark

    def end(self, thread: ThreadState, site: CallSite, caller: CallSite, began: float, ended: float) -> None:
        if site.is_recursive:
            thread.depths[site] = depth = thread.depths.get(site, 1) - 1
            site.reentered_s += ended - began if depth > 0 else 0.0
        sheet = thread.sheet
        if caller.caller is not None:
            if sheet is not None and sheet.weight:
                sheet.switch(caller, self._timeline.mark(site.gpu))
                self._gpu.note_memory(site)
            return
        steps = thread.steps
        if steps.repeating is not None and len(steps.repeats) & 1 and not self._timeline.is_in_use:  # a plain loop
            thread.phases = 0
            self._phases.change(-FORWARD, ended)
            steps.repeats.append(ended)
            if len(steps.repeats) >= MOST_REPEATS:
                steps.make_room_for_repeats()
        else:
            self._end_outermost(thread, site, ended)
        if thread.backward_pass is not None and thread.backward_pass.is_open:
            thread.backward_pass.resume()
        if 0 >= self.span_room > -MOST_SPANS:
            self.span_room -= 1
            self.spans += (site, began, ended, thread.number)

    def _end_outermost(self, thread: ThreadState, site: CallSite, ended: float) -> None:
        sheet, thread.sheet, mark = thread.sheet, None, None
        end_count, thread.end_count = thread.end_count, None
        try:
            if end_count is not None:
                end_count()
            if sheet is not None:
                self._gpu.forward.close(sheet, mark := self._timeline.mark_all())
                self._gpu.note_memory(site)
        finally:
            self._set_phases(thread, thread.phases & ~FORWARD, ended, mark)
            self._steps.call_ended(thread)
        self.state.call_ended()

    def other_model_begins(self, model: object) -> Callable[[], float]:
        """A call of a model that is not torch's. Gives what to call at its end, which gives its time."""
        thread, began_at = self.local.thread, self.now()
        before, caller = thread.phases, thread.site
        if self._counter:
            self._counter.leave_out("ONNX Runtime's sessions")
        if not before:
            thread.call = ModelCall(model, True, None)
        self._change_phases(thread, before | FORWARD, began_at)

        def end() -> float:
            ended_at = self.now()
            caller.children_s += ended_at - began_at
            self._change_phases(thread, before, ended_at)
            if not before:
                self._steps.call_ended(thread)
            return ended_at - began_at

        return end

    def end_recorded_call(
        self, thread: ThreadState, site: CallSite, caller: CallSite, args: tuple[object, ...], output: object
    ) -> None:
        """A call that autograd recorded has ended."""
        if not site.requires_grad:
            site.note_gradients(output)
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

    def phase_begins(self, phase: Phase, subject: object) -> Ending | None:
        thread = self.local.thread
        if phase == "backward":
            return self._begin_backward(thread, cast(HookedCall, subject))
        if phase == "data" and not thread.is_home and not thread.trains:  # a thread that prefetches holds nobody up
            return None
        before = thread.phases
        during = {"data": before | DATA, "optimizer": before | OPTIMIZER, "closure": before & ~OPTIMIZER}
        self._change_phases(thread, during[phase])
        resume_count = self._counter.watch_outside(phase == "closure") if self._counter else bool
        end_wait = self.workers.wait_begins(cast(HookedCall, subject).args[0]) if phase == "data" else bool
        end_watch = self._gpu.watch_optimizer(subject) if phase == "optimizer" else bool

        def end() -> None:
            end_watch()
            self._change_phases(thread, before)
            resume_count()
            end_wait()
            if phase == "optimizer" and not before & OPTIMIZER:  # one that wraps another makes one step
                self._steps.optimizer_ended(thread, subject)
            if phase == "optimizer":
                self.state.optimizer_ended(cast("Optimizer", subject))

        return end

    def _begin_backward(self, thread: ThreadState, call: HookedCall) -> Ending:
        began_at, phases_before = self.now(), thread.phases
        site_before, sheet_before, outer = thread.site, thread.sheet, thread.backward_pass
        if outer is not None and (not outer.is_open or site_before.caller is not None):
            outer = None  # it is over, or the forward pass that we are in has paused it
        has_log = len(thread.numbers) > 1
        nodes = self.owners.reachable(thread if has_log else self._home, call.args[0])
        models = {owner.outermost for _, _, owner in nodes if owner}
        is_on_gpu = any(model.caller is self.calls.gpu_top for model in models)
        sheet = self._gpu.open_backward(models) if is_on_gpu else None
        makes_graph = call.args[3] if len(call.args) > 3 else call.kwargs.get("create_graph")
        note_maker = self._note_maker if makes_graph else None
        this_pass = BackwardPass(self.now, sheet, self._note_backward_thread, self.failed, note_maker)
        wanted = call.args[4] if len(call.args) > 4 else call.kwargs.get("inputs")  # autograd then skips some nodes
        this_pass.hook(nodes, runs_in_order=not wanted and not self.owners.has_labels)
        if is_on_gpu and self._gpu.backward_may_set_peak():
            this_pass.after_each(nodes, cuda_peaks.read_allocator)
        self.has_backward = thread.trains = True
        self._slow_path_s += self.now() - began_at

        # Inside a forward pass, as for a gradient penalty, this counts as a child of the calling layer.
        if sheet_before is not None:
            sheet_before.switch(None)
        if outer is not None:
            outer.pause()
        self._change_phases(thread, phases_before | BACKWARD, began_at)
        is_of_a_step = not phases_before & (FORWARD | BACKWARD) and outer is None
        if is_of_a_step:
            self._steps.backward_begins(thread, nodes, models)
        end_count: Ending = bool
        if self._counter and outer is None:
            end_count = self._counter.backward_begins(nodes, len(wanted or ()))
        pass_before, thread.backward_pass, thread.site, thread.sheet = (
            thread.backward_pass,
            this_pass,
            self.calls.top,
            None,
        )

        def end() -> None:
            thread.backward_pass, thread.site, thread.sheet = pass_before, site_before, sheet_before
            self.last_backward_owner = this_pass.owner
            this_pass.end()
            end_count()
            if site_before.caller is not None:
                self.owners.note(thread, site_before)
            site_before.children_s += self.now() - began_at
            mark = self._change_phases(thread, phases_before)
            if is_of_a_step:
                self._steps.backward_ended(thread)
            if sheet is not None:
                self._gpu.backward.close(sheet, mark or Mark(self.now()))
            if sheet_before is not None:
                sheet_before.switch(site_before if sheet_before.weight else site_before.outermost, mark)
            if outer is not None:
                outer.resume()
            if is_of_a_step:
                self.state.backward_ended()

        return end

    def _note_maker(self, owner: CallSite | None) -> None:
        self.owners.note(self.local.thread, owner)

    def _note_backward_thread(self, backward_pass: BackwardPass) -> None:
        self.local.thread.backward_pass = backward_pass

    def _change_phases(self, thread: ThreadState, phases: int, now: float | None = None) -> Mark | None:
        mark = None
        try:
            mark = self._timeline.mark_all() if self._timeline.is_in_use else None
        finally:
            self._set_phases(thread, phases, now or self.now(), mark)
        return mark

    def _set_phases(self, thread: ThreadState, phases: int, now: float, mark: Mark | None) -> None:
        """Each thread says which phases it is in, so a change that an interrupt cut short is mended by the next."""
        before, thread.phases = thread.phases, phases
        if not self._timeline.is_in_use:
            self._phases.change(phases - before, now)
            thread.steps.phases_change(phases, now)
            return

        def change() -> None:
            self._phases.change(phases - before, mark.at if mark else now)
            thread.steps.phases_change(phases, mark.at if mark else now)

        self._timeline.then(change)
        try:
            if mark and thread.is_home and self.on_gpu_work and bool(before) != bool(phases):
                self.on_gpu_work(mark, bool(phases))
            if not phases:
                self._timeline.read()
        except Exception as error:
            self.failed(error)

    def report(self, started_at: float, stopped_at: float) -> LayerTrace:
        """Of the work so far whose marks the GPU timeline has read. It changes nothing."""
        wall_s = max(stopped_at - started_at, 1e-9)
        sites = list(self.calls.sites)
        on_gpu = [site for site in sites if site.outermost.caller is self.calls.gpu_top]
        timed = self._gpu.with_gpu_times(sites, on_gpu) if on_gpu else {}
        phases = self._phases.stopped(stopped_at)
        has_backward_by_layer = self.has_backward and self.owners.next_number is not int
        calls = sum(site.calls for site in sites)
        counted = self._counter.count() if self._counter else None
        macs = [macs for site in sites if site.output_bytes >= 0 and (macs := site.macs())]
        by_site = counted.by_site if counted else None
        return LayerTrace(
            outside_s=None if self._failure and not calls else max(0.0, wall_s - phases.in_models_s()),
            phases=phases.totals(wall_s),
            traced_share=self._gpu.share_sampled(),
            overhead_s=self._slow_path_s + self._timeline.cost_s + (calls and calls * _cost_per_call_s()),
            notes=[*self._notes, *self._gpu.notes(), *self._notes_on({site.device for site in sites})],
            formula_macs=sum(macs) if macs else None,
            counted=counted,
            calls=self.calls,
            make_table=functools.partial(LayerTable, sites, timed, by_site, has_backward=has_backward_by_layer),
            make_other_rows=self._sessions.rows,
            make_spans=functools.partial(spans_from, self.spans.copy(), self._home.number, started_at),
        )

    def _notes_on(self, devices: set[object]) -> list[Note]:
        notes = []
        if self._failure:
            text = f"Some layer figures are missing, because tracing failed ({self._failure})."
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
        if queued := sorted(name for name in map(str, devices) if name.startswith(("mps", "xpu", "xla"))):
            text = f"On {', '.join(queued)}, a layer's time is the time to queue its work, not to run it."
            notes.append(warning("queue_times", text))
        return notes


@functools.cache
def _cost_per_call_s() -> float:
    """What counting one call takes on this machine. It uses a tracer of its own, and patches nothing."""
    torch, clock = sys.modules["torch"], clocks.Clock()
    tracer = LayerTracer(clock, GpuTimeline(clock), is_exact=True)
    tracer.prepare(torch)
    tracer.is_listening = True
    module, value = torch.nn.Identity(), torch.empty(1, device="cpu")
    call = tracer.wrap(lambda _, output: output)
    with torch.no_grad():
        for _ in range(80):  # the first calls of a loop cost more
            call(module, value)
        return min(timeit.repeat(lambda: call(module, value), number=10, repeat=5)) / 10
