"""CPU and DRAM energy from Linux's powercap files (RAPL, on Intel and AMD)."""

import functools
import os
import re
import shlex
import sys
from pathlib import Path

from greenprof._util import kernel_files
from greenprof.energy.sensors.protocol import Domain, ReadError

DEFAULT_ROOT = "/sys/class/powercap"
_ZONE = re.compile(r"intel-rapl(-mmio)?:([0-9a-f]+)(?::([0-9a-f]+))?")  # Linux numbers them in hexadecimal
SCOPES = {
    "package": "the whole CPU socket, not this process alone",
    "dram": "the whole of the socket's memory, not this process alone",
    "core": "the whole socket's cores, not this process alone",
    "uncore": "the whole integrated GPU, not this process alone",
    "psys": "the whole platform, not this process alone",
}
INSIDE_PACKAGE = "It is left out of the total, because it is part of the CPU package."
_OVERLAPS = {
    "psys": "It is left out of the total, because it contains the CPU packages.",
    "package": None,
    "dram": None,
}
_ANY_SCOPE = "the whole device, not this process alone"
# udev acts as each zone appears. A setting applied once at boot may come before the module has loaded.
_UDEV_RULE = 'KERNEL=="intel-rapl*:*", RUN+="/bin/chmod a+r /sys%p/energy_uj"'
_CONTAINER_FIX = (
    "Start the container with `-v /sys/class/powercap:/host/class/powercap:ro "
    "-v /sys/devices/virtual/powercap:/host/devices/virtual/powercap:ro "
    "-e GREENPROF_POWERCAP_ROOT=/host/class/powercap`."
)
_folder = functools.lru_cache(maxsize=1)(Path)


class Rapl:
    """The sensor of the powercap zones: each CPU package, its parts and its memory."""

    name = "rapl"

    def domains(self) -> list[Domain]:
        root = _folder(os.environ.get("GREENPROF_POWERCAP_ROOT") or DEFAULT_ROOT)
        try:
            # One level only: zones also appear nested, and a `subsystem` link loops back.
            entries = [match for entry in os.listdir(root) if (match := _ZONE.fullmatch(entry))]
        except PermissionError as error:
            return [_missing(_denied(root, "intel-rapl", error))]
        except OSError:
            entries = []
        if entries and all(_is_dangling(root / match[0]) for match in entries):
            return [_missing(_hidden())]
        found = _domains(root, entries)
        has_package = any(domain.part == "cpu" and domain.overlap is None for domain in found)
        return found if has_package else [_missing(_absent(root)), *found]


def _domains(root: Path, entries: list[re.Match[str]]) -> list[Domain]:
    domains: dict[str, Domain] = {}
    for match in sorted(entries, key=lambda match: (bool(match[1]), int(match[2], 16), int(match[3] or "-1", 16))):
        entry, is_mmio, is_child = match[0], bool(match[1]), match[3] is not None
        try:
            name, family = _identify(root / entry, is_child)
        except ReadError as problem:
            # It may be a package or its memory, so the total is incomplete without it.
            domains[entry] = Domain("rapl", entry, "other" if is_child else "cpu", _ANY_SCOPE, problem=problem)
            continue
        if is_mmio and any(known == name or known.startswith(f"{name}-die") for known in domains):
            continue  # the MMIO interface repeats a zone
        domains[name if name not in domains else entry] = _domain(root / entry, name, family)
    return list(domains.values())


def _identify(zone: Path, is_child: bool) -> tuple[str, str]:
    """Gives a zone's full name and its family, such as "package-0/dram" and "dram"."""
    name = _zone_name(zone)
    family = name.partition("-")[0]
    if is_child:
        parent = zone.with_name(zone.name.rpartition(":")[0])
        return f"{_zone_name(parent)}/{name}", family
    if family not in SCOPES:
        raise ReadError(
            f"The zone is named {name!r}, so it is unknown whether other zones include it.", "Upgrade greenprof."
        )
    return name, family


def _domain(zone: Path, name: str, family: str) -> Domain:
    try:
        wrap_j = int((zone / "max_energy_range_uj").read_bytes()) / 1e6
    except (OSError, ValueError):
        wrap_j = None
    return Domain(
        sensor="rapl",
        name=name,
        part="memory" if family == "dram" else "machine" if family == "psys" else "cpu",
        scope=SCOPES.get(family, _ANY_SCOPE),
        joules=functools.partial(_read_joules, zone / "energy_uj"),
        period_s=0.001,
        is_period_certain=True,
        source=zone,
        wrap_j=wrap_j,
        max_w=2000.0,
        overlap=_OVERLAPS.get(family, INSIDE_PACKAGE),
        may_mirror=re.sub(r"-die-\d+", "", name) if "-die-" in name else None,
    )


def _zone_name(zone: Path) -> str:
    file = zone / "name"
    try:
        name = file.read_text(errors="replace").strip()
    except OSError as error:
        raise _unreadable(file, error) from error
    if not name:
        raise ReadError(f"The zone has no name: {file} is empty.", _check_folder(zone))
    return name


def _read_joules(counter: Path) -> float:
    try:
        return int(kernel_files.read_attribute(counter)) / 1e6
    except PermissionError as error:
        zone = counter.parent
        raise _denied(zone.parent, zone.name.partition(":")[0], error) from error
    except FileNotFoundError as error:
        raise _unreadable(counter, error) from error


def _is_dangling(zone: Path) -> bool:
    return os.path.islink(zone) and not os.path.exists(zone)


def _unreadable(file: Path, error: OSError) -> ReadError:
    if _is_dangling(file.parent):
        return _hidden()
    return ReadError(f"{file} cannot be read ({error.strerror}).", _check_folder(file.parent))


def _check_folder(zone: Path) -> str:
    return f"Check that {zone} is a whole powercap zone, and that your user may read it."


def _hidden() -> ReadError:
    return ReadError("The RAPL counters are listed but hidden, as is usual in a container.", _CONTAINER_FIX)


def _denied(root: Path, interface: str, error: PermissionError) -> ReadError:
    return ReadError(
        f"Reading the RAPL counters is denied ({error.strerror}). By default, Linux lets only root read them.",
        f"Run `sudo chmod a+r {shlex.quote(str(root))}/{interface}:*/energy_uj`, which reopens the side channel "
        f"CVE-2020-8694. To keep it after a reboot, also run "
        f"`echo '{_UDEV_RULE}' | sudo tee /etc/udev/rules.d/99-rapl.rules`.",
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
    return Domain("rapl", "cpu", "cpu", SCOPES["package"], problem=problem)
