"""The peak of resident memory."""

import pytest

import greenprof as gp
from greenprof.system import process_memory as peak_memory
from tests.support.basics import MIB, linux_only, spike


@linux_only
def test_a_short_spike_is_caught_and_an_earlier_one_is_not():
    spike(200 * MIB)
    with gp.profile() as run:
        spike(16 * MIB)
    assert run.peak_rss_delta_bytes == pytest.approx(16 * MIB, abs=3 * MIB)
    assert abs(run.rss_growth_bytes) < 3 * MIB
    assert run.timeline.rss_bytes.max() == run.peak_rss_bytes


@linux_only
def test_an_inner_block_does_not_erase_the_outer_peak():
    with gp.profile() as outer:
        spike(120 * MIB)
        with gp.profile() as inner:
            spike(30 * MIB)
    assert outer.peak_rss_delta_bytes == pytest.approx(120 * MIB, abs=4 * MIB)
    assert inner.peak_rss_delta_bytes == pytest.approx(30 * MIB, abs=4 * MIB)


def test_where_the_mark_cannot_be_reset_memory_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(peak_memory, "_reset_mark", lambda: False)
    spike(300 * MIB)
    with gp.profile() as run:
        held = b"x" * (50 * MIB)
    assert run.peak_rss_delta_bytes == pytest.approx(len(held), abs=6 * MIB)
    assert "Sampled" in run.summary.note["peak_rss_bytes"]
    assert "sampled" in repr(run)
