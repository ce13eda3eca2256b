"""Plumbing that knows nothing about profiling: files, clocks, threads, interrupts and patching."""
