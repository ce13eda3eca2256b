"""Amounts with their units."""

import pytest

from greenprof.results.units import quantity


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0.0009999, "s", "1.00 ms"),
        (1.5e-6, "s", "1.50 µs"),
        (90, "s", "90.0 s"),
        (7200, "s", "2 h 0 min"),
        (0, "s", "0 s"),
        (1000, "B", "1,000 B"),
        (-3 << 20, "B", "-3.00 MiB"),
        (1234.5, "J", "1.23 kJ"),
        (25_557_032, "count", "25.6 M"),
        (0.0001, "share", "<0.1%"),
        (None, "J", "–"),
    ],
)
def test_units(value, unit, text):
    assert quantity(value, unit) == text
