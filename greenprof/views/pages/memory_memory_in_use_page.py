"""The page of a `MemoryInUse`."""

from greenprof.results.frames import PlainRow as Row
from greenprof.results.memory_in_use import DeviceRow, MemoryInUse
from greenprof.results.records.memory_places import quoted
from greenprof.results.result import notes_of, plain_rows
from greenprof.views.page import Explorer, Figure, Page, Paragraph, Tab, Table
from greenprof.views.sections import notes as cautions
from greenprof.views.sections.memory import size

_TOP = 8
_LABELS = {"bytes": "Reaches", "to_free": "To free it"}
_FOOTER = "What several holders reach is freed with the last of them. An object in a cycle also needs `gc.collect()`."
_GPU_CACHE = "torch keeps freed GPU memory for reuse. To give it to other processes, call `torch.cuda.empty_cache()`."


def memory_in_use_page(in_use: MemoryInUse) -> Page:
    rows = plain_rows(in_use, "table")
    has_gpu = any(row["device"] != "cpu" for row in rows)
    columns = ["holder", "type", *["device"] * has_gpu, "bytes", "own_bytes", "to_free"]
    top = sorted(rows, key=lambda row: -row["bytes"])[:_TOP]
    figures, notes = cautions.placed([_figure(row, in_use) for row in in_use.records.devices], notes_of(in_use))
    everything = Explorer(Table("All holders", columns, rows, _LABELS, code="to_free"), order="bytes")
    return Page(
        title=in_use.name,
        subtitle="",
        answer=_answer(rows),
        answer_quotes_code=True,
        figures=figures,
        lead=[Table("Who holds it", columns, top, _LABELS, _FOOTER, code="to_free")] if rows else [],
        notes=notes + [Paragraph(_GPU_CACHE)] * has_gpu,
        tabs=[Tab("All holders", lambda: [everything])] if rows[_TOP:] else [],
    )


def _answer(rows: list[Row]) -> str:
    """The rows come in the order of what each alone would free."""
    if not rows:
        return "No variable, output or traceback holds a tensor, an array or a DataFrame."
    largest = max(rows, key=lambda row: row["bytes"])
    is_alone = rows[0]["own_bytes"] >= largest["bytes"] / 4
    row = rows[0] if is_alone else largest
    name = row["holder"].capitalize() if " " in row["holder"] else quoted(row["holder"])
    amount = size(row["own_bytes" if is_alone else "bytes"]) + (
        "" if row["device"] == "cpu" else f" on {row['device']}"
    )
    sharing = " that nothing else does" if is_alone else ", which others share"
    return f"{name} holds {amount}{sharing}. To free it, run `{row['to_free']}`."


def _figure(row: DeviceRow, in_use: MemoryInUse) -> Figure:
    used = "the process's RSS is" if row.device == "cpu" else "torch has allocated"
    detail = f"{used} {size(row.used_bytes)}" if row.used_bytes else ""
    value = ("" if in_use.complete else "≥ ") + size(row.held_bytes)
    label = "Held in RAM" if row.device == "cpu" else f"Held on {row.device}"
    return Figure(label, value, "counted" if in_use.complete else "partial", detail)
