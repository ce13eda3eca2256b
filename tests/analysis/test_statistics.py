"""Intervals, against SciPy's and against simulated noise."""

import random

import numpy as np
import pytest
from scipy import stats

from greenprof.analysis import statistics
from greenprof.analysis.ranking import pareto_front


@pytest.mark.parametrize("count", [6, 17, 100, 201, 1000])
def test_the_interval_of_a_median_is_scipys(count):
    expected = stats.quantile_test(np.arange(count)).confidence_interval(0.95)
    assert statistics.median_interval(range(count)) == pytest.approx(tuple(expected), abs=count > 200)


def test_the_interval_of_a_mean_is_scipys():
    values = [1.0, 1.4, 0.7, 1.1]
    assert statistics.mean_interval(values) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval()), rel=1e-3
    )


def test_pairing_sees_through_a_load_that_comes_and_goes():
    generator = random.Random(0)

    def verdict(factor):
        loads = [generator.choice([1, 1, 3]) for _ in range(200)]
        first, second = ([load * f * generator.lognormvariate(0, 0.03) for load in loads] for f in (factor, 1))
        return statistics.judge(*statistics.paired_ratio(first, second))

    assert sum(verdict(1) in ("above", "below") for _ in range(100)) <= 5
    assert sum(verdict(1.03) == "above" for _ in range(100)) >= 90


def test_the_pareto_front():
    rows = [{"median_s": s, "accuracy": a} for s, a in [(1, 0.5), (2, 0.9), (3, 0.8), (1, 0.4)]]
    assert pareto_front(rows, ["median_s", "accuracy"]) == rows[:2]
