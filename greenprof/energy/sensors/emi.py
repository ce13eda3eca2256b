"""CPU and DRAM energy on Windows 11, whose Energy Meter Interface (EMI) passes on the RAPL counters."""

import functools
import re
import sys
from collections import Counter
from typing import NamedTuple

from greenprof.energy.sensors.emi_meters import Meters
from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.energy.sensors.rapl import INSIDE_PACKAGE, SCOPES

# This leaves out per-core channels, which are inside the package, and vendors' rails, which may overlap anything.
_CHANNEL = re.compile(r"RAPL_Package(\d+)_(PKG|DRAM|PP0|PP1)", re.IGNORECASE)
_FAMILIES = {"PKG": "package", "DRAM": "dram", "PP0": "core", "PP1": "uncore"}  # as Linux names them
_FIX = "Run on Windows 11 or Linux, outside a virtual machine, with an Intel or AMD CPU."


def _is_windows() -> bool:
    return sys.platform == "win32"


class _Channel(NamedTuple):
    package: int
    family: str
    path: str
    position: int
    channel_count: int  # of its meter, which answers for all its channels at once


class Emi:
    name = "emi"

    def __init__(self) -> None:
        self._channels_by_path: dict[str, list[_Channel]] = {}  # kept, since there may be a meter for every core

    @functools.cached_property
    def _meters(self) -> Meters:
        return Meters()

    def domains(self) -> list[Domain]:
        if not _is_windows():
            return []
        try:
            paths = self._meters.paths()
        except ReadError as problem:
            return [_missing(problem)]
        channels: list[_Channel] = []
        failure = None
        for path in paths:
            try:
                channels += self._channels_of(path)
            except ReadError as problem:
                failure = ReadError(problem.reason, problem.fix)  # a copy, which holds no frames alive
        domains = self._domains(channels)
        if not any(channel.family == "package" for channel in channels):
            return [_missing(failure or _absent(paths)), *domains]
        if failure:  # that meter may be another socket's, so the total is incomplete without it
            domains.append(Domain("emi", "unread-meter", "other", "the whole device", problem=failure))
        return domains

    def _channels_of(self, path: str) -> list[_Channel]:
        if (known := self._channels_by_path.get(path)) is not None:
            return known
        names = self._meters.channel_names(path)
        channels = [
            _Channel(int(match[1]), _FAMILIES[match[2].upper()], path, position, len(names))
            for position, name in enumerate(names)
            if (match := _CHANNEL.fullmatch(name))
        ]
        if channels:
            # A channel that has counted nothing since the machine started is a part that this CPU does not meter.
            joules = self._meters.joules(path, len(names))
            channels = [channel for channel in channels if channel.family == "package" or joules[channel.position]]
        self._channels_by_path[path] = channels
        return channels

    def _domains(self, channels: list[_Channel]) -> list[Domain]:
        domains = []
        seen: Counter[str] = Counter()
        for channel in sorted(channels, key=lambda channel: channel.package):
            family = channel.family
            name = f"package-{channel.package}" + ("" if family == "package" else f"/{family}")
            is_counted = family in ("package", "dram")
            seen[name] += 1
            if seen[name] > 1 and not is_counted:
                continue  # it would cost a thread, and add nothing
            domains.append(
                Domain(
                    sensor="emi",
                    name=name if seen[name] == 1 else f"{name}#{seen[name]}",
                    part="memory" if family == "dram" else "cpu",
                    scope=SCOPES[family],
                    joules=functools.partial(self._joules, channel),
                    period_s=0.001,
                    source=self._meters,
                    max_w=2000.0,
                    overlap=None if is_counted else INSIDE_PACKAGE,
                    # Each die may repeat its socket's counter, so only the readings can tell dies from sockets.
                    may_mirror=f"emi-{family}" if is_counted else None,
                )
            )
        return domains

    def _joules(self, channel: _Channel) -> float:
        try:
            return self._meters.joules(channel.path, channel.channel_count)[channel.position]
        except ReadError:
            self._channels_by_path.pop(channel.path, None)  # it may come back with other channels
            raise


def _absent(paths: list[str]) -> ReadError:
    if paths:
        return ReadError("Windows has energy meters here, but none of them measures the CPU package.", _FIX)
    return ReadError("No sensor is exposed, as is usual in virtual machines and on Windows 10.", _FIX)


def _missing(problem: ReadError) -> Domain:
    return Domain("emi", "cpu", "cpu", SCOPES["package"], problem=problem)
