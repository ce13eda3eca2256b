"""Where the time of a run or a call went: as one picture, and as a sentence."""

import math
from collections import defaultdict
from typing import Any

from greenprof.analysis.advice import findings_of
from greenprof.analysis.blocks import ATTENTION, MLP, BlockParts
from greenprof.results.metrics import label_of
from greenprof.results.records.memory import as_code
from greenprof.results.records.notes import Finding
from greenprof.results.result import PlainRow as Row
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.page import AMBER, BLUE, GREEN, GREY, PALETTE, SAND, VIOLET, Paragraph, Slice, Split

_TITLE = "Where the time went"
_OUTSIDE = "Outside any model"
_MOST_TYPES = 5
_MOST_LINES = 4
_LEAST_SHARE = 0.01  # a smaller part joins the rest
_ROLE_COLOURS = {ATTENTION: BLUE, MLP: GREEN}
_ROLE_WORDS = {ATTENTION: "attention", MLP: "the MLP"}

# Each phase's colour, and its name as the subject of a sentence.
_PHASES = {
    "forward_s": (GREEN, "The forward pass"),
    "backward_s": (BLUE, "The backward pass"),
    "optimizer_s": (AMBER, "The optimizer step"),
    "data_s": (VIOLET, "Waiting for data"),
    "other_s": (GREY, "Code outside the model"),
}


def sampling_mark(layers: list[Row]) -> str:
    return " (sampled)" if any(row["time_source"] == "sampled" for row in layers) else ""


def times_by_type(layers: list[Row]) -> dict[str, float]:
    """The costliest comes first."""
    times_s: dict[str, float] = defaultdict(float)
    for row in layers:
        times_s[row["type"]] += row["time_s"]
    return dict(sorted(times_s.items(), key=lambda pair: -pair[1]))


def type_colours(layers: list[Row]) -> dict[str, str]:
    return dict(zip(times_by_type(layers), PALETTE[:_MOST_TYPES], strict=False))


def of_run(run: Run, layers: list[Row], blocks: BlockParts | None, lines: list[Row]) -> tuple[Split | None, str]:
    if run.backward_s or run.optimizer_s or run.data_s:
        return _by_phase(run, layers, blocks)
    if layers:
        return of_model(layers, blocks, run.wall_s)
    return _by_line(run, lines)


def of_model(layers: list[Row], blocks: BlockParts | None, wall_s: float) -> tuple[Split | None, str]:
    """By the parts of its repeated blocks where it has such, and otherwise by type of layer."""
    model_s, mark = sum(row["time_s"] for row in layers), sampling_mark(layers)
    whole_s = max(wall_s, model_s)  # layers on several threads can add up to more
    split, sentence = _by_type(layers, wall_s)
    if blocks is None or not model_s:
        return split, sentence
    if blocks.times_s:
        split = Split(_TITLE + mark, "time_s", _block_parts(blocks, model_s, whole_s))
    if model_s >= whole_s / 2:
        clause = _blocks_take(blocks, layers, whole_s, "the time")
        sentence = f"{clause[0].upper()}{clause[1:]}{mark}."
    return split, sentence


def _block_parts(blocks: BlockParts, model_s: float, whole_s: float) -> list[Slice]:
    """A large layer outside the blocks, such as a language model's head, is a part too."""
    times_s = dict(list(blocks.times_s.items())[:_MOST_TYPES])
    for row in sorted(blocks.rest, key=lambda row: -row.time_s)[:2]:
        if row.time_s >= 0.05 * whole_s:
            times_s.setdefault(row.layer or row.model, row.time_s)
    colours = [_ROLE_COLOURS[name] for name in times_s if name in _ROLE_COLOURS]
    spare = (colour for colour in PALETTE if colour not in colours)
    parts = [Slice(name, time_s, _ROLE_COLOURS.get(name) or next(spare)) for name, time_s in times_s.items()]
    parts += [Slice("Other layers", model_s - sum(times_s.values()), SAND), Slice(_OUTSIDE, whole_s - model_s, GREY)]
    return [part for part in parts if part.value > 1e-9 * whole_s]


def _blocks_take(blocks: BlockParts, layers: list[Row], whole_s: float, whole: str) -> str:
    if not blocks.times_s:
        kind, time_s = next(iter(times_by_type(layers).items()))
        return (
            f"the {blocks.copies:,} {blocks.type} blocks take {_share(blocks.time_s, whole_s)} of {whole}, "
            f"and the {_count_of(kind, layers)} {_share(time_s, whole_s)}"
        )
    named = {_ROLE_WORDS.get(name) or as_code(name): time_s for name, time_s in blocks.times_s.items()}
    largest = max(blocks.rest, key=lambda row: row.time_s, default=None)
    if largest and largest.layer and largest.time_s >= 0.15 * whole_s:
        named[as_code(largest.layer)] = largest.time_s
    (first, first_s), *others = sorted(named.items(), key=lambda pair: -pair[1])[:3]
    clauses = [f"{first} takes {_share(first_s, whole_s)} of {whole}"]
    clauses += [f"{name} {_share(time_s, whole_s)}" for name, time_s in others]
    return ", ".join(clauses)


def _by_type(layers: list[Row], wall_s: float) -> tuple[Split | None, str]:
    times_s, mark = times_by_type(layers), sampling_mark(layers)
    model_s = sum(times_s.values())
    if not model_s:
        return None, ""
    whole_s = max(wall_s, model_s)  # layers on several threads can add up to more
    parts = [Slice(kind, times_s[kind], colour) for kind, colour in type_colours(layers).items()]
    parts = [part for part in parts if part is parts[0] or part.value >= _LEAST_SHARE * whole_s]
    top, outside_s = parts[0], whole_s - model_s
    parts.append(Slice("Other layers", sum(list(times_s.values())[len(parts) :]), SAND))
    parts.append(Slice(_OUTSIDE, outside_s, GREY))
    split = Split(_TITLE + mark, "time_s", [part for part in parts if part.value > 0])
    if outside_s > model_s:
        return split, f"Code outside any model takes {_share(outside_s, whole_s)} of the time."
    return split, f"{_layers_take(top.name, layers)} {_share(top.value, whole_s)} of the time{mark}."


def _by_phase(run: Run, layers: list[Row], blocks: BlockParts | None) -> tuple[Split, str]:
    times_s = {tag: time_s for tag in _PHASES if (time_s := getattr(run, tag))}
    parts = [Slice(label_of(tag), time_s, _PHASES[tag][0]) for tag, time_s in times_s.items()]
    top = max(times_s, key=times_s.__getitem__)
    sentence = f"{_PHASES[top][1]} takes {_share(times_s[top], sum(times_s.values()))} of the time"
    by_type = times_by_type(layers)
    model_s = sum(by_type.values())
    if blocks and model_s >= 0.2 * run.wall_s:
        clause = _blocks_take(blocks, layers, model_s, "the model's time")
        sentence += f". {clause[0].upper()}{clause[1:]}{sampling_mark(layers)}"
    elif top in ("forward_s", "backward_s") and model_s:
        kind, time_s = next(iter(by_type.items()))
        subject = _layers_take(kind, layers).replace("The ", "the ", 1)
        sentence += f", and {subject} {_share(time_s, model_s)} of the model's time{sampling_mark(layers)}"
    return Split(_TITLE, "time_s", parts), sentence + "."


def _by_line(run: Run, lines: list[Row]) -> tuple[Split | None, str]:
    ranked = sorted((row for row in lines if row["wall_s"]), key=lambda row: -row["wall_s"])
    is_waiting = run.wall_s >= 0.02 and run.cpu_s + (run.children_cpu_s or 0) < 0.3 * run.wall_s
    waiting = ", and the CPU was idle for most of it" * is_waiting
    if len(lines) < 2 or not ranked:
        return None, f"This took {quantity(run.wall_s, 's')}{waiting}."
    whole_s = max(run.wall_s, sum(row["wall_s"] for row in ranked))
    large = [row for row in ranked[:_MOST_LINES] if row is ranked[0] or row["wall_s"] >= _LEAST_SHARE * whole_s]
    parts = [Slice(f"Line {row['line']}", row["wall_s"], colour) for row, colour in zip(large, PALETTE, strict=False)]
    parts.append(Slice("The rest", whole_s - sum(part.value for part in parts), GREY))
    source = ranked[0]["source"].strip().replace("`", "'")
    source = source if len(source) <= 50 else source[:49] + "…"
    sentence = f"{parts[0].name}, `{source}`, takes about {_share(parts[0].value, whole_s)} of the time{waiting}."
    return Split(f"{_TITLE} (sampled)", "time_s", [part for part in parts if part.value > 0]), sentence


def _count_of(kind: str, layers: list[Row]) -> str:
    count = sum(row["type"] == kind for row in layers)
    return f"{count:,} {kind} layers" if count > 1 else f"{kind} layer"


def _layers_take(kind: str, layers: list[Row]) -> str:
    subject = _count_of(kind, layers)
    return f"The {subject} {'take' if subject.endswith('layers') else 'takes'}"


def _share(part: float, whole: float) -> str:
    return quantity(part / whole, "share")


def saving(finding: Finding) -> str:
    parts = [quantity(value, unit) for value, unit in [(finding.saving_s, "s"), (finding.saving_bytes, "B")] if value]
    return f"Could save at most {' and '.join(parts)}." if parts else ""


def next_step_and_notes(result: Any, split: Split | None, otherwise: str) -> tuple[str, list[Paragraph]]:
    """The next step is the action that could save most time. Its note then does not repeat it."""
    found = findings_of(result)
    if getattr(result.records, "out_of_memory", None) and found:
        return found[0].action, [Paragraph(_as_remedy(row), lead=row.finding) for row in found]
    top = found[0] if found and found[0].saving_s else None
    notes = [
        Paragraph(
            " ".join(filter(None, [row.evidence, saving(row), "" if row is top else row.action])), lead=row.finding
        )
        for row in found
    ]
    if top is None:
        return otherwise, notes
    # A finding about the largest part needs no introduction, since the answer has just named that part.
    largest_s = max(part.value for part in split.parts) if split else 0.0
    is_named = math.isclose(top.saving_s or 0.0, largest_s, rel_tol=0.01)
    return top.action if is_named else f"{top.finding}. {top.action}", notes


def _as_remedy(row: Finding) -> str:
    saved = f" This would save about {quantity(row.saving_bytes, 'B')}." if row.saving_bytes else ""
    return f"{row.evidence}{saved} {row.action}"
