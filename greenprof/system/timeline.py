"""Samples over time, thinned as they grow so that any run stays small and keeps its peaks."""

from greenprof.results.metrics import METRICS
from greenprof.results.records.usage import TimelinePoint, peak_column

MAX_POINTS = 256


def _is_rate(column: str) -> bool:
    """Columns are `metric` or `device:metric`."""
    return METRICS[column.rpartition(":")[2]].aggregation == "mean"


class _Bucket:
    def __init__(self, start_s: float, end_s: float, values: dict[str, float]) -> None:
        self.start_s, self.end_s = start_s, end_s
        self.peaks = dict(values)
        weight = max(end_s - start_s, 1e-9)
        self.sums = {column: (value * weight, weight) for column, value in values.items() if _is_rate(column)}

    def absorb(self, later: "_Bucket") -> None:
        self.end_s = later.end_s
        for column, value in later.peaks.items():
            self.peaks[column] = max(self.peaks.get(column, value), value)
        for column, (total, weight) in later.sums.items():
            own_total, own_weight = self.sums.get(column, (0.0, 0.0))
            self.sums[column] = (own_total + total, own_weight + weight)

    def point(self) -> TimelinePoint:
        metrics: dict[str, float | None] = {}
        for column, peak in self.peaks.items():
            if column in self.sums:
                total, weight = self.sums[column]
                metrics[column] = round(total / weight, 3)
                metrics[peak_column(column)] = round(float(peak), 3)
            else:
                metrics[column] = float(peak)
        rss_bytes = metrics.pop("rss_bytes", None)
        return TimelinePoint(
            time_s=round(self.end_s, 6), rss_bytes=None if rss_bytes is None else int(rss_bytes), metrics=metrics
        )


class Timeline:
    """A point covers the time since the one before: levels keep their maximum, rates their mean and peak."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._width_s = 0.0

    def add(self, time_s: float, values: dict[str, float]) -> None:
        self._append(_Bucket(self._buckets[-1].end_s if self._buckets else 0.0, time_s, values))
        if len(self._buckets) > MAX_POINTS:
            self._width_s = time_s / (MAX_POINTS / 2)
            crowded, self._buckets = self._buckets, []
            for bucket in crowded:
                self._append(bucket)

    def points(self) -> list[TimelinePoint]:
        return [bucket.point() for bucket in self._buckets]

    def _append(self, bucket: _Bucket) -> None:
        is_past_start = len(self._buckets) > 1  # the first point stays the level at the start
        if is_past_start and self._buckets[-1].end_s - self._buckets[-1].start_s < self._width_s:
            self._buckets[-1].absorb(bucket)
        else:
            self._buckets.append(bucket)
