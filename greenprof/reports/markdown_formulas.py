"""TeX as MathML, which browsers typeset by themselves."""

import itertools
import re
from html import escape, unescape
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from greenprof.reports import markdown_math_styles
from greenprof.reports.images_placeholders import placeholder

_DELIMITED = re.compile(
    r"(?<!\\)\$\$(?P<block>.+?)(?<!\\)\$\$"
    r"|\\\[(?P<bracketed>.+?)\\\]"
    r"|(?P<environment>\\begin\{(?P<name>[a-zA-Z]+\*?)\}.*?\\end\{(?P=name)\})"
    r"|(?<!\\)\$(?P<inline>[^$]+?)(?<!\\)\$"
    r"|\\\((?P<parenthesised>.+?)\\\)",
    re.DOTALL,
)
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_DEFINITION = re.compile(
    r"\\(?P<kind>(?:re)?newcommand|DeclareMathOperator|def)\*?\s*\{?(?P<name>\\[a-zA-Z]+)\}?"
    rf"(?P<parameters>(?:\[\d\]|#\d)*)\s*(?P<meaning>{_GROUP})"
)
# latex2mathml knows few environments, and numbers each formula's lines from 1.
_ALIGNED = re.compile(r"\\(begin|end)\{(?:align|aligned|eqnarray|flalign)\*?\}")
_CENTRED = re.compile(r"\\(begin|end)\{(?:gather|gathered|multline)\*?\}")
_UNSEEN = re.compile(r"\\(?:begin|end)\{(?:equation|displaymath)\*?\}|\\label\{[^{}]*\}|\\nonumber\b")
_NOT_PROSE = re.compile(
    r"(<!--.*?(?:-->|\Z)"
    r"|<(?:pre|code|script|style|svg|math)\b.*?</(?:pre|code|script|style|svg|math)>"
    r"""|</?[a-zA-Z!](?:=\s*"[^"]*"|=\s*'[^']*'|[^<>])*+>)""",
    re.DOTALL,
)


class Typesetter:
    """Serves one notebook, since a macro that one formula defines holds for the later ones."""

    def __init__(self) -> None:
        self._macros: dict[str, str] = {}

    def formula(self, tex: str, *, is_block: bool) -> str:
        body = _UNSEEN.sub("", _DEFINITION.sub(self._define, tex))
        body = _CENTRED.sub(r"\\\1{matrix}", _ALIGNED.sub(r"\\\1{align*}", body))
        if not body.strip():
            return ""
        mathml = _mathml(self._definitions_for(body) + body, is_block=is_block)
        return mathml or f"<code>{escape(tex)}</code> {placeholder('This formula could not be typeset.')}"

    def _define(self, match: re.Match[str]) -> str:
        meaning = match["meaning"]
        if match["kind"] == "DeclareMathOperator":
            meaning = "{\\operatorname" + meaning.replace("\\,", "\u2009") + "}"
        count = re.findall(r"\d", match["parameters"])[-1:]
        self._macros[match["name"]] = f"\\newcommand{{{match['name']}}}{f'[{count[0]}]' if count else ''}{meaning}"
        return ""

    def _definitions_for(self, tex: str) -> str:
        """Only those that it uses, so that a faulty one spoils no other formula."""
        needed: dict[str, str] = {}
        pending = [tex]
        while pending:
            for name in set(re.findall(r"\\[a-zA-Z]+", pending.pop())) & self._macros.keys() - needed.keys():
                needed[name] = self._macros[name]
                pending.append(needed[name])
        return "".join(needed.values())

    def in_text(self, text: str) -> str:
        """Plain text as HTML, with the formulas between its delimiters typeset."""
        parts, position = [], 0
        for match in _DELIMITED.finditer(text):
            inline = match["inline"] or match["parenthesised"]
            if inline and is_prices(inline):
                continue
            tex = inline or match["block"] or match["bracketed"] or match["environment"]
            parts += [escape(text[position : match.start()]), self.formula(tex, is_block=not inline)]
            position = match.end()
        return "".join(parts) + escape(text[position:])

    def in_html(self, markup: str) -> str:
        """The markup may leave tags open, as a block in Markdown does, so it cannot be parsed as a tree."""
        parts = _NOT_PROSE.split(markup)
        parts[::2] = (self.in_text(unescape(text)) if _DELIMITED.search(text) else text for text in parts[::2])
        return "".join(parts)


def _mathml(tex: str, *, is_block: bool) -> str | None:
    braces = re.findall(r"\\.|[{}]", tex)
    if braces.count("{") != braces.count("}"):  # latex2mathml would typeset something else
        return None
    try:
        tree = convert_to_element(tex, display="block" if is_block else "inline")
    except Exception:  # its errors have no common base
        return None
    for element in tree.iter():
        if element.tag == "mi" and re.fullmatch(r"\\.+|&", element.text or ""):  # it passes on what it does not know
            return None
        element.text = element.text and unescape(element.text)
        markdown_math_styles.apply(element)
        for name, argument in itertools.pairwise(element):
            if name.tag == argument.tag == "mi" and re.fullmatch("[a-z]{2,}", name.text or ""):
                name.set("style", "margin-right:.17em")  # as in "log p"
    # latex2mathml's own serialiser would let a < in the formula open a tag.
    return ElementTree.tostring(tree, encoding="unicode", short_empty_elements=False)


def is_prices(between_dollars: str) -> bool:
    """As in "from $5 to $10"."""
    return (
        between_dollars[:1].isdigit() and between_dollars[-1] in " (-–" and not re.search(r"[\\^_=]", between_dollars)
    )
