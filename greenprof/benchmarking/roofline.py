"""The ceilings for a benchmark's model."""

from greenprof.results.records.notes import Note
from greenprof.runtimes.protocol import LayerTable, ModelFacts
from greenprof.system.ceilings import Ceilings, ceilings_of


def ceilings_for(facts: ModelFacts, table: LayerTable, notes: list[Note]) -> Ceilings | None:
    """A function has no weights to show its device and its type, so its operators do."""
    if (counted := table.counted) and counted.device:
        return ceilings_of(counted.device, counted.dtype, notes)
    return ceilings_of("cuda" if facts.device == "tensorrt" else facts.device or "cpu", facts.dtype, notes)
