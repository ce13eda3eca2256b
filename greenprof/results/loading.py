"""Reading a saved result back."""

import json
from typing import Any

from greenprof._version import __version__
from greenprof.errors import FileError
from greenprof.files import PathLike, as_path, decoded, read_bytes
from greenprof.results.analysis import Analysis
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparison
from greenprof.results.result import FORMAT_VERSION, Result
from greenprof.results.run import Run
from greenprof.results.schema import SchemaError
from greenprof.results.suite import Suite
from greenprof.results.sweep import Sweep
from greenprof.results.upward import later

_KINDS: dict[str, type[Result]] = {kind._kind: kind for kind in (Run, Benchmark, Comparison, Analysis, Sweep, Suite)}


def load(path: PathLike) -> Any:
    """Open a result that `save` wrote, with this or any earlier version; or import measurements from elsewhere."""
    path = as_path(path)
    return parse(read_bytes(path), str(path))


def parse(content: bytes, path: str) -> Any:
    text = decoded(content)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if '"greenprof"' in text[:200] or text.lstrip().startswith("{"):
            raise FileError(f"{path} is damaged or cut short: it is not valid JSON ({error}).") from error
        return later("importing.device_csv").read(text, path)
    if isinstance(data, dict) and "format" not in data and "schema_version" in data:
        return later("importing.greenai").read(data, path)
    return from_dict(data, path)


def from_dict(data: Any, source: str) -> Result:
    if not isinstance(data, dict) or data.get("format") != "greenprof":
        raise FileError(f'{source} is not a greenprof result: it lacks "format": "greenprof".')
    version, kind = data.get("format_version"), data.get("kind")
    if type(version) is not int or version < 1:
        raise FileError(f"{source} is damaged: its format version is {version!r:.40}.")
    if not isinstance(kind, str):
        raise FileError(f"{source} is damaged: it does not say what kind of result it holds.")
    if version > FORMAT_VERSION or kind not in _KINDS:
        raise FileError(
            f"{source} is from a newer version of greenprof (a {kind!r:.40} in format {version}; greenprof "
            f"{__version__} reads {', '.join(_KINDS)} up to format {FORMAT_VERSION}). Upgrade to open it."
        )
    try:
        return _KINDS[kind]._from(data)
    except SchemaError as error:
        raise FileError(f"{source} is damaged: {error}.") from error


def members_of(data: Any) -> dict[str, Result]:
    """The results that a comparison holds."""
    if not isinstance(data, dict):
        raise SchemaError("results is missing")
    if any(isinstance(member, dict) and "results" in member for member in data.values()):
        raise SchemaError("results cannot hold a comparison")
    return {name: m if isinstance(m, Result) else from_dict(m, f"Its result {name!r:.40}") for name, m in data.items()}
