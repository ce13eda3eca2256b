"""Tells a saved result from measurements that something else wrote, and reads either."""

import json
import re

from greenprof._util.files import FileKind, PathLike, as_path, decoded, read_text, within_memory
from greenprof.results import loading
from greenprof.results.loading import AnyResult

_GREENAI = FileKind("a greenai-profiler result", 100_000_000, re.compile(r'"schema_version"\s*:').search)


def load(path: PathLike) -> AnyResult:
    """Reads a result that any release of greenprof saved. Loading runs no code.

    path: a saved result, a sweep's checkpoint, a CSV of measurements from another device, or a result of
        greenai-profiler.

    >>> gp.analyze(model, batch).save("model.json")
    >>> gp.load("model.json").complete
    True
    """
    from greenprof.formats import device_csv

    path = as_path(path)
    with within_memory(path):
        return _parsed(read_text(path, loading.SAVED_RESULT, _GREENAI, device_csv.MEASUREMENTS), str(path))


def parse(content: bytes, source: str) -> AnyResult:
    """Reads what `load` reads, from the bytes of an upload. `source` names them in errors."""
    return _parsed(decoded(content), source)


def _parsed(text: str, source: str) -> AnyResult:
    from greenprof.formats import device_csv, greenai, sweep_checkpoint

    if running := sweep_checkpoint.read(text, source):
        return running
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        is_damaged_json = '"greenprof"' in text[:200] or re.match(r"\s*\{", text)
        return loading.from_json(text, source) if is_damaged_json else device_csv.read(text, source)
    if isinstance(data, dict) and "format" not in data and "schema_version" in data:
        return greenai.read(data, source)
    return loading.from_dict(data, source)
