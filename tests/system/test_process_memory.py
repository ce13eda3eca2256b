"""The peak of resident memory is right both for the user and in the run."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import greenprof as gp
from greenprof.system import peaks
from tests.support.basics import MIB, fresh_pages, linux_only, spike

pytestmark = linux_only


def users_mark():
    """What `ru_maxrss` gives, less the part that a process inherits."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def test_a_profile_leaves_the_users_peak_alone():
    spike(200 * MIB)
    before = users_mark()
    with gp.profile():
        pass
    assert users_mark() >= 0.99 * before


def test_a_new_record_is_exact():
    peaks._reset_mark()
    with gp.profile() as run:
        spike(16 * MIB)
    assert run.peak_rss_delta_bytes == pytest.approx(16 * MIB, abs=3 * MIB)
    assert abs(run.rss_growth_bytes) < 3 * MIB
    assert run.timeline.rss_bytes.max() == run.peak_rss_bytes
    assert run.summary.source["peak_rss_bytes"] == "measured"


def test_following_tensors_is_exact_below_a_record_and_keeps_the_outer_peak():
    peaks._reset_mark()
    with gp.profile() as outer:
        spike(120 * MIB)
        with gp.profile(memory=True) as inner:
            spike(30 * MIB)
    assert outer.peak_rss_delta_bytes == pytest.approx(120 * MIB, abs=4 * MIB)
    assert inner.peak_rss_delta_bytes == pytest.approx(30 * MIB, abs=4 * MIB)


def test_below_a_record_the_peak_is_sampled_and_says_so():
    spike(300 * MIB)
    with gp.profile() as run:
        held = fresh_pages(50 * MIB)
    assert run.peak_rss_delta_bytes == pytest.approx(len(held), abs=6 * MIB)
    assert run.summary.source["peak_rss_bytes"] == "sampled"
    assert "sampled" in repr(run)


def test_below_a_record_a_numpy_temporary_is_still_seen():
    spike(500 * MIB)

    def peak():
        with gp.profile() as run:
            time.sleep(0.05)
            np.ones(25 * MIB).sum()
            time.sleep(0.01)
        return run.peak_rss_delta_bytes

    # A busy machine can keep the sampling thread from a core, which only ever lowers the figure.
    assert max(peak() for _ in range(3)) == pytest.approx(200 * MIB, rel=0.15)


def test_page_faults_tell_of_a_spike_that_no_sample_could_see():
    spike(500 * MIB)
    with gp.profile() as run:
        sum(map(len, map(b"x".__mul__, [200 * MIB])))  # all in one call, which holds the GIL
    assert run.peak_rss_delta_bytes < 50 * MIB and "Page faults show" in run.peak_rss_method
