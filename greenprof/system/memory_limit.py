"""How much memory this process may use before it is killed: its control group's limit, or else the machine's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Room(NamedTuple):
    used_bytes: int  # by every process under the limit, without the file cache that the kernel can drop
    limit_bytes: int
    is_a_containers: bool

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


class _Layout(NamedTuple):
    folder: str
    limit: str
    usage: str
    file_cache: tuple[str, str]  # in memory.stat


_VERSION_1 = _Layout(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _Layout("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def read() -> Room:
    """Of all the limits that apply, the one that leaves least room."""
    machine = psutil.virtual_memory()
    rooms = [Room(machine.total - machine.available, machine.total, False)]
    for folder, layout in _groups():
        with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max", or has no such file
            if (limit := int((folder / layout.limit).read_text())) < machine.total:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(stat.get(name, 0)) for name in layout.file_cache)
                rooms.append(Room(max(0, int((folder / layout.usage).read_text()) - cache), limit, True))
    return min(rooms, key=lambda room: room.free_bytes)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _groups() -> Iterator[tuple[Path, _Layout]]:
    """This process's group and those above it. A container may see only its own, mounted as the root."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                layout, own = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
                yield from ((CGROUP_ROOT / layout.folder / group, layout) for group in (own, *own.parents))
