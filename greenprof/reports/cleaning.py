"""Foreign HTML with its looks kept, and with a placeholder for each part that would run or load something."""

import re
from urllib.parse import unquote

import nh3
from bs4 import BeautifulSoup, Tag
from pygments.token import STANDARD_TYPES

from greenprof.reports import cleaning_styles, images_placeholders
from greenprof.reports.images import Pictures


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
_CLASSES = {*STANDARD_TYPES.values(), "highlight", "task-list-item", "dataframe", images_placeholders.CLASS}
_CLASSES |= {"alert", "alert-info", "alert-success", "alert-warning", "alert-danger"}
_NEEDS_A_PAGE = {
    "iframe": "An embedded page",
    "embed": "An embedded file",
    "object": "An embedded file",
    "canvas": "A drawing that a script makes",
    "select": "A form's field",
    "textarea": "A form's field",
}


def clean(markup: str, pictures: Pictures) -> str:
    # The first pass only keeps the looks. Safety rests on the second, whose parser is a browser's.
    soup = BeautifulSoup(markup, "html.parser")
    cleaning_styles.inline_sheets(soup)
    for tag in soup.find_all(["img", "audio", "video", "input", "button", "head", *_NEEDS_A_PAGE]):
        _embed_or_replace(tag, pictures)
    for image in soup.select("svg:has(foreignobject)"):
        image.insert_after(_placeholder("The HTML inside this picture is left out."))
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
    if re.search(r'style="[^"]*background', cleaned):  # a swatch or a heat map needs no text
        return False
    return not nh3.clean(cleaned, tags={"img", "svg", "progress", "audio", "video", "input", "hr"}).strip()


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
    tag.replace_with(_placeholder(f"{what} is left out{where}"))


def _placeholder(text: str) -> BeautifulSoup:
    return BeautifulSoup(images_placeholders.placeholder(text), "html.parser")


def _kept(tag: str, attribute: str, value: str) -> str | None:
    if attribute == "style":
        return cleaning_styles.safe_declarations(value) or None
    if attribute == "class":
        return " ".join(name for name in value.split() if name in _CLASSES) or None
    if attribute == "id":
        return cleaning_styles.ID_PREFIX + value
    if attribute == "href" and value.startswith("#"):
        return f"#{cleaning_styles.ID_PREFIX}{value[1:]}"
    if attribute == "href" and tag == "a":
        return None if re.sub(r"[\x00-\x20]", "", value).lower().startswith("data:") else value
    if attribute in ("src", "href"):
        return value if value.startswith(("data:image/", "data:audio/", "data:video/")) and tag != "use" else None
    return cleaning_styles.safe_value(value) if tag in _SVG_TAGS and attribute != "title" else value
