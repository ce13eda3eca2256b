"""Cuts an output's CSS down to what colours and spaces its own elements, and can load nothing."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import tinycss2
from bs4 import BeautifulSoup, Tag
from tinycss2.ast import Declaration, Node

ID_PREFIX = "nb-"  # keeps a notebook's ids apart from the report's, and from its scripts' global names

_PROPERTY = re.compile(
    r"(background|border|font|margin|padding|text|fill|stroke|stop|flex|marker)(-[a-z-]+)?|(min-|max-)?(width|height)"
    r"|color|opacity|white-space|vertical-align|line-height|letter-spacing|list-style-type|caption-side|float|gap"
    r"|align-items|justify-content|display|visibility|overflow(-[xy])?|clip-path"
)
# Libraries fold their parts with these, and unfold them with rules for clicks, which are not kept.
_FOLDING = ("overflow", "height", "min-height", "max-height")
_FUNCTIONS = {"rgb", "rgba", "hsl", "hsla", "calc", "linear-gradient", "radial-gradient", "rotate", "translate"}
_FUNCTIONS |= {"scale", "matrix", "skewx", "skewy"}
_PLAIN_TOKENS = {"whitespace", "comment", "literal", "ident", "hash", "string", "number", "percentage", "dimension"}
_DEEPEST = 20


def inline_stylesheets(soup: BeautifulSoup) -> None:
    """Moves the rules of each <style> onto the elements that they match, where they cannot reach the report."""
    rules = [rule for style in soup.find_all("style") for rule in _rules(style.extract().string or "")]
    if not rules:
        return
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


def safe_style(style: str) -> str:
    """Gives the declarations of a `style` attribute that may stay."""
    with contextlib.suppress(ValueError):  # tinycss2 cannot read a number of thousands of digits
        return ";".join(_written(one, _with_prefixed_ids(one.value)) for one in _safe_declarations(style))
    return ""


def safe_value(value: str) -> str | None:
    """Gives the value of an SVG attribute, or None if it may refer to anything outside the page."""
    if "(" not in value:  # it loads nothing, and may be the data of a path, which is long and is not CSS
        return value
    with contextlib.suppress(ValueError):
        if _is_safe(tokens := tinycss2.parse_component_value_list(value)):
            return _with_prefixed_ids(tokens) if any(map(_referenced_id, tokens)) else value
    return None


def _rules(stylesheet: str) -> Iterator[tuple[str, str]]:
    """Gives each selector with its safe declarations. At-rules such as @media and @import are left out."""
    with contextlib.suppress(ValueError, RecursionError):
        for rule in tinycss2.parse_stylesheet(stylesheet, skip_comments=True):
            if rule.type != "qualified-rule":
                continue
            kept = (one for one in _safe_declarations(rule.content) if not one.lower_name.startswith(_FOLDING))
            declarations = ";".join(_written(one, tinycss2.serialize(one.value)) for one in kept)
            for is_comma, selector in itertools.groupby(rule.prelude, lambda token: token == ","):
                if not is_comma:
                    yield tinycss2.serialize(selector).strip(), declarations


def _matching(soup: BeautifulSoup, selector: str) -> list[Tag]:
    if selector and not re.fullmatch(r"#[\w-]+", selector):  # a lone id has been looked up already
        with contextlib.suppress(Exception):  # a pseudo-element, or a selector that soupsieve does not know
            return list(soup.select(selector))
    return []


def _safe_declarations(content: str | Sequence[Node]) -> list[Declaration]:
    declarations = (
        one for one in tinycss2.parse_blocks_contents(content, skip_comments=True) if one.type == "declaration"
    )
    return [one for one in declarations if _PROPERTY.fullmatch(one.lower_name) and _is_safe(one.value)]


def _written(declaration: Declaration, value: str) -> str:
    return f"{declaration.lower_name}:{value.strip()}" + (" !important" if declaration.important else "")


def _is_safe(tokens: Sequence[Node], depth: int = 0) -> bool:
    """Says whether a value holds only plain tokens, known functions, and references to ids in the page."""
    for token in tokens:
        if token.type == "function" and token.lower_name in _FUNCTIONS:
            if depth >= _DEEPEST or not _is_safe(token.arguments, depth + 1):
                return False
        elif token.type not in _PLAIN_TOKENS and (depth or not _referenced_id(token)):
            return False
    return True


def _referenced_id(token: Node) -> str | None:
    """Gives the id in `url(#id)` or `url("#id")`, and None for any other token."""
    address = token.value if token.type == "url" else ""
    if token.type == "function" and token.lower_name == "url":
        address = next((part.value for part in token.arguments if part.type == "string"), "")
    return address[1:] if re.fullmatch(r"#[\w.:-]+", address) else None


def _with_prefixed_ids(tokens: Sequence[Node]) -> str:
    prefixed = (
        tinycss2.parse_one_component_value(f"url(#{ID_PREFIX}{name})") if (name := _referenced_id(token)) else token
        for token in tokens
    )
    return str(tinycss2.serialize(prefixed))
