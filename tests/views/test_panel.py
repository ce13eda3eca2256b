"""The viewer as a widget, and a page where libraries are missing."""

import ipywidgets

from greenprof.views import widgets
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import viewer
from tests.support.basics import RELEASED, run_python


def test_ten_thousand_layers_take_less_than_thirty_bytes_each(huge_run):
    assert len(viewer.pack(page_of(huge_run))) < 10_000 * 30


def test_old_panels_are_closed(monkeypatch):
    monkeypatch.setattr(widgets, "MOST_OPEN", 1)
    counts = []
    for _ in range(3):
        widgets.of_tabs("")
        counts.append(len(ipywidgets.widgets.widget._instances))
    assert len(set(counts)) == 1


def test_a_page_is_written_without_ipython_and_the_chart_libraries_stay_out_of_the_process():
    printed = run_python(f"""
        import sys
        sys.modules.update(IPython=None, ipywidgets=None)
        import greenprof as gp
        print(gp.load({str(RELEASED / "run-format-1.json")!r}).to_html())
        assert not {{"altair", "jsonschema", "vl_convert"}} & set(sys.modules)
    """)
    assert "Wall time" in printed
