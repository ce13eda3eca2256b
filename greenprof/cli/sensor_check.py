"""`greenprof system-info --check`."""

import dataclasses
import json
import re
import textwrap
from pathlib import Path

from greenprof._util import clocks
from greenprof._util.files import Destination, as_path
from greenprof.cli import sensor_check_cross_checks
from greenprof.cli.output import Format, say, write_data
from greenprof.energy.self_test import recording, recording_loads
from greenprof.energy.self_test import trace as traces
from greenprof.energy.self_test.judging import CheckLine, lines_of
from greenprof.energy.self_test.trace import CheckTrace
from greenprof.errors import describe

_WIDTH = 100
_STYLES = {"pass": "green", "fail": "red", "skip": "dim"}


def check(output: Path | None, replay: Path | None, form: Format | None) -> bool:
    """Whether no line failed."""
    target = output and Destination(as_path(output), inputs=[replay] if replay else [])
    if target:
        target.check()
    trace = traces.read(replay) if replay else _recorded()
    if target:
        target.write(traces.as_json(trace))
    lines = lines_of(trace)
    if form == "json":
        write_data(json.dumps([line._asdict() for line in lines], indent=1) + "\n")
    elif form == "csv":
        write_data(_as_csv(lines))
    else:
        _print(lines)
    if output:
        say(f"Wrote {output}", to_errors=True)
    return all(line.outcome != "fail" for line in lines)


def _recorded() -> CheckTrace:
    say("Checking the sensors. This takes under a minute; leave the machine idle meanwhile.", to_errors=True)
    devices, gpu_loads, failures = recording_loads.cuda_devices(), [], []
    try:
        gpu_loads = [recording_loads.on_gpu(device) for device in devices]
    except RuntimeError as error:  # such as a GPU whose memory is full
        failures = [traces.CrossCheck(device="cuda", what="load", method=f"It could not run ({describe(error)}).")]
    trace = recording.record(clocks.current, gpu_loads)
    # These come last, since a GPU draws more for some seconds after any work.
    found = sensor_check_cross_checks.on_device(devices[0]) if gpu_loads else failures
    return dataclasses.replace(trace, cross_checks=found)


def _print(lines: list[CheckLine]) -> None:
    subject_width, check_width = (max((len(line[column]) for line in lines), default=0) for column in (0, 1))
    for line in lines:
        start = f"{line.outcome.upper()}  {line.subject:{subject_width}}  {line.check:{check_width}}  "
        say(
            start + f"\n{' ' * len(start)}".join(_wrapped(line.reason, max(40, _WIDTH - len(start)))),
            style=_STYLES[line.outcome],
        )
    passed, failed, skipped = (sum(line.outcome == outcome for line in lines) for outcome in _STYLES)
    say(f"{passed} passed, {failed} failed, {skipped} skipped.")


def _wrapped(text: str, width: int) -> list[str]:
    """A command stays on one line, so that it can be pasted."""
    joined = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _as_csv(lines: list[CheckLine]) -> str:
    import pandas as pd

    from greenprof.views import export_csv

    return export_csv.as_csv(pd.DataFrame(lines, columns=CheckLine._fields))
