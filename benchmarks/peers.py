"""Other profilers, each as a context manager that ends with its result in hand."""

import contextlib
from collections import Counter

import pandas as pd
import torch


@contextlib.contextmanager
def torch_profiler():
    with torch.profiler.profile() as profiler:
        yield
    profiler.key_averages().table()


def self_times_by_type(model, work):
    """torch.profiler's time in each type of module, less that in the modules inside it."""
    kinds = {type(module).__name__ for module in model.modules()}
    for module in model.modules():
        module.forward = torch.profiler.record_function(type(module).__name__)(module.forward)
    with torch.profiler.profile() as profiler:
        work()
    for module in model.modules():
        del module.forward
    times = Counter()
    for event in (event for event in profiler.events() if event.name in kinds):
        inside = sum(child.cpu_time_total for child in event.cpu_children if child.name in kinds)
        times[event.name] += event.cpu_time_total - inside
    return pd.Series(times)


@contextlib.contextmanager
def pyinstrument():
    from pyinstrument import Profiler

    with Profiler() as profiler:
        yield
    profiler.output_text()


def codecarbon_tracker():
    from codecarbon import OfflineEmissionsTracker

    return OfflineEmissionsTracker(country_iso_code="DEU", output_methods=[], log_level="critical")
