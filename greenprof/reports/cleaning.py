"""Foreign HTML with its looks kept, and with a placeholder for each part that would run or load something."""

import contextlib
import re
from collections import defaultdict
from urllib.parse import unquote

import nh3
from bs4 import BeautifulSoup, Tag
from pygments.token import STANDARD_TYPES

from greenprof.reports import images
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
_CLASSES = {*STANDARD_TYPES.values(), "highlight", "task-list-item", "dataframe", images.CLASS}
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
    inline_sheets(soup)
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
    return BeautifulSoup(images.placeholder(text), "html.parser")


def _kept(tag: str, attribute: str, value: str) -> str | None:
    if attribute == "style":
        return safe_declarations(value) or None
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


# An output's CSS, cut down to what colours and spaces its own elements, and can load nothing.

_PROPERTY = re.compile(
    r"(background|border|font|margin|padding|text|fill|stroke|stop|flex|marker)(-[a-z-]+)?|(min-|max-)?(width|height)"
    r"|color|opacity|white-space|vertical-align|line-height|letter-spacing|list-style-type|caption-side|float|gap"
    r"|align-items|justify-content|display|visibility|overflow(-[xy])?|clip-path"
)
_FUNCTIONS = {"rgb", "rgba", "hsl", "hsla", "calc", "linear-gradient", "radial-gradient", "rotate", "translate"}
_FUNCTIONS |= {"scale", "matrix", "skewx", "skewy"}
_REFERENCE = re.compile(r"""url\(\s*["']?#([\w.:-]+)["']?\s*\)""")
# Libraries fold their parts with these, and unfold them with rules for clicks, which are not kept.
_LAYOUT = re.compile(r"\s*(overflow|(min-|max-)?height)")
_SKIPPED = re.compile(r"/\*.*?\*/|@[^{};]*;|@[^{};]*\{(?:[^{}]|\{[^{}]*\})*+\}", re.DOTALL)

ID_PREFIX = "nb-"  # keeps a notebook's ids apart from the report's, and from its scripts' global names


def safe_value(value: str) -> str | None:
    """A value of CSS or of an SVG attribute, unless it may refer to anything outside the page."""
    rest = _REFERENCE.sub("", value).lower()
    if "\\" in rest or not _FUNCTIONS.issuperset(re.findall(r"([\w-]*)\s*\(", rest)):
        return None
    return _REFERENCE.sub(rf"url(#{ID_PREFIX}\1)", value)


def safe_declarations(style: str) -> str:
    kept = []
    for declaration in style.split(";"):
        name, _, value = (part.strip() for part in declaration.partition(":"))
        if _PROPERTY.fullmatch(name.lower()) and (safe := safe_value(value)):
            kept.append(f"{name}:{safe}")
    return ";".join(kept)


def inline_sheets(soup: BeautifulSoup) -> None:
    """Move the rules of each <style> onto the elements that they match, where they cannot reach the report."""
    sheets = "".join(sheet.extract().string or "" for sheet in soup.find_all("style"))
    if not sheets:
        return
    rules = [
        (selector.strip(), ";".join(one for one in declarations.split(";") if not _LAYOUT.match(one)))
        for selectors, _, declarations in (rule.partition("{") for rule in _SKIPPED.sub("", sheets).split("}"))
        for selector in selectors.split(",")
    ]
    # A styled table has a rule for each cell, so a search for each would take the square of its size.
    by_id = {f"#{tag['id']}": [tag] for tag in soup.find_all(id=True)}
    tags: dict[int, Tag] = {}
    styles: defaultdict[int, list[str]] = defaultdict(list)
    for selector, declarations in sorted(rules, key=lambda rule: (rule[0].count("#"), rule[0].count("."))):
        for tag in by_id.get(selector) or _matching(soup, selector):
            tags[id(tag)] = tag
            styles[id(tag)].append(declarations)
    for key, tag in tags.items():
        tag["style"] = ";".join([*styles[key], str(tag.get("style", ""))])


def _matching(soup: BeautifulSoup, selector: str) -> list[Tag]:
    if selector and not re.fullmatch(r"#[\w-]+", selector):
        with contextlib.suppress(Exception):  # a pseudo-element, or a selector that soupsieve does not know
            return list(soup.select(selector))
    return []
