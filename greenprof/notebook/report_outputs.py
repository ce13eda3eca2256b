"""A notebook's Markdown and rich outputs as HTML that runs no foreign script and asks no server for anything."""

import base64
import contextlib
import json
import re
from html import escape
from typing import Any

import nh3

from greenprof.views import document

_ATTRIBUTES = nh3.ALLOWED_ATTRIBUTES | {"*": {"style", "title", "id"}}
_STYLES = {"color", "background-color", "font-weight", "font-style", "text-align", "white-space", "width", "height"}
_OWN_WIDGETS = ("(Tabs in a running notebook", "(A widget for")


def offline(markup: str) -> str:
    def kept(tag: str, attribute: str, value: str) -> str | None:
        is_embedded = value.lstrip().lower().startswith("data:")
        if attribute == "src":
            return value if value.startswith("data:image/") else None
        return None if (attribute == "href" and is_embedded) or (attribute == "id" and "vega" in value) else value

    markup = re.sub(r'<a class="anchor-link".*?</a>', "", str(markup))
    schemes = nh3.ALLOWED_URL_SCHEMES | {"data"}
    return nh3.clean(
        markup, attributes=_ATTRIBUTES, attribute_filter=kept, url_schemes=schemes, filter_style_properties=_STYLES
    )


def last_of_each_line(text: str) -> str:
    """A progress bar redraws its line."""
    return re.sub(r"[^\n]*\r(?!\n)", "", text)


def rich(data: dict[str, Any]) -> str:
    from nbconvert.filters import ansi2html, markdown2html_mistune

    plain = str(data.get("text/plain", ""))
    if not data or plain.startswith(_OWN_WIDGETS):
        return ""
    image = next((kind for kind in ("image/svg+xml", "image/png", "image/jpeg", "image/gif") if kind in data), None)
    markup = offline(data.get("text/html") or markdown2html_mistune(data.get("text/markdown", "")))
    if spec := _vega_lite(data):
        return document.chart_holder(spec)
    if image:
        content = base64.b64encode(data[image].encode()).decode() if "svg" in image else "".join(data[image].split())
        markup = f'<img alt="{escape(plain)}" src="data:{image};base64,{escape(content)}">'
    elif not nh3.clean(markup, tags={"img"}).strip():
        markup = f"<pre>{ansi2html(plain or 'This output needs a running notebook.')}</pre>"
    return f'<div class="nb-out">{markup}</div>'


def _vega_lite(data: dict[str, Any]) -> dict[str, Any] | None:
    """The user's own Altair chart, unless it loads its data from somewhere."""
    spec = next((value for kind, value in data.items() if kind.startswith("application/vnd.vegalite.")), None)
    markup = str(data.get("text/html", ""))
    if spec is None and "altair-viz" in markup and (start := markup.rfind("})({")) >= 0:
        with contextlib.suppress(ValueError):
            spec = json.JSONDecoder().raw_decode(markup, start + 3)[0]
    if not isinstance(spec, dict) or '"url"' in json.dumps(spec):
        return None
    return {"background": "white"} | {key: value for key, value in spec.items() if key not in ("$schema", "usermeta")}
