"""Shows a cell's progress while it runs. If the kernel is killed, the lines stay on screen and say why."""

import uuid
from collections.abc import Callable
from typing import Any

from greenprof._util.clearing import ClearWatch
from greenprof.profiling.window import Progress
from greenprof.results.records.memory import Place, in_words
from greenprof.results.units import quantity
from greenprof.system import memory_limit

SHOW_AFTER_S, UPDATE_EVERY_S = 2.0, 0.5
_NEAR_SHARE = 0.85  # of the limit
_SOON_S = 2.0
_NOTABLE_BYTES = 32 << 20  # a smaller change in memory waits for the next update


class LiveLine:
    """Keeps one output up to date with a running profile's time, memory and power."""

    def __init__(self, shell: Any, current_place: Callable[[], Place], *, only_warns: bool = False) -> None:
        self._publisher = shell.display_pub  # taken now: a stacked %%capture is about to replace it
        self._current_place, self._only_warns = current_place, only_warns
        self._id = uuid.uuid4().hex
        self._has_place = self._is_shown = False
        self._next_update_s = SHOW_AFTER_S
        self._last_look = (0.0, float(memory_limit.resident_bytes()))  # the time, and the memory then
        if not only_warns:  # an output that came after the cell's own would split a line that is being redrawn
            self._publish({})
        self._clears, self._clears_seen = ClearWatch(shell), 0

    def close(self) -> None:
        self._clears.close()
        self.clear()

    def update(self, progress: Progress) -> None:
        """Redraws the output if that is due. The sampling thread calls it, so it imports nothing."""
        looked_at_s, rss_before = self._last_look
        rss_bytes = progress.rss_bytes or rss_before
        is_due = progress.elapsed_s >= self._next_update_s
        if not is_due and rss_bytes - rss_before < _NOTABLE_BYTES:
            return
        self._last_look = progress.elapsed_s, rss_bytes
        self._next_update_s = progress.elapsed_s + UPDATE_EVERY_S if is_due else self._next_update_s
        if self._clears.is_pending:
            return
        if self._clears_seen != self._clears.count:  # the line's place is gone, unless only a widget was cleared
            self.clear()
            self._id, self._has_place, self._clears_seen = uuid.uuid4().hex, False, self._clears.count
        room = memory_limit.read()
        growth_per_s = (rss_bytes - rss_before) / max(progress.elapsed_s - looked_at_s, 1e-3)
        warnings = _warnings(room, growth_per_s)
        if warnings or (is_due and not self._only_warns):
            self._is_shown = True
            place = in_words(self._current_place()).replace("`", "")
            self._publish(
                {"text/plain": "\n".join(filter(None, [_figures(progress, room), place and f"Now {place}", *warnings]))}
            )
        elif self._only_warns:
            self.clear()

    def clear(self) -> None:
        if self._is_shown:
            self._is_shown = False
            self._publish({})

    def _publish(self, data: dict[str, str]) -> None:
        is_update, self._has_place = self._has_place, True
        self._publisher.publish(data, transient={"display_id": self._id}, update=is_update)


def _figures(progress: Progress, room: memory_limit.Room) -> str:
    parts = [f"Profiling: {quantity(progress.elapsed_s, 's')}", f"memory {quantity(progress.rss_bytes, 'B')}"]
    parts.append(f"{quantity(room.used_bytes, 'B')} of the {_whose(room)}'s {quantity(room.limit_bytes, 'B')} in use")
    for label, (used_bytes, total_bytes) in progress.gpus.items():
        parts.append(f"{label} {quantity(used_bytes, 'B')} of {quantity(total_bytes, 'B')}")
    return " · ".join([*parts, "power not measured" if progress.power_w is None else quantity(progress.power_w, "W")])


def _warnings(room: memory_limit.Room, growth_per_s: float) -> list[str]:
    """Warns that memory is near its limit. Fast growth alone is no reason, since loading a model grows fast too."""
    share = room.used_bytes / room.limit_bytes
    is_racing = share > 0.5 and growth_per_s * _SOON_S > room.free_bytes
    if share < _NEAR_SHARE and not is_racing:
        return []
    rising = f" and rising by {quantity(growth_per_s, 'B/s')}" if is_racing else ""
    level = f"Memory is at {share:.0%} of the {_whose(room)}'s limit{rising}"
    return [f"⚠ {level}. If the kernel dies now, it ran out of memory."]


def _whose(room: memory_limit.Room) -> str:
    return "container" if room.is_a_containers else "machine"
