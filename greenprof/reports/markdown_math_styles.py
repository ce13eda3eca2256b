"""Chromium ignores MathML's `mathvariant` and `menclose`, so those looks are given as Unicode letters and as CSS."""

import contextlib
import re
import unicodedata
from xml.etree.ElementTree import Element

_STRUCK_THROUGH = "background:linear-gradient(to top left,transparent 46%,currentColor 50%,transparent 54%)"
_BOXED = "border:1px solid;padding:.2em"


def apply(element: Element) -> None:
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
    """As from LATIN SMALL LETTER X to MATHEMATICAL BOLD SMALL X. The names of a few, such as ℝ, lack the first word."""
    letter = re.sub(r"^(LATIN|GREEK) | LETTER", "", unicodedata.name(character, ""))
    style = re.sub(r"BOLD-|-(?=BOLD|ITALIC)", lambda match: match[0].replace("-", " "), variant.upper())
    upright = style.removesuffix(" ITALIC")  # digits have no italics
    for name in (f"MATHEMATICAL {style} {letter}", f"{style} {letter}", f"MATHEMATICAL {upright} {letter}"):
        with contextlib.suppress(KeyError):
            return unicodedata.lookup(name)
    return character
