"""The Altair charts, and the images that are made of them."""

import itertools
import re
from functools import partial
from xml.etree import ElementTree

import altair
import pytest
import vl_convert

from greenprof.views.charts import scatter, series
from greenprof.views.charts.bars import Bar, bars
from greenprof.views.page import Chart
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import viewer
from tests.support.basics import HOSTILE

SVG = "{http://www.w3.org/2000/svg}"


def image_of(function, *arguments):
    return ElementTree.fromstring(viewer.as_image(Chart("", partial(function, *arguments)))["svg"])


def texts(image, tag="text"):
    return ["".join(found.itertext()).replace("\u200b", "") for found in image.iter(SVG + tag)]


def test_every_chart_is_valid_vega_lite_and_its_image_has_tooltips(result):
    charts = page_of(result).charts()
    assert charts and list(result.charts) == [chart.title for chart in charts]
    for chart in result.charts.values():
        assert isinstance(chart, altair.TopLevelMixin)
        chart.to_dict(validate=True)
    for chart in charts:
        assert texts(ElementTree.fromstring(viewer.as_image(chart)["svg"]), "title"), chart.title


def test_a_user_can_restyle_and_save_a_chart(saved_run, tmp_path):
    saved_run.charts["Memory"].properties(width=700, title="Mine").save(tmp_path / "memory.svg")
    image = ElementTree.parse(tmp_path / "memory.svg").getroot()
    assert "Mine" in texts(image) and float(image.get("width")) > 700


@pytest.mark.parametrize("name", ["constructor", "__proto__", HOSTILE, 'a,"b"', "lone \ud800", "nul \x00", "007"])
def test_no_name_blanks_a_chart(name):
    plain = re.sub("[\ud800\x00].*", "", name)[:12]
    points = [scatter.Point(name, 1, 2, True, "", True), scatter.Point("other", 2, 1, True, "", False)]
    for image in [
        image_of(bars, [Bar(name, 1.0, "one"), Bar("other", 2.0, "two")], "median_s"),
        image_of(series.distributions, {name: [1.0, 1.1, 1.2], "other": [2.0, 2.1, 2.2]}),
        image_of(scatter.trade_offs, points, "median_s", "model_bytes"),
    ]:
        assert any(plain in text for text in texts(image) + texts(image, "title"))
        assert any("other" in text for text in texts(image))


def test_axes_show_plain_numbers_and_never_negative_costs():
    points = [scatter.Point(str(n), n * 1e-5, n * 1e3, True, "", False) for n in (1, 40, 900)]
    for image in [
        image_of(series.distributions, {"model": [0.126, 0.134, 0.189]}),
        image_of(scatter.trade_offs, points, "median_s", "items_per_s"),
    ]:
        assert not [text for text in texts(image) if re.fullmatch(r"[−-][\d.,]+|[\d.]+e[+-]\d+", text)]


def test_labels_cover_no_point_and_no_other_label():
    points = [(100 + 9 * (n % 4), 100 + 9 * (n // 4)) for n in range(12)]
    found = scatter.placed_labels(points, [f"width={n}" for n in range(12)])
    assert len(found) >= 6
    for label, (x, y) in itertools.product(found, points):
        assert not (label.box.left <= x <= label.box.right and label.box.top <= y <= label.box.bottom)
    assert not any(one.box.meets(other.box) for one, other in itertools.combinations(found, 2))


def test_labels_follow_their_points_when_a_chart_is_resized():
    points = [scatter.Point("quick", 1.0, 1.0, True), scatter.Point("slow", 2.0, 2.0, True)]
    chart = scatter.trade_offs(points, "median_s", "items_per_s").properties(width=1000)
    image = ElementTree.fromstring(vl_convert.vegalite_to_svg(chart.to_dict()))
    (label,) = (text for text in image.iter(SVG + "text") if text.text == "slow")
    # The axis runs from 0.9 to 2.1.
    assert float(re.search(r"\(([\d.]+),", label.get("transform"))[1]) == pytest.approx(1000 * 1.1 / 1.2, abs=80)
