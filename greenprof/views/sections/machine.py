"""The parts of a page about the machine: its GPUs and its software."""

from typing import Any

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import label_of
from greenprof.results.result import plain_rows, summary_of
from greenprof.results.units import quantity, shown
from greenprof.views.page import Block, Figure, Table, known_columns

_FACT_LABELS = {
    "os": "Operating system",
    "cpu": "CPU",
    "cpu_affinity": "CPU affinity",
    "gpus": "GPUs",
    "memory_bytes": "Memory",
}


def subtitle(system: dict[str, Any], created: str) -> str:
    when = f"{created[:10]} {created[11:16]} {created[19:].replace('+00:00', 'UTC')}"
    return " · ".join(str(part) for part in (system.get("gpus"), system.get("cpu"), when) if part)


def in_brief(system: dict[str, Any]) -> str:
    parts = [system.get("gpus"), system.get("cpu"), system.get("usable_cores") and f"{system['usable_cores']} cores"]
    parts += [system.get("memory_bytes") and shown("memory_bytes", system["memory_bytes"]), system.get("os")]
    parts += [f"{name} {system[name]}" for name in ("python", "torch", "onnxruntime", "greenprof") if name in system]
    return ", ".join(str(part) for part in parts if part)


def gpu_figures(gpus: list[Row]) -> list[Figure]:
    return [
        Figure(
            f"Peak on {gpu['gpu']}",
            quantity(gpu["peak_allocated_bytes"], "B"),
            "sampled" if gpu["is_peak_sampled"] else "measured",
            f"{quantity(gpu['peak_reserved_bytes'], 'B')} reserved",
        )
        for gpu in gpus
        if gpu["peak_allocated_bytes"]
    ]


def memory_figure(result: Any) -> Figure:
    growth = (
        f"+{quantity(result.peak_rss_delta_bytes, 'B')} above start" if result.peak_rss_delta_bytes is not None else ""
    )
    badge = (
        "unknown"
        if not result.peak_rss_bytes
        else "sampled"
        if "peak_rss_bytes" in result.records.sampled_metrics
        else "measured"
    )
    return Figure("Peak memory", quantity(result.peak_rss_bytes, "B"), badge, growth)


def system_blocks(result: Any) -> list[Block]:
    blocks: list[Block] = []
    if gpus := plain_rows(result, "gpus"):
        columns = known_columns([column for column in gpus[0] if column not in ("uuid", "is_peak_sampled")], gpus)
        footer = "Allocated and reserved are torch's. The rest are NVML's, for the whole GPU; memory is at the end."
        if any(gpu["is_peak_sampled"] for gpu in gpus):
            footer += (
                " torch's peaks were sampled, because the process had used more before. "
                "For exact ones, use `memory=True`."
            )
        blocks.append(Table("GPUs", columns, gpus, {"gpu": "GPU"}, footer))
    return [*blocks, facts(result.system), all_figures(result)]


def facts(system: dict[str, Any]) -> Table:
    rows = [{"fact": _fact_label(key), "value": shown(key, value)} for key, value in system.items()]
    return Table("Machine and software", ["fact", "value"], rows)


def all_figures(result: Any) -> Table:
    rows = [
        row | {"value": shown(row["metric"], row["value"]), "note": row["note"] or ""}
        for row in map(vars, summary_of(result))
    ]
    columns = ["label", "value", "source", *["note"] * any(row["note"] for row in rows)]
    return Table("Every figure and its source", columns, rows, {"label": "Figure"}, formats={"value": str})


def _fact_label(key: str) -> str:
    is_phrase = key.islower() and ("_" in key or key in ("host", "architecture", "python"))
    return _FACT_LABELS.get(key) or (label_of(key) if is_phrase else key)
