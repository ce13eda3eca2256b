"""Finds how much memory this process may use before it is killed: its control group's limit, or the machine's."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Room(NamedTuple):
    """A limit on memory, and how much of it is in use."""

    used_bytes: int  # by every process under the limit, without the file cache that the kernel can drop
    limit_bytes: int
    is_a_containers: bool

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


class _CgroupFiles(NamedTuple):
    """The names of a control group's memory files, which differ between versions 1 and 2."""

    folder: str
    limit: str
    usage: str
    file_cache: tuple[str, str]  # in memory.stat


_VERSION_1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def read() -> Room:
    """Gives the limit that leaves least room, of all those that apply to this process."""
    machine = psutil.virtual_memory()
    rooms = [Room(machine.total - machine.available, machine.total, False)]
    for folder, files in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max", or has no such file
            if (limit := int((folder / files.limit).read_text())) < machine.total:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(stat.get(name, 0)) for name in files.file_cache)
                rooms.append(Room(max(0, int((folder / files.usage).read_text()) - cache), limit, True))
    return min([*rooms, *_under_ulimit()], key=lambda room: room.free_bytes)


def _under_ulimit() -> Iterator[Room]:
    """Gives the limits of `ulimit -v` and `ulimit -d`, which count address space and not resident memory."""
    if sys.platform == "linux":
        import resource

        for kind, field in [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield Room(getattr(psutil.Process().memory_info(), field), limit, False)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Gives this process's control group and those above it. A container may see only its own, as the root."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                files, own = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
                yield from ((CGROUP_ROOT / files.folder / group, files) for group in (own, *own.parents))
