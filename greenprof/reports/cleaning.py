"""Cleans foreign HTML: its looks stay, its pictures are embedded, and what would run or load gets a placeholder."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nh3
from bs4 import BeautifulSoup, Tag
from nbformat import v4
from pygments.token import STANDARD_TYPES

from greenprof.reports.css import ID_PREFIX, inline_stylesheets, safe_style, safe_value

IMAGE_TYPES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp")
_MOST_BYTES = 50_000_000
PLACEHOLDER_MIME = "application/vnd.greenprof.placeholder"
_PLACEHOLDER_CLASS = "nb-missing"


def _words(text: str) -> set[str]:
    return set(text.split())


_SVG_TAGS = _words(
    "svg g defs symbol use image path rect circle ellipse line polyline polygon text tspan textPath title clipPath "
    "mask marker pattern linearGradient radialGradient stop"
)
_SVG_ATTRIBUTES = _words(
    "viewBox preserveAspectRatio width height x y x1 x2 y1 y2 cx cy r rx ry dx dy d points transform href opacity "
    "fill fill-opacity fill-rule stroke stroke-width stroke-opacity stroke-dasharray stroke-linecap stroke-linejoin "
    "font-family font-size font-style font-weight text-anchor dominant-baseline clip-path mask marker-start marker-mid "
    "marker-end markerWidth markerHeight markerUnits refX refY orient offset stop-color stop-opacity gradientUnits "
    "gradientTransform patternUnits display visibility"
)
_MATH_TAGS = _words(
    "math mrow mi mn mo ms mtext mspace mfrac msqrt mroot mstyle mpadded mphantom menclose msub msup msubsup munder "
    "mover munderover mmultiscripts mprescripts mtable mtr mtd"
)
_MATH_ATTRIBUTES = _words(
    "display displaystyle scriptlevel mathvariant mathsize mathcolor mathbackground accent accentunder stretchy fence "
    "form largeop movablelimits symmetric lspace rspace minsize maxsize width height depth voffset linethickness "
    "notation columnalign columnspan rowspan"
)
_ATTRIBUTES = (
    nh3.ALLOWED_ATTRIBUTES
    | dict.fromkeys(_SVG_TAGS, _SVG_ATTRIBUTES)
    | dict.fromkeys(_MATH_TAGS, _MATH_ATTRIBUTES)
    | {
        "*": _words("style title id class hidden align dir"),
        "audio": {"src", "controls"},
        "details": {"open"},
        "font": {"color", "size", "face"},
        "input": {"checked"},
        "progress": {"value", "max"},
        "source": {"src", "type"},
        "video": {"src", "controls", "loop", "width", "height"},
    }
)
_TAGS = nh3.ALLOWED_TAGS | (set(_ATTRIBUTES) - {"*"}) | {"tfoot", "section", "label", "big"}
_CLASSES = {*STANDARD_TYPES.values(), "highlight", "task-list-item", "dataframe", _PLACEHOLDER_CLASS}
_CLASSES |= {"alert", "alert-info", "alert-success", "alert-warning", "alert-danger"}
_NEEDS_A_PAGE = {
    "iframe": "An embedded page",
    "embed": "An embedded file",
    "object": "An embedded file",
    "canvas": "A drawing that a script makes",
    "select": "A form's field",
    "textarea": "A form's field",
}


@dataclass(frozen=True)
class Pictures:
    """Finds the pictures that a cell can name: its attachments, and the files in and under the notebook's folder."""

    folder: Path
    attachments: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def embedded(self, source: str) -> str | None:
        """Gives the picture that an <img> names as a `data:` address, or None if the report cannot hold it."""
        if source.startswith("data:image/"):
            return source
        if source.startswith("attachment:"):
            return self._attachment(source.removeprefix("attachment:"))
        return self._file(unquote(source.partition("?")[0]))

    def _attachment(self, name: str) -> str | None:
        bundle = self.attachments.get(name) or self.attachments.get(unquote(name), {})
        return next((data_url(kind, bundle[kind]) for kind in IMAGE_TYPES if isinstance(bundle.get(kind), str)), None)

    def _file(self, name: str) -> str | None:
        kind = mimetypes.guess_type(name)[0]
        if kind not in IMAGE_TYPES or name.startswith(
            ("//", "\\\\")
        ):  # on Windows, even resolving a share asks its server
            return None
        try:
            path = (self.folder / name).resolve()
            is_allowed = path.is_relative_to(self.folder.resolve()) and path.is_file()
            is_allowed = is_allowed and path.stat().st_size <= _MOST_BYTES
            return f"data:{kind};base64,{_base64(path.read_bytes())}" if is_allowed else None
        except (OSError, ValueError):
            return None


def clean(markup: str, pictures: Pictures) -> str:
    """Gives markup that looks the same, and can neither run nor load anything."""
    # The first pass only keeps the looks. Safety rests on the second, whose parser is a browser's.
    soup = BeautifulSoup(markup, "html.parser")
    inline_stylesheets(soup)
    for tag in soup.find_all(["img", "audio", "video", "input", "button", "head", *_NEEDS_A_PAGE]):
        _embed_or_replace(tag, pictures)
    for image in soup.select("svg:has(foreignobject)"):
        image.insert_after(_placeholder_tag("The HTML inside this picture is left out."))
    return nh3.clean(
        str(soup),
        tags=_TAGS,
        attributes=_ATTRIBUTES,
        attribute_filter=_kept,
        set_tag_attribute_values={"input": {"type": "checkbox", "disabled": ""}},
        url_schemes=nh3.ALLOWED_URL_SCHEMES | {"data"},
    )


def has_script(markup: str) -> bool:
    return re.search(r"<script\b", markup, re.IGNORECASE) is not None


def is_blank(cleaned: str) -> bool:
    """Says whether cleaned markup would show nothing."""
    if re.search(r'style="[^"]*background', cleaned):  # a swatch or a heat map needs no text
        return False
    return not nh3.clean(cleaned, tags={"img", "svg", "progress", "audio", "video", "input", "hr"}).strip()


def placeholder(text: str) -> str:
    """Gives the markup that says what a report leaves out at this place."""
    return f'<span class="{_PLACEHOLDER_CLASS}">{escape(text)}</span>'


def placeholder_output(text: str) -> Any:
    """Gives a notebook's output that a report shows as a placeholder."""
    return v4.new_output("display_data", {PLACEHOLDER_MIME: text})


def data_url(kind: str, content: str) -> str:
    """Gives a picture from a notebook, which holds an SVG as text and others as base64, as a `data:` address."""
    encoded = _base64(content.encode("utf-8", "replace")) if "<" in content else "".join(content.split())
    return f"data:{kind};base64,{encoded}"


def _embed_or_replace(tag: Tag, pictures: Pictures) -> None:
    source = str(tag.get("src") or "").strip()
    if tag.name == "img":
        if embedded := pictures.embedded(source):
            tag["src"] = embedded
        else:
            _replace(tag, f'The picture "{tag["alt"]}"' if tag.get("alt") else "A picture", source)
    elif tag.name in ("audio", "video"):
        source = source or next((str(one["src"]) for one in tag.find_all("source", src=True)), "")
        if not source.startswith(f"data:{tag.name}/"):
            _replace(tag, "A recording", source)
    elif tag.name == "button" and (label := tag.get_text().strip()):  # one that is only an icon goes unmentioned
        _replace(tag, f'The button "{label}"', "")
    elif tag.name in ("button", "head") or tag.get("type") == "hidden":
        tag.extract()
    elif tag.name != "input" or tag.get("type") != "checkbox":
        _replace(tag, _NEEDS_A_PAGE.get(tag.name, "A form's field"), source)


def _replace(tag: Tag, what: str, source: str) -> None:
    where = f": {unquote(source)[:120]}" if source and not source.startswith("data:") else "."
    tag.replace_with(_placeholder_tag(f"{what} is left out{where}"))


def _placeholder_tag(text: str) -> BeautifulSoup:
    return BeautifulSoup(placeholder(text), "html.parser")


def _kept(tag: str, attribute: str, value: str) -> str | None:
    """Gives the safe form of an attribute's value, or None to drop the attribute."""
    if attribute == "style":
        return safe_style(value) or None
    if attribute == "class":
        return " ".join(name for name in value.split() if name in _CLASSES) or None
    if attribute == "id":
        return ID_PREFIX + value
    if attribute == "href" and value.startswith("#"):
        return f"#{ID_PREFIX}{value[1:]}"
    if attribute == "href" and tag == "a":
        return None if re.sub(r"[\x00-\x20]", "", value).lower().startswith("data:") else value
    if attribute in ("src", "href"):
        return value if value.startswith(("data:image/", "data:audio/", "data:video/")) and tag != "use" else None
    return safe_value(value) if tag in _SVG_TAGS and attribute != "title" else value


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
