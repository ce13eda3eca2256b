"""Pictures as `data:` addresses, so that the report holds them itself."""

import base64
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nbformat import v4

KINDS = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp")
_MOST_BYTES = 50_000_000


def address(kind: str, content: str) -> str:
    """A notebook holds an SVG as text, and other pictures as base64."""
    encoded = _base64(content.encode("utf-8", "replace")) if "<" in content else "".join(content.split())
    return f"data:{kind};base64,{encoded}"


@dataclass(frozen=True)
class Pictures:
    """Those that a cell can name: its attachments, and the files in and under the notebook's folder."""

    folder: Path
    attachments: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def embedded(self, source: str) -> str | None:
        if source.startswith("data:image/"):
            return source
        if source.startswith("attachment:"):
            return self._attachment(source.removeprefix("attachment:"))
        return self._file(unquote(source.partition("?")[0]))

    def _attachment(self, name: str) -> str | None:
        bundle = self.attachments.get(name) or self.attachments.get(unquote(name), {})
        return next((address(kind, bundle[kind]) for kind in KINDS if isinstance(bundle.get(kind), str)), None)

    def _file(self, name: str) -> str | None:
        kind = mimetypes.guess_type(name)[0]
        if kind not in KINDS or name.startswith(("//", "\\\\")):  # on Windows, even resolving a share asks its server
            return None
        try:
            path = (self.folder / name).resolve()
            is_allowed = path.is_relative_to(self.folder.resolve()) and path.is_file()
            is_allowed = is_allowed and path.stat().st_size <= _MOST_BYTES
            return f"data:{kind};base64,{_base64(path.read_bytes())}" if is_allowed else None
        except (OSError, ValueError):
            return None


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


# What stands where a report leaves something out.

MIME = "application/vnd.greenprof.placeholder"
CLASS = "nb-missing"


def placeholder(text: str) -> str:
    return f'<span class="{CLASS}">{escape(text)}</span>'


def as_output(text: str) -> Any:
    return v4.new_output("display_data", {MIME: text})
