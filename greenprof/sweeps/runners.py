"""Where a sweep's jobs run: here, one at a time; or on a Dask cluster, one at a time on each host."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from greenprof.errors import ArgumentError, GreenprofError, describe
from greenprof.results.sweep import Trial
from greenprof.sweeps import isolation
from greenprof.sweeps.space import Position
from greenprof.sweeps.trials import Outcome

Job = Callable[[], Outcome]

HOST_LOST_S, CLUSTER_LOST_S = 10.0, 60.0  # a worker that crashed takes a few seconds to come back
_POLL_S = 0.1


class Local:
    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self.running: dict[Position, Callable[[], Outcome]] = {}

    def has_room(self) -> bool:
        return not self.running

    def start(self, key: Position, job: Job, *, trials: int = 1, near: str | None = None) -> None:
        if self._timeout_s is None:
            self.running[key] = job
        else:
            packed, limit_s = isolation.pickled_job(job), self._timeout_s * trials
            self.running[key] = lambda: isolation.run(packed, limit_s)

    def wait(self) -> tuple[Position, Outcome] | None:
        key, outcome = next((key, job()) for key, job in self.running.items())
        del self.running[key]
        return key, outcome

    def close(self) -> None:
        self.running.clear()


@dataclass
class _Task:
    job: bytes
    limit_s: float | None
    near: str | None
    host: str | None = None
    future: Any = None  # Dask's client and futures have no useful type information
    seen_at: float = field(default_factory=time.monotonic)  # when its host last had a worker


class Cluster:
    def __init__(self, client: Any, timeout_s: float | None) -> None:
        if not all(hasattr(client, method) for method in ("submit", "nthreads")):
            raise ArgumentError(f"cluster must be a dask.distributed.Client, not {client!r:.60}.")
        self._client, self._timeout_s = client, timeout_s
        self._host_of: dict[str, str] = {}  # by hardware
        self.running: dict[Position, _Task] = {}

    def _hosts(self) -> list[str]:
        from distributed.comm import get_address_host

        return sorted({get_address_host(address) for address in self._client.nthreads()})

    def has_room(self) -> bool:
        return len(self.running) < max(1, len(self._hosts()))

    def start(self, key: Position, job: Job, *, trials: int = 1, near: str | None = None) -> None:
        """`near` is the hardware to prefer."""
        self.running[key] = _Task(isolation.pickled_job(job), self._timeout_s and self._timeout_s * trials, near)

    def wait(self) -> tuple[Position, Outcome] | None:
        """A job that has finished, if one has by now."""
        hosts, now = self._hosts(), time.monotonic()
        for key, task in self.running.items():
            if task.future is not None and task.future.done() and (outcome := self._result(task)) is not None:
                del self.running[key]
                return key, outcome
            if task.host in hosts or (task.host is None and hosts):
                task.seen_at = now
            if task.host is not None and now - task.seen_at > HOST_LOST_S:
                task.future.cancel()
                task.host = task.future = None
            if task.host is None:
                self._place(task, hosts, now)
        time.sleep(_POLL_S)
        return None

    def _place(self, task: _Task, hosts: list[str], now: float) -> None:
        free = [host for host in hosts if all(other.host != host for other in self.running.values())]
        if free:
            task.host = self._host_of[task.near] if task.near and self._host_of.get(task.near) in free else free[0]
            task.future = self._client.submit(isolation.run, task.job, task.limit_s, workers=[task.host], pure=False)
        elif now - task.seen_at > CLUSTER_LOST_S:
            raise GreenprofError(f"The cluster has had no worker for {CLUSTER_LOST_S:g} s. Finished trials are kept.")

    def _result(self, task: _Task) -> Outcome | None:
        try:
            outcome: Outcome = task.future.result(timeout=5)
        except TimeoutError:  # its worker went with the result, and Dask runs it again
            return None
        except Exception as error:
            hint = (
                " It keeps killing its worker, so use isolate=True." if type(error).__name__ == "KilledWorker" else ""
            )
            outcome = Trial(status="failed", reason=describe(error) + hint)
        if not isinstance(outcome, Trial):
            return outcome
        if outcome.hardware and task.host:
            self._host_of[outcome.hardware] = task.host
        return replace(outcome, machine=f"{outcome.machine} ({task.host})" if outcome.machine else task.host)

    def close(self) -> None:
        for task in self.running.values():
            if task.future is not None:
                with contextlib.suppress(OSError, RuntimeError):  # the cluster may be what failed
                    task.future.cancel()
        self.running.clear()


Runner = Local | Cluster
