"""Puts each of a result's notes beside the figure that it qualifies."""

import dataclasses
from collections.abc import Iterable, Sequence

from greenprof.results.records import notes as coded
from greenprof.views.page import Figure, Paragraph

_TIME = ("Speed", "Wall time", "Median")
_ENERGY = ("Energy", "CPU energy")
_ON_TIME = """unfinished cpu_shared cpu_starved gpu_shared gpu_throttled few_samples queue_times mps xla xpu
cupti_loaded ranks_missing inputs_changed provider_fell_back single_runs not_interleaved mixed_kinds inputs_differ
items_differ machines_differ one_forward_pass"""

# By a note's code, the labels of the figures that it can stand beside. The first that the page has is taken.
_LABELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_ON_TIME.split(), _TIME),
    **dict.fromkeys(
        ["energy_partial", "energy_includes_warm_up", "idle_unknown", "cpu_watts_invalid", "total_unmeasured"], _ENERGY
    ),
    **dict.fromkeys(["analysis_incomplete", "open_dims"], ("MACs",)),
    "total_uncovered": ("CPU energy",),
    "carbon_settings_invalid": ("CO2e", *_ENERGY),
    **dict.fromkeys(["flops_incomplete", "flops_estimated", "mfu_unknown"], ("MFU", "FLOPs")),
    "training_in_no_step": ("Model call", "Tokens"),
    "tokens_slowed": ("Tokens",),
    **dict.fromkeys(["memory_incomplete", "plan_depends_on_values"], ("Peak of tensors",)),
    "largest_batch_unknown": ("Largest batch",),
    "limit_unknown": ("Limit",),
    "nothing_feasible": ("Best",),
}


def placed(figures: Sequence[Figure], notes: Iterable[coded.Note]) -> tuple[list[Figure], list[Paragraph]]:
    """The figures with their warnings, and the notes that belong to no one figure."""
    labels = [figure.label for figure in figures]
    warned, rest = list(figures), []
    for note in notes:
        label = next((label for label in _LABELS.get(note.code, ()) if label in labels), None)
        if label is None:
            rest.append(Paragraph(note.text, is_warning=note.severity == "warning"))
            continue
        place = labels.index(label)
        warned[place] = dataclasses.replace(warned[place], warnings=(*warned[place].warnings, note.text))
    return warned, rest
