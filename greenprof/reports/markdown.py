"""Markdown as nbconvert reads it, with its formulas typeset. What this gives still has to be cleaned."""

import re
from html import escape, unescape
from typing import Any

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from greenprof.reports.images_placeholders import placeholder
from greenprof.reports.markdown_formulas import Typesetter, is_prices


def as_html(source: str, typesetter: Typesetter) -> str:
    return MarkdownWithMath(renderer=_MarkdownRenderer(typesetter)).render(source)


class _MarkdownRenderer(IPythonRenderer):
    def __init__(self, typesetter: Typesetter) -> None:
        super().__init__(escape=False)
        self._typesetter = typesetter

    def inline_math(self, body: str) -> str:
        return f"${escape(body)}$" if is_prices(body) else self._typesetter.formula(body, is_block=False)

    def block_math(self, body: str) -> str:
        return self._typesetter.formula(body, is_block=True)

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def block_html(self, html: str) -> str:
        """Jupyter typesets formulas inside HTML too."""
        return self._typesetter.in_html(html) + "\n"

    def block_mermaidjs(self, code: str) -> str:
        return f"<pre>{escape(code)}</pre>{placeholder('This Mermaid diagram is shown as its source.')}"

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        """With the id that Jupyter gives it, so that a table of contents works."""
        name = unescape(re.sub(r"<[^>]*>", "", text)).replace(" ", "-")
        return f'<h{level} id="{escape(name)}">{text}</h{level}>\n'

    def _embed_image_or_attachment(self, src: str) -> str:
        """Cleaning does that, for <img> tags too. nbconvert would raise on a name that is not ASCII."""
        return src
