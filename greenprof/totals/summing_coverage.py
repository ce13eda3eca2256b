"""Which stretches of time have been counted already."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from greenprof.results.records.spending import Stretch

_PRECISION_S = 2e-6  # of two dates as floats


class Coverage:
    """Kept apart for each subject, such as a process or a sensor."""

    def __init__(self) -> None:
        self._stretches: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)  # in order, and apart

    def new_share(self, subject: Hashable, times: Sequence[Stretch]) -> float:
        """The part of these times that has not been counted. A mere moment either has been or has not."""
        if not (known := self._stretches.get(subject)):
            return 1.0
        touching = [(one, known[_touching(known, one.start, one.start + one.seconds)]) for one in times]
        if not (whole_s := sum(one.seconds for one in times)):
            return 0.0 if any(found for _, found in touching) else 1.0
        counted_s = sum(
            min(one.start + one.seconds, until) - max(one.start, since)
            for one, found in touching
            for since, until in found
        )
        precision_s = min(_PRECISION_S * len(times), whole_s / 2)
        return 1.0 if counted_s < precision_s else 0.0 if whole_s - counted_s < precision_s else 1 - counted_s / whole_s

    def claim(self, subject: Hashable, times: Sequence[Stretch]) -> float:
        """Gives the new share, and counts the times from now on."""
        share, known = self.new_share(subject, times), self._stretches[subject]
        for one in times:
            if one.seconds:
                place = _touching(known, one.start, one.start + one.seconds)
                edges = [one.start, one.start + one.seconds, *(edge for stretch in known[place] for edge in stretch)]
                known[place] = [(min(edges), max(edges))]
        return share

    def outline(self, subject: Hashable, most: int) -> list[Stretch]:
        """What has been counted, in at most this many stretches. The shortest gaps are closed."""
        known = self._stretches[subject]
        after_gaps = sorted(range(1, len(known)), key=lambda number: known[number - 1][1] - known[number][0])
        cuts = [0, *sorted(after_gaps[: most - 1]), len(known)] if known else []
        return [
            Stretch(start=known[first][0], seconds=known[after - 1][1] - known[first][0])
            for first, after in itertools.pairwise(cuts)
        ]


def _touching(stretches: list[tuple[float, float]], start: float, end: float) -> slice:
    first = bisect.bisect_left(stretches, start, key=lambda stretch: stretch[1])
    return slice(first, bisect.bisect_right(stretches, end, key=lambda stretch: stretch[0]))
