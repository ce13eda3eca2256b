"""The ceilings for a benchmark's model."""

from greenprof.results.records.notes import Note
from greenprof.runtimes.protocol import ModelFacts, RuntimeLayers
from greenprof.system.ceilings import Ceilings, ceilings_of


def ceilings_for(facts: ModelFacts, table: RuntimeLayers, notes: list[Note]) -> Ceilings | None:
    """A function has no weights to show its device and its type, so its operators do."""
    of_convolutions = sum(row.flops or 0 for row in table.rows if "conv" in row.type.lower())
    is_convolutional = 2 * of_convolutions > sum(row.flops or 0 for row in table.rows)
    device, dtype = "cuda" if facts.device == "tensorrt" else facts.device or "cpu", facts.dtype
    if (counted := table.counted) and counted.device:
        device, dtype = counted.device, counted.dtype
    return ceilings_of(device, dtype, notes, is_convolutional=is_convolutional)
