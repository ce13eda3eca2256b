"""`greenprof system-info` describes this machine and its sensors, and with `--check` tests them."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import re
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from greenprof._util import clocks
from greenprof._util.files import Destination, as_path
from greenprof.cli.output import Format, say, write_data
from greenprof.energy import self_test
from greenprof.energy.self_test import CheckLine, CheckTrace, CrossCheck, judge
from greenprof.energy.summary import read_at_rest
from greenprof.errors import describe
from greenprof.profiling.profile import profile
from greenprof.results.records import Facts
from greenprof.results.records.energy import EnergyRow
from greenprof.results.units import shown
from greenprof.system.machine import describe_system
from greenprof.torch_utils import devices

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


_WIDTH = 100
_STYLES = {"pass": "green", "fail": "red", "skip": "dim"}


_CALLS = 20
_BLOCK_BYTES = 256 << 20


def show_system(form: Format | None) -> None:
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
        _write_csv(lines.items(), ["fact", "value"])
    else:
        table = tabulate(lines.items(), tablefmt="plain", disable_numparse=True)
        say("This machine\n" + textwrap.indent(table, "  "))


def check_sensors(output: Path | None, replay: Path | None, form: Format | None) -> bool:
    """Runs the self-test or replays a saved one, prints its lines, and says whether none failed."""
    target = output and Destination(as_path(output), inputs=[replay] if replay else [])
    if target:
        target.check()
    trace = self_test.read_trace(replay) if replay else _record()
    if target:
        target.write(self_test.trace_as_json(trace))
    lines = judge(trace)
    if form == "json":
        write_data(json.dumps([line._asdict() for line in lines], indent=1) + "\n")
    elif form == "csv":
        _write_csv(lines, CheckLine._fields)
    else:
        _print(lines)
    if output:
        say(f"Wrote {output}", to_errors=True)
    return all(line.outcome != "fail" for line in lines)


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
    """Gives each sensor's state from a real reading, so that one that is there but stuck shows too."""
    rows = list(read_at_rest(clocks.current))
    return rows if any(row.sensor == "nvml" for row in rows) else [*rows, _NO_GPU]


def _record() -> CheckTrace:
    say("Checking the sensors. This takes under a minute; leave the machine idle meanwhile.", to_errors=True)
    gpus, gpu_loads, failures = self_test.cuda_devices(), [], []
    try:
        gpu_loads = [self_test.gpu_load(gpu) for gpu in gpus]
    except RuntimeError as error:  # such as a GPU whose memory is full
        failures = [CrossCheck(device="cuda", what="load", method=f"It could not run ({describe(error)}).")]
    trace = self_test.record_trace(clocks.current, gpu_loads)
    # These come last, since a GPU draws more for some seconds after any work.
    found = cross_checks(gpus[0]) if gpu_loads else failures
    return dataclasses.replace(trace, cross_checks=found)


def _print(lines: list[CheckLine]) -> None:
    subject_width, check_width = (max((len(line[column]) for line in lines), default=0) for column in (0, 1))
    for line in lines:
        start = f"{line.outcome.upper()}  {line.subject:{subject_width}}  {line.check:{check_width}}  "
        reason = _wrapped(line.reason, max(40, _WIDTH - len(start)))
        say(start + f"\n{' ' * len(start)}".join(reason), style=_STYLES[line.outcome])
    passed, failed, skipped = (sum(line.outcome == outcome for line in lines) for outcome in _STYLES)
    say(f"{passed} passed, {failed} failed, {skipped} skipped.")


def _wrapped(text: str, width: int) -> list[str]:
    """Wraps text, but keeps each `command` on one line so that it can be pasted."""
    joined = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _write_csv(rows: Iterable[Sequence[object]], columns: Sequence[str]) -> None:
    import pandas as pd

    from greenprof.views.export import as_csv

    write_data(as_csv(pd.DataFrame(list(rows), columns=list(columns))))


def cross_checks(device: str, width: int = 4096) -> list[CrossCheck]:
    """Sets greenprof's layer times and memory on a torch device beside readings that do not depend on greenprof."""
    try:
        return [*_layer_times(device, width), *_memory(device)]
    except Exception as error:  # the sensors can still be checked
        return [CrossCheck(device=device, what="cross-checks", method=f"They could not run ({describe(error)}).")]


def _layer_times(device: str, width: int) -> Iterator[CrossCheck]:
    import torch

    layers = [torch.nn.Linear(width, width), torch.nn.Linear(width, width // 4)]
    model = torch.nn.Sequential(*layers).requires_grad_(False).to(device)
    batch = torch.ones(width, width, device=device)
    _time_calls(model, batch)
    alone_s = [_time_calls(layer, batch) for layer in layers]
    with profile("check", energy=False) as run:
        for _ in range(_CALLS):
            model(batch)
    ours_s = {row.layer: row.self_s for row in run.records.layers}
    method = "timing the layer alone, and waiting for the device"
    check = functools.partial(CrossCheck, device=device, unit="s", method=method, tolerance=0.25)
    for number, theirs_s in enumerate(alone_s):
        yield check(what=f"time of layer {number}", ours=ours_s.get(str(number)), theirs=theirs_s)


def _time_calls(call: Callable[[Any], object], batch: object) -> float:
    devices.synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        call(batch)
    devices.synchronize()
    return time.perf_counter() - began


def _memory(device: str) -> Iterator[CrossCheck]:
    import torch

    def beside(what: str, ours: float | None, theirs: float, method: str, tolerance: float) -> CrossCheck:
        return CrossCheck(
            device=device, what=what, unit="B", ours=ours, theirs=float(theirs), method=method, tolerance=tolerance
        )

    is_cuda = device.startswith("cuda")
    held_bytes = torch.cuda.memory_allocated(device) if is_cuda else 0
    with profile("check", energy=False, memory=True) as run:
        torch.ones(_BLOCK_BYTES, dtype=torch.uint8, device=device).neg()
    yield beside("peak of tensors", run.peak_tensor_bytes, 2 * _BLOCK_BYTES, "the sizes of two known tensors", 0.02)
    if is_cuda:
        row = next((row for row in run.records.gpus if row.gpu in (device, device.replace("cuda:", "gpu"))), None)
        allocated_bytes, free_bytes = (row.peak_allocated_bytes, row.free_bytes) if row else (None, None)
        method = "what torch held before, and those two"
        yield beside("peak allocated", allocated_bytes, held_bytes + 2 * _BLOCK_BYTES, method, 0.02)
        yield beside("free memory", free_bytes, torch.cuda.mem_get_info(device)[0], "CUDA's own count", 0.05)
