"""`greenprof system-info --check`: records the sensors at rest and under load, and judges the trace."""
