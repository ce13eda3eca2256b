"""Cuts an output's CSS down to what colours and spaces its own elements, and can load nothing."""

import contextlib
import re
from collections import defaultdict

from bs4 import BeautifulSoup, Tag

_PROPERTY = re.compile(
    r"(background|border|font|margin|padding|text|fill|stroke|stop|flex|marker)(-[a-z-]+)?|(min-|max-)?(width|height)"
    r"|color|opacity|white-space|vertical-align|line-height|letter-spacing|list-style-type|caption-side|float|gap"
    r"|align-items|justify-content|display|visibility|overflow(-[xy])?|clip-path"
)
_FUNCTIONS = {"scale", "matrix", "skewx", "skewy"}
_FUNCTIONS |= {"rgb", "rgba", "hsl", "hsla", "calc", "linear-gradient", "radial-gradient", "rotate", "translate"}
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
