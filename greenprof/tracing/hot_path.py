"""The function that runs on every module call. It is one long function, because a Python call would double its cost."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from greenprof._util.patching import hide_this_frame
from greenprof.torch_utils import compat
from greenprof.tracing.backward import NodeOwners
from greenprof.tracing.events import ThreadState, ThreadStates
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.interception import ModuleCall

if TYPE_CHECKING:
    from torch.nn import Module

Args = tuple[object, ...]
Kwargs = dict[str, object]

MOST_SPANS = 4000  # after these, only as many outermost calls again are kept


class HotPathTracer(Protocol):
    """What the hot path needs of the layer tracer."""

    is_listening: bool
    now: Callable[[], float]
    local: ThreadStates
    owners: NodeOwners
    spans: list[object]
    span_room: int

    def site_for(self, module: Module, thread: ThreadState) -> CallSite | None: ...
    def begin(
        self, thread: ThreadState, site: CallSite, module: Module, args: Args, kwargs: Kwargs, records_graph: bool
    ) -> tuple[CallSite, float]: ...
    def end(self, thread: ThreadState, site: CallSite, caller: CallSite, began: float, ended: float) -> None: ...
    def end_recorded_call(
        self, thread: ThreadState, site: CallSite, caller: CallSite, args: Args, output: object
    ) -> None: ...
    def failed(self, error: Exception) -> None: ...


def counting_call(tracer: HotPathTracer, inner: ModuleCall) -> ModuleCall:
    """Makes a `Module.__call__` that counts and times the call. Whatever it needs is looked up here, once."""
    torch = sys.modules["torch"]
    is_grad_enabled = torch.is_grad_enabled
    is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    compiler_callback = compat.compiler_callback_reader()
    jit_state = compat.JIT_TRACING_STATE.get(type(None))
    compiler, compiling_flag = vars(compat.COMPILING_FLAG.owner()), compat.COMPILING_FLAG.name
    hooks_1, hooks_2, hooks_3, hooks_4 = compat.HOOK_TABLES
    global_1, global_2, global_3, global_4 = compat.global_hook_tables()
    compiled_call = compat.COMPILED_CALL
    is_innermost = compat.is_torchs_own_call(inner)
    now, local, spans, note_owner = tracer.now, tracer.local, tracer.spans, tracer.owners.note

    def __call__(self: Module, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_tracing():
            return inner(self, *args, **kwargs)
        try:  # this costs nothing until something raises
            thread = local.thread
            caller = thread.site
            site = caller.callees.get(id(self))
            if compiler_callback() is not None or jit_state() is not None:
                site = None
            elif site is None or site.takes_slow_path or not site.calls or site.module() is not self:
                if not tracer.is_listening or compiler.get(compiling_flag):
                    site = None
                elif site is None or site.module() is not self:
                    site = tracer.site_for(self, thread)
            records_graph = is_grad_enabled()
        except Exception as error:
            tracer.failed(error)
            site = None
        if site is None:
            try:
                return inner(self, *args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise

        own = self.__dict__
        output: Any = None
        if site.takes_slow_path or thread.events is not None:
            site, began = tracer.begin(thread, site, self, args, kwargs, records_graph)
        else:
            began = now()
        try:
            thread.site = site
            if records_graph:
                try:
                    note_owner(thread, site)
                except Exception as error:
                    tracer.failed(error)
            if not (is_innermost and site.is_direct):
                output = inner(self, *args, **kwargs)
            elif (
                own[hooks_1]
                or own[hooks_2]
                or own[hooks_3]
                or own[hooks_4]
                or global_1
                or global_2
                or global_3
                or global_4
                or compiled_call in own
            ):
                output = compat.call_with_hooks(self)(*args, **kwargs)
            else:  # torch would only call `forward`. Going there directly pays for much of our own work.
                output = self.forward(*args, **kwargs) if kwargs else self.forward(*args)
            return output
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            thread.site = caller
            if tracer.is_listening:  # a call that outlasts the block must not change its result
                ended = now()
                elapsed_s = ended - began
                site.calls += 1
                site.gross_s += elapsed_s
                caller.children_s += elapsed_s
                try:
                    if site.takes_slow_path or thread.events is not None:
                        tracer.end(thread, site, caller, began, ended)
                    if tracer.span_room > 0:
                        tracer.span_room -= 1
                        spans.extend((site, began, ended, thread.number))
                    try:
                        if own["training"]:
                            site.training = True
                        # An output that is no larger than an earlier one need not be measured.
                        largest_bytes = site.recorded_bytes if records_graph else site.output_bytes
                        if type(output) is site.plain_type:
                            is_usual = output.nbytes <= largest_bytes
                        else:
                            is_usual = type(output) is tuple and site.is_usual_tuple(output, largest_bytes)
                    except (KeyError, RuntimeError):  # a scripted module, or a sparse tensor
                        is_usual = False
                    if is_usual:
                        if site.macs_per_output:
                            # With `+=`, another thread's addition during the call would be lost.
                            site.output_elements = output.numel() + site.output_elements
                    elif output is not None and site.add_output(self, args, kwargs, output, records_graph):
                        thread.has_new_output = True
                    if records_graph:
                        tracer.end_recorded_call(thread, site, caller, args, output)
                except Exception as error:
                    tracer.failed(error)

    return __call__
