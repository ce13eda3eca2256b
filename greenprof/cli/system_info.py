"""`greenprof system-info`."""

import contextlib
import importlib.metadata
import json
import time
from typing import Any

from greenprof.cli.output import Format, say, write_data
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.energy.meter import EnergyMeter, slowest_period_s
from greenprof.results.units import shown
from greenprof.system import nvidia as nvml
from greenprof.system.machine import describe_system

_PACKAGES = ("torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu", "coremltools", "ipywidgets", "altair")


def _facts() -> dict[str, Any]:
    facts = describe_system(nvml.visible_gpus())
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    try:
        import onnxruntime

        return facts | {"onnx_providers": ", ".join(onnxruntime.get_available_providers())}
    except ImportError:
        return facts | {"onnx_providers": "none: pip install greenprof[onnx]"}


def _sensors() -> list[dict[str, Any]]:
    """From a real reading, so that a sensor that is there but stuck shows too."""
    period_s, meter = slowest_period_s(), EnergyMeter()
    meter.start()
    began = time.perf_counter()
    if period_s:
        time.sleep(shortest_window_s(period_s))
    meter.close()
    columns = ("sensor", "domain", "status", "power_w", "reason", "fix")
    return [{key: row.get(key) for key in columns} for row in meter.figures(time.perf_counter() - began)["energy"]]


def show(form: Format | None) -> None:
    facts, sensors = _facts(), _sensors()
    if not any(row["sensor"] == "nvml" for row in sensors):
        absent = {
            "reason": "No NVIDIA GPU is visible.",
            "fix": "If there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
        }
        sensors.append({"sensor": "nvml", "domain": "gpu", "status": "unavailable", "power_w": None} | absent)
    if form == "json":
        write_data(json.dumps({"system": facts, "sensors": sensors}, indent=1) + "\n")
        return
    lines = {key: shown(key, value) for key, value in facts.items()}
    for row in sensors:
        state = f"{row['status']}, {shown('power_w', row['power_w'])} now." if row["power_w"] else f"{row['status']}."
        lines[f"{row['sensor']} {row['domain']}"] = " ".join(filter(None, [state, row["reason"], row["fix"]]))
    if form == "csv":
        import pandas as pd

        from greenprof.views.exporters import csv

        write_data(csv.render(pd.DataFrame(lines.items(), columns=["fact", "value"])))
    else:
        say("This machine\n" + "\n".join(f"  {key:<22}{value}" for key, value in lines.items()))
