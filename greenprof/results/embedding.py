"""Packs a result into short text, so that a notebook's output or a report carries its own data."""

import base64
import binascii
import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from greenprof._util.files import within_memory
from greenprof._util.privacy import masked
from greenprof.errors import FileError
from greenprof.results.loading import from_json
from greenprof.results.publishing import published
from greenprof.results.result import Result, contents_of
from greenprof.results.run import Run

MIME = "application/vnd.greenprof.result"
# Compressed text can expand a thousand times, and twenty times more when it is parsed.
_MOST_BYTES, _MOST_VALUES, _MOST_ROWS = 100_000_000, 5_000_000, 300_000


def marks_of(output: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives what greenprof noted in the metadata of a notebook's output."""
    marks = output.get("metadata", {}).get(MIME)
    return marks if isinstance(marks, Mapping) else {}


def squeezed(text: str) -> str:
    """Compresses text, and gives it as base64."""
    return base64.b64encode(gzip.compress(text.encode("utf-8", "replace"), 6, mtime=0)).decode()


def _text(result: Result) -> str:
    """Gives the published result as JSON, without a run's `spans`, which would double the size."""
    return json.dumps(contents_of(published(result), leave_out="spans"), separators=(",", ":"))


def pack(result: Result) -> str:
    """Gives a result, without private names, as compressed text."""
    return squeezed(_text(result))


def unsqueezed(text: str | list[str]) -> str:
    """Reverses `squeezed`, within limits on the size. A notebook file may hold the text as a list of lines."""
    try:
        content = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(base64.b64decode("".join(text)), _MOST_BYTES + 1)
    except (binascii.Error, zlib.error, TypeError, ValueError) as error:
        raise FileError("A result's data in the notebook is damaged.") from error
    count = content.count
    if len(content) > _MOST_BYTES or count(b",") + count(b"[") > _MOST_VALUES or count(b"{") > _MOST_ROWS:
        raise FileError(
            f"A result's data in the notebook expands to over {_MOST_BYTES // 10**6} MB, {_MOST_VALUES:,} values or "
            f"{_MOST_ROWS:,} rows, which are the limits there. Keep a result of that size in a file, with `save`."
        )
    return content.decode(errors="replace")


def unpack(text: str | list[str]) -> Result:
    """Reads a result that `pack` wrote."""
    with within_memory("a result in the notebook"):
        return from_json(unsqueezed(text), "A result in the notebook")


def fingerprint(result: Result) -> str:
    """Gives an id that a result shares with its saved or published copy, even after a new name or note."""
    return hashlib.sha256(json.dumps(_identity(result)).encode()).hexdigest()[:16]


def _identity(result: Result) -> object:
    if isinstance(result, Run) and result.started_at is not None:  # without its tables, which are slow to build
        return [float(value) for value in (result.started_at, result.wall_s, result.cpu_s)]
    # An analysis measures nothing, so two models of one architecture differ only in name.
    name = masked(result.name) if result.kind == "analysis" else None
    return [result.kind, result.created, name, list(_numbers_in(contents_of(result, leave_out="spans")))]


def _numbers_in(value: object) -> Iterator[float]:
    """Gives all the numbers in a saved result, which publishing leaves alone. Loading may make 1 into 1.0."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "grid"]  # the user may set that later
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(item)
    elif isinstance(value, int | float):
        yield int(value) if isinstance(value, float) and value.is_integer() else value
