"""The viewer in a real browser. A notebook, a saved page and a report all run this one script."""

import json
import random
import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import greenprof as gp
from greenprof.results.units import SCALES, quantity
from greenprof.views.renderers import viewer
from tests.support.basics import HOSTILE
from tests.support.simulated_work import Timed, batch, marked_run

pytestmark = pytest.mark.browser


@pytest.fixture
def show(tab, tmp_path):
    """Opens a result's page at one of its tabs, and gives that tab's pane."""
    expect.set_options(timeout=30_000)

    def open_page(result, title=None):
        result.to_html(tmp_path / "result.html")
        tab.goto((tmp_path / "result.html").as_uri())
        tab.get_by_role("tab", name=title).first.click()
        return tab.locator(".gp-pane.gp-open")

    yield open_page
    assert (tab.outside_requests, tab.errors) == ([], [])


@pytest.fixture
def training(work):
    """Forward, the root takes 1 s, its parts 2 s and 4 s, and their part 3 s. Backward takes twice as long."""
    model = Timed(work, 1, Timed(work, 2, Timed(work, 3)), Timed(work, 4))
    with gp.profile() as run:
        model(batch()).sum().backward()
        work.sleep(10)
    return run


def column(pane, label):
    table = pane.locator("table").first
    headings = table.locator("th").all_inner_texts()
    return table.locator(f"tbody td:nth-child({headings.index(label) + 1})").all_inner_texts()


def click(pane, name):
    pane.get_by_role("button", name=re.compile(f"^{name}( [↑↓])?$")).first.click()


def test_the_tree_sums_forward_and_backward_over_children(show, training):
    pane = show(training, "Layers")
    assert column(pane, "Layer") == ["model", "parts", "0 (Timed)", "parts", "0 (Timed)", "1 (Timed)"]
    assert column(pane, "Time") == ["30.0 s", "27.0 s", "15.0 s", "9.00 s", "9.00 s", "12.0 s"]
    assert column(pane, "Forward") == ["10.0 s", "9.00 s", "5.00 s", "3.00 s", "3.00 s", "4.00 s"]
    assert column(pane, "Backward") == ["20.0 s", "18.0 s", "10.0 s", "6.00 s", "6.00 s", "8.00 s"]
    bar = pane.locator(".gp-bar").first
    assert bar.locator("i").bounding_box()["width"] == pytest.approx(bar.bounding_box()["width"] * 30 / 40, abs=0.5)
    pane.locator(".gp-step button").nth(2).click()
    assert column(pane, "Layer") == ["model", "parts", "0 (Timed)", "1 (Timed)"]


def test_the_icicle_is_as_wide_as_the_time_and_zooms_in_and_out(show, tab, training):
    icicle = show(training, "Layers").locator(".gp-icicle")
    box, whole = icicle.locator('[data-tip^="model.parts.1 "]'), icicle.bounding_box()["width"]
    assert box.bounding_box()["width"] == pytest.approx(whole * 12 / 30, abs=1)
    box.hover()
    expect(tab.locator(".gp-tip")).to_contain_text("Forward 4.00 s, backward 8.00 s")
    box.click()
    assert box.bounding_box()["width"] == pytest.approx(whole, abs=1)
    box.click()
    assert box.bounding_box()["width"] == pytest.approx(whole * 12 / 27, abs=1)
    tab.get_by_role("button", name="Zoom out").click()
    assert box.bounding_box()["width"] == pytest.approx(whole * 12 / 30, abs=1)


def test_ten_thousand_layers_are_filtered_sorted_and_grouped_with_few_elements(show, huge_run):
    pane = show(huge_run, "Layers")
    assert pane.locator("*").count() < 3_000
    click(pane, "List")
    click(pane, "Params")
    assert column(pane, "Layer")[0] == "9999 (Linear)"
    expect(pane).to_contain_text("20 of 10,001 rows")
    click(pane, "Show more")
    assert len(column(pane, "Layer")) == 220
    pane.get_by_label("Filter").fill("LINEAR")
    assert column(pane, "Layer") == ["9999 (Linear)"]
    pane.get_by_label("Filter").fill("99*9 (l")
    assert column(pane, "Layer") == ["9999 (Linear)"]
    click(pane, "By type")
    pane.get_by_label("Filter").fill("999")  # 999, 1999 to 8999, and 9990 to 9999
    assert dict(zip(column(pane, "Type"), column(pane, "Layers"), strict=True)) == {"Linear": "1", "Identity": "18"}


def test_changes_in_layers_sort_as_numbers(show, work):
    runs = []
    for name, slow_s in [("before", 0.001), ("after", 1.1)]:  # as text, "1.10 s" would come below "90.0 ms"
        model = nn.Sequential(Timed(work, 0.09), Timed(work, slow_s))
        with gp.profile(name) as run:
            model(batch())
        runs.append(run)
    pane = show(gp.compare(runs), "Layers")
    click(pane, "After")
    assert column(pane, "After")[:2] == ["1.10 s", "90.0 ms"]


def test_it_works_by_keyboard(show, tab, training):
    pane = show(training, "Layers")
    for key in ["ArrowRight", "ArrowLeft"]:
        tab.keyboard.press(key)
    expect(pane).to_have_attribute("aria-label", "Layers")
    for key in ["Tab", "End"]:
        tab.keyboard.press(key)
    expect(tab.locator(".gp-tip")).to_contain_text("model.parts.0.parts.0 (Timed)")
    tab.keyboard.press("Tab")
    tab.keyboard.type("parts.1")
    for key in ["Tab", "Tab", "Enter"]:
        tab.keyboard.press(key)
    assert column(pane, "Layer") == ["parts.1"]


@pytest.mark.parametrize("width", [390, 900])
def test_every_tab_fits_and_shows_its_charts_whole(show, tab, result, width):
    tab.set_viewport_size({"width": width, "height": 800})
    pane = show(result)
    for button in tab.get_by_role("tab").all():
        button.click()
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        assert not re.search("cannot be shown|is left out|undefined|NaN|null", pane.inner_text())
        for chart in pane.locator("svg:visible").all():
            assert chart.bounding_box()["x"] + chart.bounding_box()["width"] <= width


def test_text_in_charts_follows_the_theme(show, tab, saved_run):
    label = show(saved_run, "Timeline").locator("svg text").first
    for scheme in ["light", "dark"]:
        tab.emulate_media(color_scheme=scheme)
        expect(label).to_have_css("fill", tab.evaluate("getComputedStyle(document.body).color"))


def test_print_shows_every_tab_and_every_row(show, tab, work):
    model = nn.Sequential(*(Timed(work, 1) for _ in range(60)))
    with gp.profile() as run:
        model(batch())
    show(run, "Layers").get_by_label("Filter").fill("59")
    tab.emulate_media(media="print")
    expect(tab.locator(".gp-pane:visible")).to_have_count(tab.locator("[role=tab]").count())
    expect(tab.locator(".gp-pane[aria-label=Layers] .gp-explorer tbody tr:visible")).to_have_count(61)


def test_names_stay_text(show, tab):
    model = nn.Sequential()
    for name in [HOSTILE, "constructor", "__proto__", "lone \ud800"]:
        model.add_module(name, nn.Linear(2, 2))
    with gp.profile(HOSTILE) as run:
        model(torch.ones(2))
    pane = show(run, "Layers")
    assert tab.title().startswith(HOSTILE)
    assert set(column(pane, "Layer")) == {"model", HOSTILE, "constructor", "__proto__", "lone \ufffd"}
    assert tab.locator("b", has_text=re.compile("^x$")).count() == 0


def test_amounts_read_the_same_in_the_browser_as_in_python(tab):
    draw = random.Random(0)
    values = [0, 1, 999.6, 1024, 99.96, *(draw.choice([1, -1]) * 10 ** draw.uniform(-10, 13) for _ in range(200))]
    cases = [(value, unit) for value in values for unit in [*SCALES, "", "×", "items/s"]]
    # The last digit of a percentage of 15 digits is beyond a float.
    cases = [(value, unit) for value, unit in cases if unit != "share" or abs(value) < 1e6]
    tab.add_script_tag(content=viewer.script())
    words = tab.evaluate("([cases, scales]) => cases.map((given) => quantity(...given, scales))", [cases, SCALES])
    assert words == [quantity(*case) for case in cases]


def test_the_flame_graph_zooms_and_only_your_own_code_is_green(show, clock):
    def helper(_):
        clock.sleep(0.3)

    with gp.profile() as run:
        json.dumps(1j, default=helper)
        clock.sleep(0.3)
    pane = show(run, "Functions")
    own, library = (pane.locator(".gp-icicle button", has_text=name).last for name in ("helper", "dumps"))
    assert "46, 158, 107" in own.evaluate("box => getComputedStyle(box).backgroundColor")
    assert "46, 158, 107" not in library.evaluate("box => getComputedStyle(box).backgroundColor")
    half = library.bounding_box()["width"]
    library.click()
    assert library.bounding_box()["width"] == pytest.approx(2 * half, rel=0.15)


def test_the_steps_tab_tells_warm_up_from_outliers_and_has_the_forecast(show, work):
    pane = show(marked_run(work, [9, *[1] * 10, 5, *[1] * 8]), "Steps")
    expect(pane.locator(".gp-chart svg:visible")).to_contain_text("warm-upoutlier")
    expect(pane.locator(".gp-chart svg:visible")).to_contain_text("9.00 s, cut")
    expect(pane.get_by_role("row", name="Marked, steady")).to_contain_text("18")
    expect(pane.get_by_role("row", name="Wall time")).to_contain_text(quantity(8 + 4 + 1000, "s"))
