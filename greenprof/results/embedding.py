"""A result as short text, so that a notebook's output or a report carries its own data."""

import base64
import binascii
import gzip
import hashlib
import json
import zlib

from greenprof.errors import FileError
from greenprof.results.loading import from_json
from greenprof.results.result import Result, contents_of

MIME = "application/vnd.greenprof.result"
_LARGEST = 256 << 20


def squeezed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode("utf-8", "replace"), 6, mtime=0)).decode()


def _text(result: Result) -> str:
    """Without a run's single calls, which only `to_trace` reads and which would double the size."""
    return json.dumps(contents_of(result, leave_out="spans"), separators=(",", ":"))


def pack(result: Result) -> str:
    return squeezed(_text(result))


def unpack(text: str | list[str]) -> Result:
    """A notebook file may hold the text as a list of lines."""
    try:
        content = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(base64.b64decode("".join(text)), _LARGEST)
    except (binascii.Error, zlib.error, TypeError, ValueError) as error:
        raise FileError("A result's data in the notebook is damaged.") from error
    return from_json(content.decode(errors="replace"), "A result in the notebook")


def fingerprint(result: Result) -> str:
    """The same for a result and its saved copy."""
    return hashlib.sha256(_text(result).encode()).hexdigest()[:16]
