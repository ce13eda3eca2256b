"""Measures the time, memory and energy of ML code, down to the PyTorch layer.

Only the names in `__all__` are public.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from greenprof._version import __version__ as __version__

# The public names, by the module that defines them. Each is imported on first use, so `import greenprof` is quick.
_PUBLIC = {
    "benchmarking.benchmark": ["benchmark"],
    "benchmarking.optimize": ["optimize", "transform"],
    "comparing": ["compare"],
    "energy.sensors.custom": ["register_sensor"],
    "energy.settings": ["configure"],
    "errors": ["ArgumentError", "FileError", "GreenprofError", "MissingDependencyError", "NotApplicableError"],
    "formats.load": ["load"],
    "integrations.lightning_callback": ["LightningCallback"],
    "integrations.transformers_callback": ["TrainerCallback"],
    "memory.in_use": ["memory_in_use"],
    "memory.planning.plan": ["plan_memory"],
    "profiling.profile": ["profile"],
    "profiling.recording": ["step"],
    "reports.report": ["report"],
    "results.benchmark": ["Benchmark"],
    "results.comparison": ["Comparison"],
    "results.graph_analysis": ["Analysis"],
    "results.history": ["runs"],
    "results.memory": ["MemoryInUse", "MemoryPlan"],
    "results.run": ["Run"],
    "results.server_benchmark": ["ServerBenchmark"],
    "results.suite": ["Suite"],
    "results.sweep": ["Sweep"],
    "results.total": ["Total"],
    "serving.benchmark": ["benchmark_server"],
    "static.analyze": ["analyze"],
    "suites.suite": ["suite"],
    "sweeps.sweep": ["sweep"],
    "totals.merge": ["merge"],
    "totals.total": ["total"],
}

if TYPE_CHECKING:  # editors and type checkers cannot follow `__getattr__`, so they get the same names as imports
    from IPython.core.interactiveshell import InteractiveShell

    from greenprof.benchmarking.benchmark import benchmark as benchmark
    from greenprof.benchmarking.optimize import optimize as optimize
    from greenprof.benchmarking.optimize import transform as transform
    from greenprof.comparing import compare as compare
    from greenprof.energy.sensors.custom import register_sensor as register_sensor
    from greenprof.energy.settings import configure as configure
    from greenprof.errors import ArgumentError as ArgumentError
    from greenprof.errors import FileError as FileError
    from greenprof.errors import GreenprofError as GreenprofError
    from greenprof.errors import MissingDependencyError as MissingDependencyError
    from greenprof.errors import NotApplicableError as NotApplicableError
    from greenprof.formats.load import load as load
    from greenprof.integrations.lightning_callback import LightningCallback as LightningCallback
    from greenprof.integrations.transformers_callback import TrainerCallback as TrainerCallback
    from greenprof.memory.in_use import memory_in_use as memory_in_use
    from greenprof.memory.planning.plan import plan_memory as plan_memory
    from greenprof.profiling.profile import profile as profile
    from greenprof.profiling.recording import step as step
    from greenprof.reports.report import report as report
    from greenprof.results.benchmark import Benchmark as Benchmark
    from greenprof.results.comparison import Comparison as Comparison
    from greenprof.results.graph_analysis import Analysis as Analysis
    from greenprof.results.history import runs as runs
    from greenprof.results.memory import MemoryInUse as MemoryInUse
    from greenprof.results.memory import MemoryPlan as MemoryPlan
    from greenprof.results.run import Run as Run
    from greenprof.results.server_benchmark import ServerBenchmark as ServerBenchmark
    from greenprof.results.suite import Suite as Suite
    from greenprof.results.sweep import Sweep as Sweep
    from greenprof.results.total import Total as Total
    from greenprof.serving.benchmark import benchmark_server as benchmark_server
    from greenprof.static.analyze import analyze as analyze
    from greenprof.suites.suite import suite as suite
    from greenprof.sweeps.sweep import sweep as sweep
    from greenprof.totals.merge import merge as merge
    from greenprof.totals.total import total as total
else:
    _MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
    __all__ = sorted([*_MODULE_OF, "__version__"])

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'greenprof' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"greenprof.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Adds the magics. `%load_ext greenprof` calls it."""
    from greenprof.notebook import magics

    magics.install(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Removes the magics. `%unload_ext` and `%reload_ext` call it."""
    from greenprof.notebook import magics

    magics.uninstall(shell)
