"""Lays out the pages of a `MemoryPlan` and a `MemoryInUse`."""

import math

from greenprof.results.memory import ALL_TOGETHER, DeviceRow, MemoryInUse, MemoryPlan
from greenprof.results.records.memory import quoted
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import UNKNOWN, shown
from greenprof.views.page import (
    BLUE,
    MOST_BARS,
    Block,
    Explorer,
    Figure,
    Page,
    Paragraph,
    Rank,
    Ranking,
    Tab,
    Table,
    known_columns,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import memory
from greenprof.views.sections.memory import size

_LIMITS = "This is predicted from shapes. A process also needs memory for its libraries and its data."
_TOP = 8
_LABELS = {"bytes": "Holds", "own_bytes": "Not shared", "to_free": "To free it"}
_FOOTER = "Memory that several holders share is freed only when the last of them goes."
_GPU_CACHE = "torch keeps freed GPU memory for reuse. To give it to other processes, call `torch.cuda.empty_cache()`."


def memory_plan_page(plan: MemoryPlan) -> Page:
    rows, device = plan.records.memory, plan.device
    inputs = [f"{name} {shown('', shape)}" for name, shape in plan.input_shapes.items()]
    options = _options(plan)
    tabs = [Tab("Options", lambda: options)] * bool(options) + [Tab("Memory", lambda: _plan_tab(plan))]
    peak = f"Tensors would peak at {size(plan.peak_tensor_bytes)}{memory.where(plan.records.peak)}."
    answer, *reasons = filter(None, [_verdict(plan), peak, memory.largest_parts(rows, device)])
    return Page(
        title=plan.name,
        subtitle=" · ".join(filter(None, [device, plan.optimizer, *inputs[:3]])),
        answer=answer,
        reasons=[" ".join([*reasons, *_assumptions(plan)])],
        figures=_plan_figures(plan),
        picture=memory.split_by_kind("What is alive at the peak (estimated)", rows, device),
        next_step=_next_step(plan),
        notes=paragraphs_of(notes_of(plan)),
        tabs=tabs,
        opens="Memory" * (plan.fits is not False),
        tables=options,
        quotes_code=True,
    )


def _verdict(plan: MemoryPlan) -> str:
    on = f" on {'an' if plan.card[0] in 'AHLR' else 'a'} {plan.card}" if plan.card else ""
    if plan.fits is False and (plan.needed_bytes or math.inf) <= (plan.limit_bytes or 0):
        return f"It is too close to the limit to count on{on and ','}{on}."
    return {None: "", True: f"It fits{on}.", False: f"It does not fit{on}."}[plan.fits]


def _assumptions(plan: MemoryPlan) -> list[str]:
    """Says which loop was planned. A plan from before these settings dropped its output."""
    parts = []
    if plan.optimizer:
        keeps = (
            "keeps each output until the next forward pass has ended"
            if plan.keep_output
            else "drops the model's output"
        )
        steps = f"every {plan.accumulation:,} batches" if (plan.accumulation or 1) > 1 else "each batch"
        parts.append(f"The planned loop {keeps}, and steps after {steps}.")
    if plan.quantize:
        parts.append(f"The linear layers are held in {plan.quantize}, and are frozen.")
    return parts


def _next_step(plan: MemoryPlan) -> str:
    if plan.fits is not False:
        return ""
    enough = [row.option for row in plan.records.options if row.fits]
    if not enough:
        return "None of the options is enough." + " Train fewer weights, as LoRA does." * bool(plan.optimizer)
    if enough == [ALL_TOGETHER]:
        return "It would fit with all of the options together."
    return (
        f"It would fit with any one of these: {', '.join(enough)}." if enough[1:] else f"It would fit with {enough[0]}."
    )


def _plan_figures(plan: MemoryPlan) -> list[Figure]:
    batch = f"for a batch of {plan.batch_size:,}" if plan.batch_size else ""
    needed = plan.needed_bytes or plan.peak_tensor_bytes
    share = f"it needs {needed / plan.limit_bytes:,.0%} of this" if plan.limit_bytes else ""
    largest = plan.max_batch_size
    return [
        metric_figure("needed_bytes", needed, batch, "estimated"),
        metric_figure("peak_tensor_bytes", plan.peak_tensor_bytes, "", "estimated"),
        metric_figure("limit_bytes", plan.limit_bytes, share, "counted"),
        Figure(
            "Largest batch",
            UNKNOWN if largest is None else f"{largest:,}",
            "unknown" if largest is None else "estimated",
            "not even one row fits" if largest == 0 else "",
        ),
    ]


def _options(plan: MemoryPlan) -> list[Table]:
    rows = [row | {"how": row["how"].replace("`", "")} for row in plain_rows(plan, "options")]
    columns = known_columns(["option", "needed_bytes", "saving_bytes", "fits", "how"], rows)
    return (
        [Table("Options (estimated)", columns, rows, {"needed_bytes": "Needs", "saving_bytes": "Tensors saved"})]
        if rows
        else []
    )


def _plan_tab(plan: MemoryPlan) -> list[Block]:
    rows, device = plan.records.memory, plan.device
    return [
        *memory.timeline(plan.records.peak, "Tensors over a step (estimated)"),
        *memory.all_layers(rows, device),
        Paragraph(_LIMITS),
    ]


def memory_in_use_page(in_use: MemoryInUse) -> Page:
    rows = plain_rows(in_use, "table")
    has_gpu = any(row["device"] != "cpu" for row in rows)
    columns = ["holder", "type", *["device"] * has_gpu, "bytes", "own_bytes", "to_free"]
    top = sorted(rows, key=lambda row: -row["bytes"])[:_TOP]
    everything = Explorer(Table("All holders", columns, rows, _LABELS, _FOOTER, code="to_free"), order="bytes")
    answer, next_step = _largest_holder(rows)
    bars = [Rank(row["holder"], row["bytes"], size(row["bytes"]), BLUE) for row in top[:MOST_BARS]]
    return Page(
        title=in_use.name,
        answer=answer,
        figures=[_held_figure(row, in_use) for row in in_use.records.devices],
        picture=Ranking("Who holds it", bars),
        next_step=next_step,
        notes=paragraphs_of(notes_of(in_use)) + [Paragraph(_GPU_CACHE)] * has_gpu,
        tabs=[Tab("All holders", lambda: [everything])] * bool(rows),
        tables=[Table("Who holds it", columns, top, _LABELS, _FOOTER, code="to_free")] * bool(rows),
        quotes_code=True,
    )


def _largest_holder(rows: list[Row]) -> tuple[str, str]:
    """Says what to free first, and how. The rows come in the order of what each alone would free."""
    if not rows:
        return "No variable, output or traceback holds a tensor, an array or a DataFrame.", ""
    largest = max(rows, key=lambda row: row["bytes"])
    is_alone = rows[0]["own_bytes"] >= largest["bytes"] / 4
    row = rows[0] if is_alone else largest
    name = row["holder"].capitalize() if " " in row["holder"] else quoted(row["holder"])
    amount = size(row["own_bytes" if is_alone else "bytes"]) + (
        "" if row["device"] == "cpu" else f" on {row['device']}"
    )
    sharing = " that nothing else holds" if is_alone else ", which others share"
    return f"{name} holds {amount}{sharing}.", f"To free it, run `{row['to_free']}`."


def _held_figure(row: DeviceRow, in_use: MemoryInUse) -> Figure:
    used = "the process's RSS is" if row.device == "cpu" else "torch has allocated"
    detail = f"{used} {size(row.used_bytes)}" if row.used_bytes else ""
    value = ("" if in_use.complete else "≥ ") + size(row.held_bytes)
    label = "Held in RAM" if row.device == "cpu" else f"Held on {row.device}"
    return Figure(label, value, "counted" if in_use.complete else "partial", detail)
