"""Makes a `Run` from what a profile's instruments have gathered."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from greenprof.analysis import steps as step_summary
from greenprof.analysis.breakdown import round_s
from greenprof.analysis.forecast import energy_per_token_j
from greenprof.errors import describe, is_out_of_memory
from greenprof.memory import allocations
from greenprof.memory.out_of_memory import describe_out_of_memory
from greenprof.memory.tracker import MemoryTracker
from greenprof.profiling.instruments import Instruments
from greenprof.profiling.window import Window
from greenprof.results.metered import metered_fields, sampled_metrics
from greenprof.results.records.deferred import Deferred
from greenprof.results.records.layers import Exactness, LayerRow, with_attributed_energy
from greenprof.results.records.memory import MemoryRow, OutOfMemory, Peak, Place, in_words
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.steps import Generation, StepRow, Symptoms
from greenprof.results.records.usage import Usage
from greenprof.results.result import add_notes
from greenprof.results.run import Run, RunRecords, RunStatus
from greenprof.results.units import quantity
from greenprof.system import memory_limit
from greenprof.system.ceilings import Ceilings, ceilings_of, with_bounds
from greenprof.system.machine import parent_ids
from greenprof.torch_utils import devices
from greenprof.totals.merge import with_ranks
from greenprof.tracing.layer_table import FlopCount, LayerTrace, name_without_table
from greenprof.tracing.stacks.functions import called_lines, function_tables, waits_in_collectives
from greenprof.tracing.steps.table import StepTable


def finished(unfinished: Run, parts: Instruments, window: Window, error: BaseException | None) -> Run:
    """Makes the run of a block that has ended. `unfinished` gives its name and its date."""
    began_at = parts.clock.now()
    with window.failures.contained("Reading the GPU's times"):  # the block may have left CUDA in an error state
        parts.gpu.read(wait=True)
    if parts.state:
        with window.failures.contained("Counting the weights"):
            parts.state.block_ended()
    wall_s = window.stopped_at - window.started_at
    window.failures.attempt("Profiling child processes", parts.children.collect, window.start_date, wall_s)
    run = _assembled(unfinished, parts, window, window.stopped_at, _status_of(error), error)
    if parts.children.runs:
        run = window.failures.attempt("Merging the ranks", with_ranks, run, parts.children.runs) or run
    run.overhead_s += parts.clock.now() - began_at
    return run


def so_far(unfinished: Run, parts: Instruments, window: Window, place: Place) -> Run:
    """Makes the run of a block that is still going on, without what only the work's own thread may read."""
    run, room = _assembled(unfinished, parts, window, parts.clock.now(), "running", None), memory_limit.read()
    text = (
        f"When it was saved, the block was {in_words(place) or 'running'}. Memory in use was "
        f"{quantity(room.used_bytes, 'B')} of {quantity(room.limit_bytes, 'B')}."
    )
    add_notes(run, [warning("last_place", text)])
    return run


def _status_of(error: BaseException | None) -> RunStatus:
    if error is None or isinstance(error, GeneratorExit):
        return "ok"
    if isinstance(error, SystemExit):
        return "ok" if error.code in (None, 0) else "error"
    return "error" if isinstance(error, Exception) else "interrupted"


def _assembled(
    unfinished: Run, parts: Instruments, window: Window, until: float, status: RunStatus, error: BaseException | None
) -> Run:
    """Builds the run from every instrument. One that fails costs only its own figures."""
    options, has_ended = parts.options, status != "running"
    failures = window.failures
    trace = failures.attempt("Tracing", parts.trace, window.started_at, until)
    usage, operators, lines = window.usage(until), parts.operators if has_ended else None, window.lines
    compiling_s: dict[str, float] = dict(parts.compilations.phases_s)
    phases = (
        {name: max(0.0, time_s - compiling_s.get(name, 0.0)) for name, time_s in trace.phases.items()} if trace else {}
    )
    energy_j = usage.energy.energy_j
    items = None if options.items is None else float(options.items)
    handled = items if status == "ok" else None  # a block that stopped early did not handle them all
    table = (
        failures.attempt("Finding the steps", parts.steps.finished if has_ended else parts.steps.so_far) or StepTable()
    )
    steps = table.rows(window.started_at, has_phases=bool(phases), has_flops=options.roofline)
    use, operator_rows, parents = _HardwareUse(), [], failures.attempt("Describing the machine", parent_ids)
    with failures.contained("Counting FLOPs"):
        use = _hardware_use(trace, steps, may_measure=status == "ok") if trace else use
    with failures.contained("Reading the operators"):
        operator_rows = operators.rows(trace.row_at if trace else lambda _: None) if operators else []
    generation = symptoms = failure = None
    tensors = _TensorUse()
    with failures.contained("Reading the tensors' memory"):
        tensors = _tensor_use(parts, trace)
        failure = _out_of_memory(parts, trace, error)
    if has_ended:
        with failures.contained("Reading the counts of tokens and padding"):  # they may be on a GPU
            generation, symptoms = parts.generation.totals(), _symptoms(parts, table)
    line_rows = list(lines.rows()) if lines else []
    with failures.contained("Reading the lines of your functions"):
        line_rows += called_lines(parts.stacks, lines.file, usage.wall_s) if lines else []
    waits_s = failures.attempt("Timing the waits for other ranks", _waits_s, parts, steps, window)
    usage = dataclasses.replace(usage, notes=list(dict.fromkeys([*usage.notes, *failures.notes])))
    is_steady = step_summary.steady_moments(steps, window.started_at)
    tables = functools.cache(functools.partial(function_tables, parts.stacks, is_steady, parts.children.stacks))
    # Sampling takes the GIL and a core, which holds the work up unless that is waiting anyway.
    own_cpu_s = usage.cpu_s - (usage.children_cpu_s or 0.0)
    sampling_s = window.sampler.cpu_s * min(1.0, max(0.0, own_cpu_s) / (usage.wall_s or 1.0))
    records = RunRecords(
        layers=Deferred(functools.partial(_layer_rows, trace, use, usage)) if trace else (),
        steps=steps,
        recurring_overhead_s=sampling_s + (trace.recurring_overhead_s if trace else 0.0),
        compilations=parts.compilations.rows(window.started_at),
        recompile_limit=parts.compilations.recompile_limit,
        waits_s=waits_s or {},
        pauses=table.pauses(window.started_at),
        steps_per_epoch=table.steps_per_epoch(step_summary.main_kind(steps)),
        functions=Deferred(lambda: tables()[0]),
        call_paths=Deferred(lambda: tables()[1]),
        stack_samples=parts.stacks.count,
        generation=generation,
        symptoms=symptoms,
        flops_exactness=use.exactness,
        memory=tensors.rows,
        peak=tensors.peak,
        out_of_memory=failure,
        spans=Deferred(trace.spans) if trace and has_ended else (),
        ops=operator_rows,
        lines=line_rows,
        energy=usage.energy.domains,
        grid=usage.energy.grid,
        process_energy_note=usage.energy.process_note,
        servers=usage.servers,
        parent_ids=parents or (),
        estimate_idle_w=usage.energy.estimate.idle_w if usage.energy.estimate else None,
        gpus=usage.gpus,
        timeline=usage.timeline,
        sampled_metrics=sampled_metrics(usage),
        note_details=[
            *usage.notes,
            *(trace.notes if trace else ()),
            *(operators.notes() if operators else ()),
            *(lines.notes() if lines else ()),
            *parts.token_notes,
            *use.notes,
            *tensors.notes,
            *_notes_on(steps, parts),
        ],
    )
    run = Run(
        name=unfinished.name,
        created=unfinished.created,
        status=status,
        error=describe(error) if error is not None and status != "ok" else None,
        started_at=window.start_date,
        wall_s=usage.wall_s,
        cpu_s=usage.cpu_s,
        children_cpu_s=usage.children_cpu_s,
        server_cpu_s=usage.server_cpu_s,
        server_energy_j=usage.energy.server_j,
        children_peak_rss_bytes=usage.children_peak_rss_bytes,
        peak_tensor_bytes=tensors.peak_bytes,
        outside_s=trace.outside_s if trace else None,
        forward_s=phases.get("forward"),
        backward_s=phases.get("backward"),
        optimizer_s=phases.get("optimizer"),
        data_s=phases.get("data"),
        other_s=phases.get("other"),
        compile_s=sum(compiling_s.values(), 0.0),
        traced_share=trace.traced_share if trace else None,
        items=items,
        items_per_s=handled / usage.wall_s if handled else None,
        energy_j=energy_j,
        process_energy_j=usage.energy.process_j,
        energy_per_item_j=energy_j / handled if handled and energy_j is not None else None,
        step_s=step_summary.mean_s(step_summary.steady_steps(steps)),
        flops=use.flops,
        mfu=use.mfu,
        peak_flops_per_s=use.ceilings.flops_per_s if use.ceilings else None,
        peak_bytes_per_s=use.ceilings.bytes_per_s if use.ceilings else None,
        overhead_s=window.started_at - parts.entered_at + window.sampler.cpu_s + (trace.overhead_s if trace else 0.0),
        records=records,
        **metered_fields(usage),
    )
    run.round_s = round_s(run)
    return _with_token_figures(run, generation, parts) if generation else run


def _waits_s(parts: Instruments, steps: Sequence[StepRow], window: Window) -> dict[str, float]:
    """Gives a rank's waits for the others, by phase. Those before its first step are part of starting up."""
    in_backward_s = parts.tracer.wait_s if parts.tracer else None
    if in_backward_s is None and not devices.is_distributed():
        return {}
    since = window.started_at + (steps[0].start_s if steps else 0.0)
    return waits_in_collectives(parts.stacks, since) | {"backward": in_backward_s or 0.0}


def _notes_on(steps: list[StepRow], parts: Instruments) -> list[Note]:
    notes, kinds = [], {row.kind for row in steps}
    if parts.inputs.worker_pids - parts.children.pids:
        text = (
            "The DataLoader's workers began before this profile, so their functions are not in it. To see them, make "
            "the DataLoader inside the profiled block."
        )
        notes.append(info("workers_began_earlier", text))
    if any(row.reason == "counted" for row in steps if row.kind in ("prefill", "decode")):
        text = "Counting FLOPs slowed the generation. For its true speed, profile it without the roofline."
        notes.append(warning("tokens_slowed", text))
    elif parts.tensors and "decode" in kinds:
        text = "Following the tensors slowed the generation. For its true speed, profile it without that option."
        notes.append(warning("tokens_slowed", text))
    return notes


def _with_token_figures(run: Run, generation: Generation, parts: Instruments) -> Run:
    decoding = [row for row in run.records.steps if row.kind == "decode"]
    decode_s = generation.decode_s
    if any(row.reason == "sampled" for row in decoding):  # the tokens that were timed layer by layer took longer
        undisturbed_s = step_summary.mean_s([row for row in decoding if row.reason != "sampled"])
        decode_s = min(decode_s, (undisturbed_s or 0.0) * generation.decode_steps or decode_s)
    has_tokens = generation.tokens and generation.wall_s
    return dataclasses.replace(
        run,
        first_token_s=parts.generation.first_token_s(),
        inter_token_s=decode_s / generation.decode_steps if generation.decode_steps else None,
        prefill_s=generation.prefill_s,
        decode_s=generation.decode_s,
        tokens=generation.tokens,
        tokens_per_s=generation.tokens / (generation.wall_s - generation.decode_s + decode_s) if has_tokens else None,
        energy_per_token_j=energy_per_token_j(run)[0],
        kv_cache_bytes=parts.generation.cache_bytes,
    )


def _symptoms(parts: Instruments, table: StepTable) -> Symptoms | None:
    """Gathers the counts that the advice rests on."""
    if parts.tracer is None:
        return None
    return Symptoms(
        positions=parts.inputs.positions,
        padded_positions=parts.inputs.padded_positions(),
        cached_calls=parts.inputs.cached_calls,
        evaluations_with_graph=table.unused_graphs,
        evaluation_with_graph_s=table.unused_graph_s,
        worker_starts=parts.inputs.worker_starts,
        workers=parts.inputs.workers,
        has_unfused_adam=parts.inputs.has_unfused_adam,
        state_shape=parts.inputs.state_shape,
        worker_start_s=parts.inputs.worker_start_s,
    )


@dataclass(frozen=True)
class _HardwareUse:
    """A run's FLOPs, and with `roofline=True` their rate beside this machine's peak."""

    flops: int | None = None
    exactness: Exactness | None = None
    mfu: float | None = None
    ceilings: Ceilings | None = None
    notes: list[Note] = field(default_factory=list)


def _hardware_use(trace: LayerTrace, steps: Sequence[StepRow], *, may_measure: bool) -> _HardwareUse:
    """Works out the FLOPs and the MFU. `may_measure` allows timing the machine's ceilings, which takes a while."""
    counted = trace.counted
    if counted is None:
        return _HardwareUse(2 * trace.formula_macs, "lower bound") if trace.formula_macs else _HardwareUse()
    if not counted.flops or not counted.device:
        text = "No FLOPs were counted: torch ran no matrix product, convolution or attention that greenprof could see."
        return _HardwareUse(notes=[*counted.notes, warning("flops_missing", text)])
    notes = list(counted.notes)
    of_convolutions = sum(work.flops for site, work in counted.by_site.items() if "Conv" in site.member.type)
    is_convolutional = 2 * of_convolutions > counted.flops
    ceilings = None
    if may_measure:
        ceilings = ceilings_of(counted.device, counted.dtype, notes, is_convolutional=is_convolutional)
    usual = step_summary.steady_steps(steps)
    flops, wall_s = sum(row.flops or 0 for row in usual), sum(row.wall_s for row in usual)
    if reason := _why_no_mfu(steps, flops, counted):
        notes.append(info("mfu_unknown", f"The MFU is unknown. {reason}"))
    mfu = flops / wall_s / ceilings.flops_per_s if ceilings and wall_s and not reason else None
    return _HardwareUse(counted.flops, counted.exactness, mfu, ceilings, notes)


def _why_no_mfu(steps: Sequence[StepRow], steady_flops: int, counted: FlopCount) -> str:
    """Gives the reason why there is no MFU, or an empty string if there can be one."""
    if counted.has_several_gpus:
        return "The work ran on several GPUs, and the peak is that of one. Profile one process per GPU."
    if not steps:
        return "It is a rate in the steady steps, and no steps were found. Call `gp.step()` at the end of each."
    if not step_summary.steady_steps(steps) and counted.depends_on_values:
        return (
            "The model's work depends on the values in its tensors, so every step was counted, and slowed by that. "
            "Divide `flops` by the time of a profile without the roofline."
        )
    if not step_summary.steady_steps(steps):
        return (
            "Every step had a new shape, and so was slowed by counting. "
            "Run more steps, repeat the same inputs, or pad them to a few fixed lengths."
        )
    return "" if steady_flops else "The steady steps had no FLOPs that could be counted."


def _layer_rows(trace: LayerTrace, use: _HardwareUse, usage: Usage) -> list[LayerRow]:
    rows = with_bounds(trace.rows, use.ceilings) if use.ceilings else trace.rows
    return with_attributed_energy(rows, usage.energy.energy_j, usage.wall_s)


@dataclass(frozen=True)
class _TensorUse:
    """The memory of a profile's tensors: with `memory=True` all of them, and otherwise those that the models hold."""

    rows: Sequence[MemoryRow] = ()
    peak: Peak | None = None
    peak_bytes: int | None = None
    notes: list[Note] = field(default_factory=list)


def _tensor_use(parts: Instruments, trace: LayerTrace | None) -> _TensorUse:
    if parts.state is None or trace is None:
        return _TensorUse()
    if parts.tensors is None:
        return _TensorUse(
            Deferred(functools.partial(allocations.rows_of_model_state, parts.state.largest, trace.name_of))
        )
    steps = parts.tensors.peak_steps()
    found = allocations.peak_of(steps, trace.name_of)
    notes = _notes_on_tensors(parts.tensors, trace, found[1] if found else 0)
    if parts.state.has_made_state_in_its_only_step():
        text = (
            "The optimizer made its state in the only step, so later steps will peak higher, by up to that state's "
            "size. Profile two steps."
        )
        notes.append(warning("one_step", text))
    if found is None:
        text = (
            "No tensor was made or used. To see which variables hold arrays and DataFrames, use `gp.memory_in_use()`."
        )
        return _TensorUse(notes=notes or [info("no_tensors", text)])
    return _TensorUse(allocations.at_peak(steps, trace.name_of), *found, notes)


def _notes_on_tensors(tracker: MemoryTracker, trace: LayerTrace, peak_bytes: int) -> list[Note]:
    """Warns of the memory that the tracker could not see."""
    members = trace.calls.modules.members
    unseen = []
    if tracker.has_met_compiled_code or any(member.is_compiled for member in members):
        unseen.append("the buffers inside compiled code (profile the model uncompiled to see them)")
    if any(isinstance(key, tuple) for member in members for key in member.weights):
        unseen.append("weights that are packed for quantised kernels")
    if tracker.peak_with_workspace > 1.05 * peak_bytes:
        unseen.append(f"about {quantity(tracker.peak_with_workspace - peak_bytes, 'B')} inside torch's fused kernels")
    if tracker.has_trained_elsewhere:
        unseen.append("the temporaries of training in another thread (open the profile in that thread)")
    if tracker.failure:
        unseen.append(f"some tensors, because following them failed ({tracker.failure})")
    text = f"The peak of tensors is a lower bound. It leaves out {' and '.join(unseen)}."
    return [warning("memory_incomplete", text)] if unseen else []


def _out_of_memory(parts: Instruments, trace: LayerTrace | None, error: BaseException | None) -> OutOfMemory | None:
    """Describes the failure, if the block ended because memory ran out."""
    cause = next((one for one in (error, error and error.__cause__) if one and is_out_of_memory(one)), None)
    if cause is None:
        return None
    name_of = trace.name_of if trace else name_without_table
    return describe_out_of_memory(cause, parts.tracer, parts.state, parts.tensors, parts.line_finder, name_of)
