"""The Green Score."""

import dataclasses

import pytest

import greenprof as gp


def test_not_measuring_never_raises_the_score(powercap, clock):
    zone = powercap.zone("intel-rapl:0", "package-0")
    result = gp.benchmark(lambda: (clock.sleep(0.002), zone.add(1)), iterations=10)
    points = result.score_parts.set_index("part").points
    assert (points["Energy per item"], points["Model size"]) == (15, 0)  # 1 J is halfway from 1 mJ to 1 kJ
    assert result.green_score == pytest.approx(points.sum())
    for unmeasured in ({"energy_status": "partial"}, {"energy_per_item_j": None}, {"peak_rss_delta_bytes": None}):
        assert dataclasses.replace(result, **unmeasured).green_score < result.green_score
