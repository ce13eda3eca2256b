"""The page of a `MemoryPlan`."""

from greenprof.results.memory import MemoryPlan
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import UNKNOWN, shown
from greenprof.views.page import Block, Figure, Page, Paragraph, Tab, Table, known_columns
from greenprof.views.sections import memory
from greenprof.views.sections import notes as cautions
from greenprof.views.sections.memory import size

_LIMITS = (
    "This is predicted from shapes, for a loop that drops the model's output before the backward pass. "
    "A process also needs memory for its libraries and its data."
)


def memory_plan_page(plan: MemoryPlan) -> Page:
    rows, device = plan.records.memory, plan.device
    inputs = [f"{name} {shown('', shape)}" for name, shape in plan.input_shapes.items()]
    figures, notes = cautions.placed(_figures(plan), notes_of(plan))
    return Page(
        title=plan.name,
        subtitle=" · ".join(filter(None, [device, plan.optimizer, *inputs[:3]])),
        answer=" ".join(filter(None, [_verdict(plan), memory.largest_parts(rows, device), _next_step(plan)])),
        answer_quotes_code=True,
        figures=figures,
        split=memory.split_by_kind("What is alive at the peak (estimated)", rows, device),
        lead=_options(plan),
        notes=notes,
        tabs=[Tab("Memory", lambda: _blocks(plan))],
    )


def _verdict(plan: MemoryPlan) -> str:
    verdict = {None: "", True: "It fits. ", False: "It does not fit. "}[plan.fits]
    return f"{verdict}Tensors would peak at {size(plan.peak_tensor_bytes)}{memory.where(plan.records.peak)}."


def _next_step(plan: MemoryPlan) -> str:
    if plan.fits is not False:
        return ""
    enough = [row.option for row in plan.records.options if row.fits]
    if not enough:
        return "None of the options is enough." + " Train fewer weights, as LoRA does." * bool(plan.optimizer)
    if enough == ["all together"]:
        return "It would fit with all of the options together."
    return f"It would fit with {', or with '.join(enough)}."


def _figures(plan: MemoryPlan) -> list[Figure]:
    batch = f"for a batch of {plan.batch_size:,}" if plan.batch_size else ""
    share = f"the peak is {plan.peak_tensor_bytes / plan.limit_bytes:,.0%} of it" if plan.limit_bytes else ""
    largest = plan.max_batch_size
    return [
        Figure("Peak of tensors", f"≈ {size(plan.peak_tensor_bytes)}", "estimated", batch),
        Figure("Limit", size(plan.limit_bytes), "counted" if plan.limit_bytes else "unknown", share),
        Figure(
            "Largest batch",
            UNKNOWN if largest is None else f"{largest:,}",
            "unknown" if largest is None else "estimated",
            "not even one row fits" if largest == 0 else "",
        ),
    ]


def _options(plan: MemoryPlan) -> list[Table]:
    rows = [row | {"how": row["how"].replace("`", "")} for row in plain_rows(plan, "options")]
    columns = known_columns(["option", "peak_tensor_bytes", "saving_bytes", "fits", "how"], rows)
    return [Table("Options (estimated)", columns, rows, {"peak_tensor_bytes": "Peak"})] if rows else []


def _blocks(plan: MemoryPlan) -> list[Block]:
    rows, device = plan.records.memory, plan.device
    return [
        *memory.timeline(plan.records.peak, "Tensors over a step (estimated)"),
        memory.by_kind("Alive at the peak (estimated)", rows, device),
        *memory.all_layers(rows, device),
        Paragraph(_LIMITS),
    ]
