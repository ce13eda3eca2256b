"""The timeline."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenprof.system.sampling import MAX_POINTS, Timeline


@given(st.integers(1, 5000), st.randoms(use_true_random=False))
def test_a_thinned_timeline_stays_small_and_keeps_peaks_and_means(count, random):
    timeline, peak_at = Timeline(), random.randrange(1, count + 1)
    timeline.add(0.0, {"rss_bytes": 1})
    for step in range(1, count + 1):
        timeline.add(
            step / 10, {"rss_bytes": 99 if step == peak_at else 1, "gpu0:power_w": 300 if step == peak_at else 10}
        )
    rows = [vars(point) | point.metrics for point in timeline.points()]
    assert len(rows) <= MAX_POINTS
    assert max(row["rss_bytes"] for row in rows) == 99
    assert max(row["gpu0:peak_power_w"] for row in rows[1:]) == 300
    joules = sum(row["gpu0:power_w"] * (row["time_s"] - last["time_s"]) for last, row in itertools.pairwise(rows))
    assert joules == pytest.approx(count + 29, rel=1e-3)
