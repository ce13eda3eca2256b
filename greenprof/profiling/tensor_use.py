"""What a profile's tensors took: with `memory=True` all of them, and otherwise those that the models hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from greenprof.errors import is_out_of_memory
from greenprof.memory import allocations_rows
from greenprof.memory.out_of_memory import describe_failure
from greenprof.memory.tracker import MemoryTracker
from greenprof.profiling.instruments import Instruments
from greenprof.results.records.deferred import Deferred
from greenprof.results.records.memory import MemoryRow, OutOfMemory, Peak
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.units import quantity
from greenprof.tracing.layer_table import LayerTrace, name_without_table


@dataclass(frozen=True)
class TensorUse:
    rows: Sequence[MemoryRow] = ()
    peak: Peak | None = None
    peak_bytes: int | None = None
    notes: list[Note] = field(default_factory=list)


def tensor_use(parts: Instruments, trace: LayerTrace | None) -> TensorUse:
    if parts.tracer is None or trace is None:
        return TensorUse()
    if parts.follower is None:
        return TensorUse(
            Deferred(functools.partial(allocations_rows.of_model_state, parts.tracer.state.largest, trace.name_of))
        )
    steps = parts.follower.peak_steps()
    found = allocations_rows.peak_of(steps, trace.name_of)
    notes = _notes(parts.follower, trace, found[1] if found else 0)
    if found is None:
        text = (
            "No tensor was made or used. To see which variables hold arrays and DataFrames, use `gp.memory_in_use()`."
        )
        return TensorUse(notes=notes or [info("no_tensors", text)])
    return TensorUse(allocations_rows.at_peak(steps, trace.name_of), *found, notes)


def out_of_memory(parts: Instruments, trace: LayerTrace | None, error: BaseException | None) -> OutOfMemory | None:
    cause = next((one for one in (error, error and error.__cause__) if one and is_out_of_memory(one)), None)
    if cause is None:
        return None
    name_of = trace.name_of if trace else name_without_table
    return describe_failure(cause, parts.tracer, parts.follower, parts.line_finder, name_of)


def _notes(follower: MemoryTracker, trace: LayerTrace, peak_bytes: int) -> list[Note]:
    members = trace.calls.modules.members
    unseen = []
    if follower.has_met_compiled_code or any(member.type.endswith("(compiled)") for member in members):
        unseen.append("the buffers inside compiled code (profile the model uncompiled to see them)")
    if any(isinstance(key, tuple) for member in members for key in member.weights):
        unseen.append("weights that are packed for quantised kernels")
    if follower.peak_with_workspace > 1.05 * peak_bytes:
        unseen.append(f"about {quantity(follower.peak_with_workspace - peak_bytes, 'B')} inside torch's fused kernels")
    if follower.has_trained_elsewhere:
        unseen.append("the temporaries of training in another thread (open the profile in that thread)")
    if follower.failure:
        unseen.append(f"some tensors, because following them failed ({follower.failure})")
    text = f"The peak of tensors is a lower bound. It leaves out {' and '.join(unseen)}."
    return [warning("memory_incomplete", text)] if unseen else []
