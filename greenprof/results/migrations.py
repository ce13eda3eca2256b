"""Brings what earlier releases saved into today's form.

A migration goes by what a file holds, and not by its version, since a later release may have saved the file again.
The texts and codes here are those of the time, and must not follow later changes elsewhere.
"""

import contextlib
import itertools
import re
from typing import Any, Literal

from greenprof.results.units import quantity

Saved = dict[str, Any]  # a result as JSON holds it, before any of its values has been checked

# A table that is added to a result goes here, since earlier files do not have it.
_ADDED_TABLES = ("lines", "ops", "spans", "ranks", "steps", "functions", "memory", "changes", "compilations")

_SAMPLED_PEAK = "Sampled, so a short spike may be missed: only Linux can reset the high-water mark."
_QUOTED_CELL = re.compile(r"(cell \d+) `[^`]*`")
_TABS_OR_PROGRESS = re.compile(r"\(Tabs in a running notebook.*|[^|]* {2,}00:00", re.DOTALL)


def migrated(saved: Saved) -> Saved:
    """Gives a saved result in today's form. Each migration gives the keys to replace."""
    saved = saved | {name: [] for name in _ADDED_TABLES if saved.get(name) is None}
    migrations = (_mark_sampled_peak, _note_scaled_layers, _unquote_cells, _note_rejections, _list_pauses, _name_basis)
    for migration in migrations:
        # A damaged file stays as it is, for the checks that follow to say what is wrong.
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            saved = saved | migration(saved)
    return saved


def _mark_sampled_peak(saved: Saved) -> Saved:
    """Lists the peak among the sampled metrics. Release 0.1 said so only in words."""
    if "sampled_metrics" in saved or saved.get("peak_rss_method") != _SAMPLED_PEAK:
        return {}
    return {"sampled_metrics": ["peak_rss_bytes", "peak_rss_delta_bytes"]}


def _note_scaled_layers(saved: Saved) -> Saved:
    """Warns that a run's layer times are not exact. Release 0.1 timed a few calls, and scaled them up."""
    share, layers = saved.get("traced_share"), saved.get("layers")
    if share is None or share >= 1 or not layers or any(row.get("time_source") for row in layers):
        return {}
    calls = f"{quantity(share, 'share')} of the calls"
    text = f"Layers' times and calls were scaled up from {calls}. Profile again to count them all."
    return _with_note(saved, "layer_times_sampled", "info", text)


def _unquote_cells(saved: Saved) -> Saved:
    """Takes code, which may hold a key, out of a total's notes. Release 0.2 quoted each cell that it had missed."""
    if saved["kind"] != "total":
        return {}
    details = [note | {"text": _QUOTED_CELL.sub(r"\1", note["text"])} for note in saved.get("note_details", [])]
    return {"notes": [_QUOTED_CELL.sub(r"\1", text) for text in saved["notes"]], "note_details": details}


def _note_rejections(saved: Saved) -> Saved:
    """Marks each rejected candidate's own result. Releases 0.1 and 0.2 said so only in the comparison's table."""
    if saved["kind"] != "comparison" or not saved.get("rounds"):
        return {}
    results = saved["results"].copy()
    for row in saved["table"]:
        if not row["acceptable"] and (result := results.get(row["name"])):
            text = f"It was not acceptable in place of {saved['baseline']}. {row.get('reason') or ''}".strip()
            results[row["name"]] = result | _with_note(result, "not_acceptable", "warning", text)
    return {"results": results}


def _list_pauses(saved: Saved) -> Saved:
    """Gives a training run its evaluations as pauses. Release 0.2 had only their steps."""
    steps, pauses, trained = saved["steps"], [], 0
    if "pauses" in saved or not any(row["kind"] == "train" for row in steps):
        return {}
    for is_training, group in itertools.groupby(steps, lambda row: row["kind"] == "train"):
        rows = list(group)
        if is_training:
            trained += sum(row["count"] for row in rows)
        else:
            times_s = {name: sum(row[name] or 0.0 for row in rows) for name in ("wall_s", "forward_s", "data_s")}
            pause = {"kind": "evaluation", "count": 1, "after_step": trained, "start_s": rows[0]["start_s"]}
            pauses.append(pause | times_s)
    return {"pauses": pauses}


def _name_basis(saved: Saved) -> Saved:
    """Says what a comparison's times are per. Releases 0.1 and 0.2 compared whole runs, or else calls."""
    if saved["kind"] != "comparison" or "basis" in saved:
        return {}
    kinds = {result["kind"] for result in saved["results"].values()}
    return {"basis": "call" if "benchmark" in kinds else "run" if "run" in kinds else None}


def _with_note(saved: Saved, code: str, severity: str, text: str) -> Saved:
    """Gives a result's notes with one more, unless one has that code. Release 0.1 saved its notes without codes."""
    details = saved.get("note_details", [])
    if any(note["code"] == code for note in details):
        return {}
    added = {"code": code, "severity": severity, "text": text}
    return {"notes": saved["notes"] + [text], "note_details": [*details, added]}


def input_sizes_in(text: str) -> Saved:
    """Gives the fields of `InputSizes` for a benchmark that has its inputs only as text, such as "2×8, 3 items"."""
    sizes: Saved = {"shapes": [], "lengths": [], "integers": []}
    for part in text.split(", "):
        if length := re.fullmatch(r"(\d[\d,]{0,30}) items", part):
            sizes["lengths"].append(int(length[1].replace(",", "")))
        elif part.startswith("the number "):
            sizes["integers"].append(part.removeprefix("the number "))
        else:
            sizes["shapes"].append(part)
    return sizes


def own_widget(text: str) -> Literal["tabs or progress", "picker", "suite form"] | None:
    """Says which of greenprof's widgets left this plain text in a saved notebook, which has no other sign of it."""
    if _TABS_OR_PROGRESS.fullmatch(text):  # only release 0.1 left these
        return "tabs or progress"
    if text.startswith("(A widget for"):
        return "picker" if "compar" in text else "suite form"
    return None
