"""Words the answer at the top of a page: where the time went, as a bar and a sentence, and what to do next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis import time_split
from greenprof.analysis.advice import findings_of
from greenprof.analysis.blocks import ATTENTION, MLP, BlockParts, block_parts
from greenprof.analysis.breakdown import seconds_by_part
from greenprof.analysis.compiling import recompiling
from greenprof.analysis.ranks import straggler_of
from greenprof.analysis.time_split import ModelTime
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.memory import as_code, quoted
from greenprof.results.records.notes import Finding
from greenprof.results.result import Result
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.page import (
    BLUE,
    GREEN,
    GREY,
    PALETTE,
    PART_COLOURS,
    PHASE_COLOURS,
    SAND,
    Paragraph,
    Slice,
    Split,
    capitalised,
    layer_label,
)
from greenprof.views.sections.layers import sampling_mark

_TITLE = "Where the time went"
_NOTABLE_SETUP = 0.1  # of the time
_ROLE_COLOURS = {ATTENTION: BLUE, MLP: GREEN}
_ROLE_WORDS = {ATTENTION: "attention", MLP: "the MLP"}
_TAB_OF_PART = dict.fromkeys(["forward", "backward"], "Layers") | {"compile": "Compilations", "wait": "Ranks"}
_TAB_OF_PART |= dict.fromkeys(["optimizer", "evaluation", "prefill"], "Steps")
# Each part's label, and its name as the subject of a sentence.
PART_NAMES = {
    "setup": ("Set-up", "Set-up, before the steady steps,"),
    "compile": ("Compiling", "Compiling"),
    "wait": ("Waiting for other ranks", "Waiting for other ranks"),
    "data": ("Waiting for data", "Waiting for data"),
    "forward": ("Forward", "The forward pass"),
    "backward": ("Backward", "The backward pass"),
    "optimizer": ("Optimizer step", "The optimizer step"),
    "prefill": ("Prefill", "The prefill"),
    "rollout": ("Rollouts", "Collecting rollouts"),
    "evaluation": ("Evaluation", "Evaluation"),
    "other": ("Everything else", "Everything outside the model"),
}


class Account(NamedTuple):
    """Says where the time went: as a bar, as a sentence and one that goes deeper, and the tab that has the rest."""

    split: Split | None
    sentence: str
    tab: str = ""
    deeper: str = ""


def time_of_run(run: Run) -> Account:
    """Accounts for a run's time: by the parts of its loop, or else by layer, or else by line."""
    layers = time_split.slowest_rank_layers(run)
    parts_s = {part: time_s for part, time_s in seconds_by_part(run).items() if time_s}
    has_phases = run.backward_s or run.optimizer_s or run.data_s or (run.compile_s or 0) > _NOTABLE_SETUP * run.wall_s
    if time_split.has_queue_times(run):
        if run.forward_s is None:
            return Account(
                None, f"This took {quantity(run.wall_s, 's')}, which has no split since the device queues its work."
            )
        return _by_part(parts_s, (), run.wall_s)
    if has_phases or (layers and parts_s.get("setup", 0.0) > _NOTABLE_SETUP * run.wall_s):
        return _by_part(parts_s, layers, run.wall_s)
    return time_of_model(layers, time_split.layers_whole_s(run), run.wall_s) if layers else _by_line(run)


def compile_sentence(run: Run) -> str:
    """Says whether a notable compile time is paid once, or keeps coming."""
    if (run.compile_s or 0.0) <= _NOTABLE_SETUP * run.wall_s:
        return ""
    if not (again := recompiling(run)):
        return f"The {quantity(run.compile_s, 's')} of compiling is paid once."
    last = again.rows[-1]
    outlook = (
        "and that keeps coming"
        if again.keeps_coming
        else "until torch gave up"
        if again.fallback
        else "and then no more"
    )
    return f"{as_code(last.function)} was recompiled {len(again.rows):,} times, {outlook}: {last.reason}."


def server_sentence(run: Run) -> str:
    """Names the local servers that did a notable part of the work."""
    if (run.server_cpu_s or 0.0) < 0.1 * run.wall_s or not run.wall_s:
        return ""
    cores = (run.server_cpu_s or 0.0) / run.wall_s
    return f"Meanwhile, a local server ({', '.join(run.records.servers)}) kept {cores:.1f} cores busy."


def straggler_sentences(run: Run) -> list[str]:
    """Names the rank that the others wait for, and says what it does meanwhile."""
    if not (slow := straggler_of(run)):
        return []
    cause = f", mostly in {quoted(slow.cause.name)}" if slow.cause else ""
    return [
        f"Rank {slow.rank} is the straggler: the others wait for it {slow.wait_share:.0%} of the time after set-up.",
        f"It spends {quantity(slow.excess_s, 's')} more than they do on {PART_NAMES[slow.part][0].lower()}{cause}.",
    ]


def time_of_model(layers: Sequence[LayerRow], wall_s: float, shown_s: float | None = None) -> Account:
    """Accounts for a model's time: by the parts of its repeated blocks, or else by type of layer.

    Where threads overlap, `wall_s` is their time together, and the bar is scaled to add up to `shown_s`.
    """
    times, blocks, mark = time_split.split_by_type(layers, wall_s), block_parts(layers), sampling_mark(layers)
    if not times.model_s:
        return Account(None, "")
    if blocks and blocks.times_s:
        split = _model_split(time_split.split_by_block_part(blocks, layers, wall_s), _ROLE_COLOURS, mark)
    else:
        split = _model_split(times, {}, mark)
    if shown_s:
        parts = [Slice(part.name, part.value * shown_s / times.whole_s, part.colour) for part in split.parts]
        split = Split(split.title, split.metric, parts)
    if times.outside_s > times.model_s:
        sentence = f"{PART_NAMES['other'][1]} takes {_share(times.outside_s, times.whole_s)} of the time."
        return Account(split, sentence, "Functions")
    clause = _blocks_take(blocks, layers, times.whole_s) if blocks else _top_type_takes(layers, times.whole_s)
    return Account(split, f"{capitalised(clause)}{mark}.", "Layers")


def _model_split(times: ModelTime, fixed_colours: dict[str, str], mark: str) -> Split:
    taken = [fixed_colours.get(name) for name in times.parts_s]
    spare = (colour for colour in PALETTE if colour not in taken)
    parts = [Slice(name, time_s, fixed_colours.get(name) or next(spare)) for name, time_s in times.parts_s.items()]
    parts += [Slice("Other layers", times.other_layers_s, SAND), Slice(PART_NAMES["other"][0], times.outside_s, GREY)]
    return Split(_TITLE + mark, "time_s", [part for part in parts if part.value > 1e-9 * times.whole_s])


def _by_part(parts_s: dict[str, float], layers: Sequence[LayerRow], wall_s: float) -> Account:
    parts = [
        Slice(PART_NAMES[part][0], time_s, PART_COLOURS.get(part) or PHASE_COLOURS[f"{part}_s"])
        for part, time_s in parts_s.items()
    ]
    top = max(parts_s, key=parts_s.__getitem__)
    sentence = f"{PART_NAMES[top][1]} takes {_share(parts_s[top], wall_s)} of the time."
    model_s, whole, mark = sum(row.time_s for row in layers), "the model's time", sampling_mark(layers)
    clause = ""
    if model_s >= 0.2 * wall_s and (blocks := block_parts(layers)):
        clause = _blocks_take(blocks, layers, model_s, whole)
    elif top in ("forward", "backward") and model_s:
        clause = _top_type_takes(layers, model_s, whole)
    deeper = clause and f"{capitalised(clause)}{mark}."
    return Account(Split(_TITLE, "time_s", parts), sentence, _TAB_OF_PART.get(top, "Functions"), deeper)


def _by_line(run: Run) -> Account:
    lines, whole_s = time_split.time_by_line(run)
    idle = ", and the CPU was idle for most of it" if time_split.was_mostly_idle(run) else ""
    inner = time_split.costliest_called_line(run)
    inside = ""
    if inner and (inner.wall_s or 0.0) >= 0.3 * run.wall_s:
        place = f"Line {inner.line} of {as_code(inner.function or '')}, {quoted(inner.source.strip(), 50)},"
        inside = f"{place} takes about {_share(inner.wall_s or 0.0, whole_s)} of the time{idle}."
    if sum(not row.function for row in run.records.lines) < 2 or not lines:
        sentence = inside or f"This took {quantity(run.wall_s, 's')}{idle}."
        return Account(None, sentence, "Lines" if inside else "Functions")
    parts = [Slice(f"Line {row.line}", time_s, colour) for (row, time_s), colour in zip(lines, PALETTE, strict=False)]
    parts.append(Slice("The rest", whole_s - sum(part.value for part in parts), GREY))
    top, top_s = lines[0]
    sentence = f"Line {top.line}, {quoted(top.source.strip(), 50)}, takes about {_share(top_s, whole_s)} of the time"
    split = Split(f"{_TITLE} (sampled)", "time_s", [part for part in parts if part.value > 0])
    return Account(split, inside or f"{sentence}{idle}.", "Lines")


def _blocks_take(blocks: BlockParts, layers: Sequence[LayerRow], whole_s: float, whole: str = "the time") -> str:
    """Gives a clause such as "attention takes 60% of the time, the MLP 30%"."""
    if not blocks.times_s:
        subject, _, time_s = _top_type(layers)
        noun = "modules" if "block" in blocks.type.lower() else "blocks"
        return (
            f"the {blocks.copies:,} {blocks.type} {noun} take {_share(blocks.time_s, whole_s)} of {whole}, "
            f"and {subject} {_share(time_s, whole_s)}"
        )
    named = {_ROLE_WORDS.get(name) or as_code(name): time_s for name, time_s in blocks.times_s.items()}
    largest = max(blocks.rest, key=lambda row: row.time_s, default=None)
    if largest and largest.layer and largest.time_s >= 0.15 * whole_s:
        named[as_code(layer_label(largest.layer, largest.type))] = largest.time_s
    (first, first_s), *others = sorted(named.items(), key=lambda pair: -pair[1])[:3]
    clauses = [f"{first} takes {_share(first_s, whole_s)} of {whole}"]
    clauses += [f"{name} {_share(time_s, whole_s)}" for name, time_s in others]
    return ", ".join(clauses)


def _top_type_takes(layers: Sequence[LayerRow], whole_s: float, whole: str = "the time") -> str:
    """Gives a clause such as "the 4 Linear layers take 80% of the time"."""
    subject, verb, time_s = _top_type(layers)
    return f"{subject} {verb} {_share(time_s, whole_s)} of {whole}"


def _top_type(layers: Sequence[LayerRow]) -> tuple[str, str, float]:
    """Gives the layers of the costliest type as a subject, the verb that agrees with it, and their time."""
    kind, time_s = next(iter(time_split.time_by_type(layers).items()))
    count = sum(row.type == kind for row in layers)
    return (f"the {count:,} {kind} layers", "take", time_s) if count > 1 else (f"the {kind} layer", "takes", time_s)


def _share(part: float, whole: float) -> str:
    return quantity(part / whole, "share")


def saving(finding: Finding) -> str:
    """Words what following a finding would save."""
    parts = [quantity(value, unit) for value, unit in [(finding.saving_s, "s"), (finding.saving_bytes, "B")] if value]
    return f"This would save about {' and '.join(parts)}." if parts else ""


class Advice(NamedTuple):
    """Holds what a headline takes from the findings."""

    next_step: str
    notes: list[Paragraph]
    reason: str = ""  # the evidence for the next step, where that is about the largest part


def advice_on(result: Result, split: Split | None, otherwise: str) -> Advice:
    """Gives the action that could save most time, or else `otherwise`, and a note for each finding."""
    found = findings_of(result)
    if getattr(result.records, "out_of_memory", None) and found:
        return Advice(found[0].action, [Paragraph(_as_remedy(row), lead=row.finding) for row in found])
    top = found[0] if found and found[0].cost_s else None
    notes = [
        Paragraph(
            " ".join(filter(None, [row.evidence, saving(row), "" if row is top else row.action])), lead=row.finding
        )
        for row in found
    ]
    if top is None:
        return Advice(otherwise, notes)
    # A finding about the largest part needs no introduction, since the answer has just named that part.
    largest_s = max(part.value for part in split.parts) if split else 0.0
    is_named = math.isclose(top.cost_s or 0.0, largest_s, rel_tol=0.01)
    if is_named and isinstance(result, Run):
        return Advice(" ".join(filter(None, [top.action, saving(top)])), notes[1:], top.evidence)
    return Advice(top.action if is_named else f"{top.finding}. {top.action}", notes)


def _as_remedy(row: Finding) -> str:
    saved = f" This would save about {quantity(row.saving_bytes, 'B')}." if row.saving_bytes else ""
    return f"{row.evidence}{saved} {row.action}"
