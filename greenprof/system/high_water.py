"""The peak of some memory over a window, from a high-water mark that belongs to the whole process."""


class HighWater:
    """Follows a level and its high-water mark. The mark may hold an earlier record, and anybody may reset it.

    A mark that has moved was set inside the window, so it is the window's. Below an earlier record, only the levels
    that were read tell the peak.
    """

    def __init__(self, level_bytes: int, mark_bytes: int) -> None:
        self.peak_bytes = level_bytes
        self._mark_bytes = self._ceiling_bytes = mark_bytes

    def observe(self, level_bytes: int, mark_bytes: int) -> int:
        """Gives the highest level that is known to have been reached since the last reading."""
        reached = max(level_bytes, mark_bytes if mark_bytes != self._mark_bytes else 0)
        self._mark_bytes, self._ceiling_bytes = mark_bytes, max(self._ceiling_bytes, mark_bytes)
        self.peak_bytes = max(self.peak_bytes, reached)
        return reached

    @property
    def doubt_bytes(self) -> int:
        """By how much the true peak could be higher."""
        return max(0, self._ceiling_bytes - self.peak_bytes)
