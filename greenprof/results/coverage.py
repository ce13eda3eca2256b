"""Which stretches of time have been counted already."""

import bisect
from collections import defaultdict
from collections.abc import Hashable

_PRECISION_S = 2e-6  # of two dates as floats


class Coverage:
    """Kept apart for each subject, such as a process or a sensor."""

    def __init__(self) -> None:
        self._stretches: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)  # in order, and apart

    def new_share(self, subject: Hashable, start: float | None, span_s: float) -> float:
        """The part of this time that has not been counted. A mere moment either has been or has not."""
        if start is None:
            return 1.0
        stretches, end = self._stretches[subject], start + span_s
        touching = stretches[_touching(stretches, start, end)]
        if not span_s:
            return 0.0 if touching else 1.0
        counted_s = sum(min(end, until) - max(start, since) for since, until in touching)
        if counted_s < min(_PRECISION_S, span_s / 2):
            return 1.0
        return 0.0 if span_s - counted_s < _PRECISION_S else 1 - counted_s / span_s

    def claim(self, subject: Hashable, start: float | None, span_s: float) -> float:
        """Gives the new share, and counts the time from now on."""
        share = self.new_share(subject, start, span_s)
        if start is not None and span_s:
            stretches, end = self._stretches[subject], start + span_s
            place = _touching(stretches, start, end)
            edges = [start, end, *(edge for stretch in stretches[place] for edge in stretch)]
            stretches[place] = [(min(edges), max(edges))]
        return share


def _touching(stretches: list[tuple[float, float]], start: float, end: float) -> slice:
    first = bisect.bisect_left(stretches, start, key=lambda stretch: stretch[1])
    return slice(first, bisect.bisect_right(stretches, end, key=lambda stretch: stretch[0]))
