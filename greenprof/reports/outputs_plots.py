"""Interactive plots. The report has Vega-Lite for its own charts, so it can draw Altair's, and no others."""

import contextlib
import json
import re
from typing import Any

from greenprof.reports.images_placeholders import placeholder
from greenprof.views.renderers import document

_PLOTLY = "application/vnd.plotly.v1+json"


def altair(data: dict[str, Any]) -> str | None:
    """None if the output is no such chart."""
    spec = next((value for kind, value in data.items() if kind.startswith("application/vnd.vegalite.")), None)
    markup = str(data.get("text/html", ""))
    if spec is None and "altair-viz" in markup and (start := markup.rfind("})({")) >= 0:
        with contextlib.suppress(ValueError):
            spec = json.JSONDecoder().raw_decode(markup, start + 3)[0]
    if not isinstance(spec, dict) or _names_an_address(spec) or "url(" in json.dumps(spec).lower():
        return None
    own = {key: value for key, value in spec.items() if key not in ("$schema", "usermeta")}
    return document.chart_holder({"background": "white"} | own)


def _names_an_address(part: object) -> bool:
    if isinstance(part, dict):  # the data may have a column called "url", which loads nothing
        rest = (value for key, value in part.items() if key not in ("datasets", "values"))
        return "url" in part or any(map(_names_an_address, rest))
    return isinstance(part, list) and any(map(_names_an_address, part))


def plot_as_html(data: dict[str, Any]) -> str | None:
    """For a plot that cannot be drawn: what it was, and how to have it in a report."""
    markup = str(data.get("text/html", ""))
    if _PLOTLY in data or "plotly-graph-div" in markup:
        advice = 'To have it in a report, show it as a picture: fig.show("png").'
        return placeholder(f"{_plotly_name(data.get(_PLOTLY, {}))} is left out, since it needs a script. {advice}")
    if "altair-viz" in markup or any(kind.startswith("application/vnd.vegalite.") for kind in data):
        return placeholder("An Altair chart is left out, since it loads data or pictures from an address.")
    return None


def _plotly_name(figure: dict[str, Any]) -> str:
    title = figure.get("layout", {}).get("title") or ""
    title = re.sub(r"<[^>]*>", " ", title.get("text", "") if isinstance(title, dict) else title).strip()
    kinds = ", ".join(dict.fromkeys(trace.get("type", "scatter") for trace in figure.get("data", [])))
    return (f'The Plotly figure "{title}"' if title else "A Plotly figure") + (f" ({kinds})" if kinds else "")
