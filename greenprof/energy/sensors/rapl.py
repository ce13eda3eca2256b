"""CPU and DRAM energy from Linux's powercap files (RAPL, on Intel and AMD)."""

import functools
import os
import re
import shlex
import sys
from pathlib import Path

from greenprof.energy.sensors.protocol import Domain, ReadError

DEFAULT_ROOT = "/sys/class/powercap"
_ZONE = re.compile(r"intel-rapl(-mmio)?:(\d+)(?::(\d+))?")
_SCOPES = {
    "package": "the whole CPU socket, not this process alone",
    "dram": "the whole of the socket's memory, not this process alone",
    "core": "the whole socket's cores, not this process alone",
    "uncore": "the whole integrated GPU, not this process alone",
    "psys": "the whole platform, not this process alone",
}
_folder = functools.lru_cache(maxsize=1)(Path)
_OVERLAPS = {
    "psys": "It is left out of the total, because it contains the CPU packages.",
    "package": None,
    "dram": None,
}


class Rapl:
    name = "rapl"

    def domains(self) -> list[Domain]:
        root = _folder(os.environ.get("GREENPROF_POWERCAP_ROOT") or DEFAULT_ROOT)
        try:
            # One level only: zones also appear nested, and a `subsystem` link loops back.
            entries = [match for entry in os.listdir(root) if (match := _ZONE.fullmatch(entry))]
        except PermissionError as error:
            return [_missing(_denied(root, error))]
        except OSError:
            entries = []
        entries.sort(key=lambda match: (bool(match[1]), int(match[2]), int(match[3] or -1)))
        domains: dict[str, Domain] = {}
        for match in entries:
            name = _zone_name(root / match[0])
            family = name.partition("-")[0]
            if match[3] is not None:
                name = f"{_zone_name(root / match[0].rpartition(':')[0])}/{name}"
            if match[1] and any(known == name or known.startswith(f"{name}-die") for known in domains):
                continue  # the MMIO interface repeats a zone
            domains[name if name not in domains else match[0]] = _domain(root / match[0], name, family)
        found = list(domains.values())
        return found if any(domain.part == "cpu" for domain in found) else [_missing(_absent(root)), *found]


def _domain(zone: Path, name: str, family: str) -> Domain:
    try:
        wrap_j = int((zone / "max_energy_range_uj").read_bytes()) / 1e6
    except (OSError, ValueError):
        wrap_j = None
    return Domain(
        sensor="rapl",
        name=name,
        part="memory" if family == "dram" else "machine" if family == "psys" else "cpu",
        scope=_SCOPES.get(family, "the whole device, not this process alone"),
        joules=functools.partial(_read_joules, zone / "energy_uj"),
        period_s=0.001,
        wrap_j=wrap_j,
        max_w=2000.0,
        overlap=_OVERLAPS.get(family, "It is left out of the total, because it is part of the CPU package."),
        may_mirror=re.sub(r"-die-\d+", "", name) if "-die-" in name else None,
    )


def _zone_name(zone: Path) -> str:
    try:
        return (zone / "name").read_text().strip()
    except (OSError, ValueError):
        return zone.name


def _read_joules(counter: Path) -> float:
    try:
        return int(counter.read_bytes()) / 1e6
    except PermissionError as error:
        raise _denied(counter.parent.parent, error) from error


def _denied(root: Path, error: PermissionError) -> ReadError:
    return ReadError(
        f"Reading the RAPL counters is denied ({error.strerror}). By default, Linux lets only root read them.",
        f"Run `sudo chmod a+r {shlex.quote(str(root))}/intel-rapl:*/energy_uj` "
        "(lasts until reboot, and reopens the side channel CVE-2020-8694).",
    )


def _absent(root: Path) -> ReadError:
    if sys.platform != "linux":
        return ReadError(
            "No sensor is exposed: RAPL is read through Linux's powercap files.",
            "Run on Linux, on an Intel or AMD machine, to measure the CPU.",
        )
    return ReadError(
        f"No sensor is exposed under {root}, as is usual in virtual machines, containers and WSL.",
        "On bare metal, run `sudo modprobe intel_rapl_msr`; in a container, mount the host's powercap "
        "folders and set GREENPROF_POWERCAP_ROOT.",
    )


def _missing(problem: ReadError) -> Domain:
    return Domain("rapl", "cpu", "cpu", _SCOPES["package"], problem=problem)
