"""Renders Markdown as nbconvert reads it, with its TeX as MathML. What this gives still has to be cleaned."""

import contextlib
import itertools
import re
import unicodedata
from html import escape, unescape
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from greenprof.reports.cleaning import placeholder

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
_ALIGNED = re.compile(r"\\(begin|end)\{(?:(?:align|aligned|eqnarray|flalign)\*?\}|align(?:ed)?at\*?\}(?:\{\d+\})?)")
_CENTRED = re.compile(r"\\(begin|end)\{(?:gather|gathered|multline)\*?\}")
_UNSEEN = re.compile(
    r"\\(?:begin|end)\{(?:equation|displaymath)\*?\}|\\(?:label|require)\{[^{}]*\}|\\no(?:number|tag)\b"
)
_TAG = re.compile(rf"\\tag(\*?)\s*({_GROUP})")
# What MathJax knows and latex2mathml does not.
_MISSING = {r"\arg": r"\newcommand{\arg}{\operatorname{arg}}", r"\eqref": r"\newcommand{\eqref}[1]{(\text{#1})}"}
_NOT_PROSE = re.compile(
    r"(<!--.*?(?:-->|\Z)"
    r"|<(?:pre|code|script|style|svg|math)\b.*?</(?:pre|code|script|style|svg|math)>"
    r"""|</?[a-zA-Z!](?:=\s*"[^"]*"|=\s*'[^']*'|[^<>])*+>)""",
    re.DOTALL,
)
_STRUCK_THROUGH = "background:linear-gradient(to top left,transparent 46%,currentColor 50%,transparent 54%)"
_BOXED = "border:1px solid;padding:.2em"


class Typesetter:
    """Turns TeX into MathML for one notebook, since a macro that one formula defines holds for the later ones."""

    def __init__(self) -> None:
        self._macros = dict(_MISSING)

    def formula(self, tex: str, *, is_block: bool) -> str:
        """Gives a formula as MathML, or else its source with a placeholder."""
        body = _UNSEEN.sub("", _DEFINITION.sub(self._define, tex))
        body = _CENTRED.sub(r"\\\1{matrix}", _ALIGNED.sub(r"\\\1{align*}", body))
        body = _TAG.sub(lambda tag: rf"\qquad\text{tag[2]}" if tag[1] else rf"\qquad(\text{tag[2]})", body)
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
        """Gives only the macros that a formula uses, so that a faulty one spoils no other formula."""
        needed: dict[str, str] = {}
        pending = [tex]
        while pending:
            for name in set(re.findall(r"\\[a-zA-Z]+", pending.pop())) & self._macros.keys() - needed.keys():
                needed[name] = self._macros[name]
                pending.append(needed[name])
        return "".join(needed.values())

    def in_text(self, text: str) -> str:
        """Gives plain text as HTML, with the formulas between its delimiters typeset."""
        parts, position = [], 0
        for match in _DELIMITED.finditer(text):
            inline = match["inline"] or match["parenthesised"]
            if inline and _is_prices(inline):
                continue
            tex = inline or match["block"] or match["bracketed"] or match["environment"]
            parts += [escape(text[position : match.start()]), self.formula(tex, is_block=not inline)]
            position = match.end()
        return "".join(parts) + escape(text[position:])

    def in_html(self, markup: str) -> str:
        """Typesets the formulas in markup. That may leave tags open, as in Markdown, so it is not parsed as a tree."""
        parts = _NOT_PROSE.split(markup)
        parts[::2] = (self.in_text(unescape(text)) if _DELIMITED.search(text) else text for text in parts[::2])
        return "".join(parts)


def as_html(source: str, typesetter: Typesetter) -> str:
    """Renders Markdown as HTML."""
    return MarkdownWithMath(renderer=_MarkdownRenderer(typesetter)).render(source)


class _MarkdownRenderer(IPythonRenderer):
    """Changes nbconvert's renderer so that its HTML needs neither MathJax nor Mermaid."""

    def __init__(self, typesetter: Typesetter) -> None:
        super().__init__(escape=False)
        self._typesetter = typesetter

    def inline_math(self, body: str) -> str:
        return f"${escape(body)}$" if _is_prices(body) else self._typesetter.formula(body, is_block=False)

    def block_math(self, body: str) -> str:
        return self._typesetter.formula(body, is_block=True)

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def block_html(self, html: str) -> str:
        """Typesets the formulas inside HTML, as Jupyter does."""
        return self._typesetter.in_html(html) + "\n"

    def block_mermaidjs(self, code: str) -> str:
        return f"<pre>{escape(code)}</pre>{placeholder('This Mermaid diagram is shown as its source.')}"

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        """Gives a heading the id that Jupyter gives it, so that a table of contents works."""
        name = unescape(re.sub(r"<[^>]*>", "", text)).replace(" ", "-")
        return f'<h{level} id="{escape(name)}">{text}</h{level}>\n'

    def _embed_image_or_attachment(self, src: str) -> str:
        """Leaves pictures for cleaning to embed. nbconvert would raise on a name that is not ASCII."""
        return src


def _mathml(tex: str, *, is_block: bool) -> str | None:
    """Converts TeX to MathML, or gives None if some of it is not understood."""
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
        _style_for_chromium(element)
        for name, argument in itertools.pairwise(element):
            if (
                argument.tag in ("mi", "msub", "munder")
                and name.tag in ("mi", "mo")
                and re.fullmatch("[a-z]{2,}", name.text or "")
            ):
                name.set("style", "margin-right:.17em")  # as in "log p"
    # latex2mathml's own serialiser would let a < in the formula open a tag.
    return ElementTree.tostring(tree, encoding="unicode", short_empty_elements=False)


def _is_prices(between_dollars: str) -> bool:
    """Says whether what stands between two dollar signs is prose, as in "from $5 to $10"."""
    return (
        between_dollars[:1].isdigit() and between_dollars[-1] in " (-–" and not re.search(r"[\\^_=]", between_dollars)
    )


def _style_for_chromium(element: Element) -> None:
    """Gives `mathvariant` and `menclose`, which Chromium ignores, as Unicode letters and as CSS."""
    if element.tag == "menclose":
        element.set("style", _STRUCK_THROUGH if "strike" in element.get("notation", "") else _BOXED)
    variant = element.get("mathvariant", "normal")
    if variant == "normal" or not element.text:
        return
    if element.tag == "mtext":  # it stays searchable
        looks = {"bold": "font-weight:bold", "italic": "font-style:italic", "monospace": "font-family:monospace"}
        element.set("style", ";".join(look for word, look in looks.items() if word in variant))
    else:
        element.text = "".join(_letter(character, variant) for character in element.text)


def _letter(character: str, variant: str) -> str:
    """Gives a letter in a mathematical font, by its Unicode name. A few names, as of ℝ, lack "MATHEMATICAL"."""
    letter = re.sub(r"^(LATIN|GREEK) | LETTER", "", unicodedata.name(character, ""))
    style = re.sub(r"BOLD-|-(?=BOLD|ITALIC)", lambda match: match[0].replace("-", " "), variant.upper())
    upright = style.removesuffix(" ITALIC")  # digits have no italics
    for name in (f"MATHEMATICAL {style} {letter}", f"{style} {letter}", f"MATHEMATICAL {upright} {letter}"):
        with contextlib.suppress(KeyError):
            return unicodedata.lookup(name)
    return character
