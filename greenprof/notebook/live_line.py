"""The line that shows a long cell's progress while it runs."""

import uuid
from typing import Any

from greenprof.profiling.window import Progress
from greenprof.results.units import quantity

SHOW_AFTER_S, UPDATE_EVERY_S = 2.0, 0.5


class LiveLine:
    """`update` is called by the sampling thread. It draws plain text, and imports nothing."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub  # taken now: a stacked %%capture is about to replace it
        self._id = uuid.uuid4().hex
        self._is_shown = False
        self._next_update_s = SHOW_AFTER_S
        # Its place is taken before the cell prints. An output that came later would split a line that is being redrawn.
        self._publish({}, update=False)

    def update(self, progress: Progress) -> None:
        if progress.elapsed_s < self._next_update_s:
            return
        self._next_update_s = progress.elapsed_s + UPDATE_EVERY_S
        line = f"Profiling: {quantity(progress.elapsed_s, 's')} · memory {quantity(progress.rss_bytes, 'B')}"
        line += " · power not measured" if progress.power_w is None else f" · {quantity(progress.power_w, 'W')}"
        self._is_shown = True
        self._publish({"text/plain": line})

    def clear(self) -> None:
        if self._is_shown:
            self._publish({})

    def _publish(self, data: dict[str, str], *, update: bool = True) -> None:
        self._publisher.publish(data, transient={"display_id": self._id}, update=update)
