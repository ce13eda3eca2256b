"""How long a DataLoader's worker processes take to start, up to their first batch."""

from collections.abc import Callable


class WorkerStarts:
    def __init__(self, now: Callable[[], float]) -> None:
        self.count, self.seconds = 0, 0.0
        self._now = now
        self._awaits_first_batch = False

    def wait_begins(self, subject: object) -> Callable[[], object]:
        """`subject` is a DataLoader that is making its iterator, or the iterator. Gives what to call at the end."""
        is_start = bool(getattr(subject, "num_workers", 0))
        if not is_start and not self._awaits_first_batch:
            return bool
        self.count += is_start
        self._awaits_first_batch = is_start
        began_at = self._now()

        def end() -> None:
            self.seconds += self._now() - began_at

        return end
