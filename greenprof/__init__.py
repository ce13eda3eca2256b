"""Time, memory and energy of ML code, down to the PyTorch layer.

Only the names in `__all__` are public.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from greenprof._version import __version__
from greenprof.errors import GreenprofError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from greenprof.benchmarking.benchmark import benchmark
    from greenprof.benchmarking.optimize import optimize, transform
    from greenprof.comparing import compare
    from greenprof.energy.sensors.custom import register_sensor
    from greenprof.energy.settings import configure
    from greenprof.formats.load import load
    from greenprof.integrations.lightning_callback import LightningCallback
    from greenprof.integrations.transformers_callback import TrainerCallback
    from greenprof.memory.in_use import memory_in_use
    from greenprof.memory.planning.plan import plan_memory
    from greenprof.profiling.profile import profile
    from greenprof.profiling.recording import step
    from greenprof.reports.report import report
    from greenprof.results.benchmark import Benchmark
    from greenprof.results.comparison import Comparison
    from greenprof.results.graph_analysis import Analysis
    from greenprof.results.history import runs
    from greenprof.results.memory import MemoryInUse, MemoryPlan
    from greenprof.results.run import Run
    from greenprof.results.suite import Suite
    from greenprof.results.sweep import Sweep
    from greenprof.results.total import Total
    from greenprof.static.analyze import analyze
    from greenprof.suites.suite import suite
    from greenprof.sweeps.sweep import sweep
    from greenprof.totals.merge import merge
    from greenprof.totals.total import total

__all__ = [
    "Analysis",
    "Benchmark",
    "Comparison",
    "GreenprofError",
    "LightningCallback",
    "MemoryInUse",
    "MemoryPlan",
    "Run",
    "Suite",
    "Sweep",
    "Total",
    "TrainerCallback",
    "__version__",
    "analyze",
    "benchmark",
    "compare",
    "configure",
    "load",
    "memory_in_use",
    "merge",
    "optimize",
    "plan_memory",
    "profile",
    "register_sensor",
    "report",
    "runs",
    "step",
    "suite",
    "sweep",
    "total",
    "transform",
]

# Resolved on first use, so that `import greenprof` costs next to nothing.
_HOMES = {
    "suite": "suites.suite",
    "Suite": "results.suite",
    "Sweep": "results.sweep",
    "sweep": "sweeps.sweep",
    "register_sensor": "energy.sensors.custom",
    "configure": "energy.settings",
    "Analysis": "results.graph_analysis",
    "Benchmark": "results.benchmark",
    "Comparison": "results.comparison",
    "Run": "results.run",
    "analyze": "static.analyze",
    "benchmark": "benchmarking.benchmark",
    "compare": "comparing",
    "LightningCallback": "integrations.lightning_callback",
    "TrainerCallback": "integrations.transformers_callback",
    "load": "formats.load",
    "MemoryInUse": "results.memory",
    "MemoryPlan": "results.memory",
    "memory_in_use": "memory.in_use",
    "plan_memory": "memory.planning.plan",
    "merge": "totals.merge",
    "optimize": "benchmarking.optimize",
    "profile": "profiling.profile",
    "report": "reports.report",
    "runs": "results.history",
    "step": "profiling.recording",
    "Total": "results.total",
    "total": "totals.total",
    "transform": "benchmarking.optimize",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'greenprof' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"greenprof.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%load_ext greenprof`."""
    from greenprof.notebook import magics

    magics.install(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%unload_ext` and `%reload_ext`."""
    from greenprof.notebook import magics

    magics.uninstall(shell)
