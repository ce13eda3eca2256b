"""`greenprof system-info`."""

import contextlib
import importlib.metadata
import json
import textwrap

from tabulate import tabulate

from greenprof._util import clocks
from greenprof.cli.output import Format, say, write_data
from greenprof.energy import update_periods
from greenprof.energy.meter import EnergyMeter
from greenprof.results.records import Facts
from greenprof.results.records.energy import EnergyRow
from greenprof.results.units import shown
from greenprof.system.machine import describe_system

_SENSOR_COLUMNS = ("sensor", "domain", "status", "power_w", "reason", "fix")
_NO_GPU = EnergyRow(
    sensor="nvml",
    domain="gpu",
    scope="",
    counted=False,
    status="unavailable",
    reason="No NVIDIA GPU is visible.",
    fix="If there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
)
_PACKAGES = ("torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu", "coremltools", "ipywidgets", "altair")


def _facts() -> Facts:
    facts = {name: value for name, value in describe_system().items() if name != "host_key"}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    try:
        import onnxruntime

        return facts | {"onnx_providers": ", ".join(onnxruntime.get_available_providers())}
    except ImportError:
        return facts | {"onnx_providers": "none: pip install greenprof[onnx]"}


def _sensors() -> list[EnergyRow]:
    """From a real reading, so that a sensor that is there but stuck shows too."""
    clock = clocks.current
    periods, meter = update_periods.probe(clock), EnergyMeter(clock)
    meter.start()
    began = clock.now()
    clock.sleep(periods.shortest_window_s)
    meter.close()
    rows = list(meter.use(clock.now() - began).domains)
    return rows if any(row.sensor == "nvml" for row in rows) else [*rows, _NO_GPU]


def show(form: Format | None) -> None:
    facts, sensors = _facts(), _sensors()
    if form == "json":
        plain = [{column: getattr(row, column) for column in _SENSOR_COLUMNS} for row in sensors]
        write_data(json.dumps({"system": facts, "sensors": plain}, indent=1) + "\n")
        return
    lines = {key: shown(key, value) for key, value in facts.items()}
    for row in sensors:
        state = f"{row.status}, {shown('power_w', row.power_w)} now." if row.power_w else f"{row.status}."
        lines[f"{row.sensor} {row.domain}"] = " ".join(filter(None, [state, row.reason, row.fix]))
    if form == "csv":
        import pandas as pd

        from greenprof.views import export

        write_data(export.as_csv(pd.DataFrame(lines.items(), columns=["fact", "value"])))
    else:
        table = tabulate(lines.items(), tablefmt="plain", disable_numparse=True)
        say("This machine\n" + textwrap.indent(table, "  "))
