"""The roofline."""

import pytest
from torch import nn

import greenprof as gp
from tests.support.basics import by_layer


@pytest.mark.slow
def test_the_roofline_says_what_bounds_each_layer():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Flatten(0), nn.AdaptiveAvgPool1d(1), nn.Tanh())
    model[2] = nn.Unflatten(0, (1, -1))
    model.insert(3, nn.Flatten(1))
    result = gp.benchmark(model, (1024, 1024), iterations=1, roofline=True)
    assert list(by_layer(result).bound[["0", "1", "5"]]) == ["compute", "memory", "python"]
    assert "Roofline" in result.charts
