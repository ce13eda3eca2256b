"""`greenprof system-info --check`: reads every sensor at rest and under load, and judges the readings."""
