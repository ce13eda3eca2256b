"""The first calls of a profile one by one, for a timeline such as Perfetto's."""

from typing import Any

from greenprof.results.records.layers import Span
from greenprof.tracing.modules.call_tree import CallSite


def spans_from(log: list[Any], home: int, started_at: float, row_of: dict[CallSite, int]) -> list[Span]:
    """`log` holds each call's site, start, end and thread, one after the other. Times are cut to microseconds."""
    threads = {home: 0}
    return [
        Span(
            row=row_of[site],
            thread=threads.setdefault(thread, len(threads)),
            start_s=max(0, int((began - started_at) * 1e6)) / 1e6,
            end_s=max(0, int((ended - started_at) * 1e6)) / 1e6,
        )
        for site, began, ended, thread in zip(*[iter(log)] * 4, strict=True)
        if site in row_of
    ]
