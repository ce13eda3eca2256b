"""`load()`: tells a saved result from measurements that something else wrote, and reads either."""

import json
from typing import Any

from greenprof.files import PathLike, as_path, decoded, read_bytes
from greenprof.results import loading
from greenprof.results.result import Result


def load(path: PathLike) -> Any:
    """Open a result that `save` wrote, with this or any earlier version; or import measurements from elsewhere."""
    path = as_path(path)
    return parse(read_bytes(path), str(path))


def parse(content: bytes, source: str) -> Result:
    from greenprof.importing import device_csv, greenai, sweep_lines

    text = decoded(content)
    if running := sweep_lines.read(text, source):
        return running
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        is_damaged_json = '"greenprof"' in text[:200] or text.lstrip().startswith("{")
        return loading.from_json(text, source) if is_damaged_json else device_csv.read(text, source)
    if isinstance(data, dict) and "format" not in data and "schema_version" in data:
        return greenai.read(data, source)
    return loading.from_dict(data, source)
