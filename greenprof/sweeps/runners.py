"""Runs a sweep's jobs: in this process, each in a process of its own, or on a Dask cluster."""

import contextlib
import ctypes
import json
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from greenprof.errors import ArgumentError, GreenprofError, describe, require
from greenprof.results.sweep import Trial
from greenprof.sweeps.search import Position
from greenprof.sweeps.trials import Outcome, failed_trial

Job = Callable[[], Outcome]

HOST_LOST_S, CLUSTER_LOST_S = 10.0, 60.0  # a worker that crashed takes a few seconds to come back
_POLL_S = 0.1
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    f"from {__name__} import run_in_child; run_in_child(sys.argv[1], int(sys.argv[3]))"
)
_PR_SET_PDEATHSIG = 1


class LocalRunner:
    """Runs one job at a time on this machine. With a time limit, each job gets a process of its own."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self.running: dict[Position, Job] = {}

    def has_room(self) -> bool:
        return not self.running

    def start(self, key: Position, job: Job, *, trials: int = 1, near: str | None = None) -> None:
        if self._timeout_s is None:
            self.running[key] = job
        else:
            packed, limit_s = _pickled(job), self._timeout_s * trials
            self.running[key] = lambda: _run_pickled(packed, limit_s)

    def wait(self) -> tuple[Position, Outcome] | None:
        key, outcome = next((key, job()) for key, job in self.running.items())
        del self.running[key]
        return key, outcome

    def close(self) -> None:
        self.running.clear()


@dataclass
class _ClusterJob:
    """A job that waits for a host, or runs on one."""

    job: bytes
    limit_s: float | None
    near: str | None
    host: str | None = None
    future: Any = None  # Dask's client and futures have no useful type information
    seen_at: float = field(default_factory=time.monotonic)  # when its host last had a worker


class ClusterRunner:
    """Runs one job at a time on each host of a Dask cluster, and moves a job whose host is lost."""

    def __init__(self, client: Any, timeout_s: float | None) -> None:
        if not all(hasattr(client, method) for method in ("submit", "nthreads")):
            raise ArgumentError(f"cluster must be a dask.distributed.Client, not {client!r:.60}.")
        self._client, self._timeout_s = client, timeout_s
        self._host_of: dict[str, str] = {}  # by hardware
        self.running: dict[Position, _ClusterJob] = {}

    def _hosts(self) -> list[str]:
        from distributed.comm import get_address_host

        return sorted({get_address_host(address) for address in self._client.nthreads()})

    def has_room(self) -> bool:
        return len(self.running) < max(1, len(self._hosts()))

    def start(self, key: Position, job: Job, *, trials: int = 1, near: str | None = None) -> None:
        """Queues a job. `near` is the hardware to prefer, and the time limit is for each of its `trials`."""
        self.running[key] = _ClusterJob(_pickled(job), self._timeout_s and self._timeout_s * trials, near)

    def wait(self) -> tuple[Position, Outcome] | None:
        """Gives a job that has finished, or else None after a short wait."""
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

    def _place(self, task: _ClusterJob, hosts: list[str], now: float) -> None:
        free = [host for host in hosts if all(other.host != host for other in self.running.values())]
        if free:
            task.host = self._host_of[task.near] if task.near and self._host_of.get(task.near) in free else free[0]
            task.future = self._client.submit(_run_pickled, task.job, task.limit_s, workers=[task.host], pure=False)
        elif now - task.seen_at > CLUSTER_LOST_S:
            raise GreenprofError(f"The cluster has had no worker for {CLUSTER_LOST_S:g} s. Finished trials are kept.")

    def _result(self, task: _ClusterJob) -> Outcome | None:
        try:
            outcome: Outcome = task.future.result(timeout=5)
        except TimeoutError:  # its worker went with the result, and Dask runs it again
            return None
        except Exception as error:
            kills_workers = type(error).__name__ == "KilledWorker"
            hint = " It keeps killing its worker, so use isolate=True." if kills_workers else ""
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


Runner = LocalRunner | ClusterRunner


def _pickled(job: Job) -> bytes:
    """Pickles a job with cloudpickle, which takes a notebook's functions by value."""
    cloudpickle = require("cloudpickle", "cloudpickle")
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise ArgumentError(
            f"build, or something that it uses, cannot be sent to another process ({describe(error)}). "
            "Create that object inside build instead."
        ) from error


def _run_pickled(job: bytes, timeout_s: float | None) -> Outcome:
    """Runs a job. With a time limit it gets a new process, so that a crash or a hang is one failed trial."""
    if timeout_s is None:
        try:
            return pickle.loads(job)()
        except Exception as error:
            return failed_trial(error)
    with tempfile.TemporaryDirectory(prefix="greenprof-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(job)
        command = [sys.executable, "-c", _START, name, json.dumps(list(map(str, sys.path))), str(os.getpid())]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _kill_with_children(process)
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # it died before it had written this
            return pickle.loads((folder / "outcome").read_bytes())
        return _lost_trial(status, timeout_s, folder / "log")


def _kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(Exception):
        if sys.platform == "win32":
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.communicate()


def _lost_trial(status: int | None, timeout_s: float, log: Path) -> Trial:
    """Gives the failed trial of a process that left no outcome, with the likely cause."""
    was_killed = status == -9
    if status is None:
        reason = f"It did not finish within the time limit of {timeout_s:g} s."
    elif was_killed:
        reason = "Its process was killed, as happens when memory runs out."
    else:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 300))
            last = "".join(file.read().decode("utf-8", "replace").strip().splitlines()[-1:])
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        reason = f"Its process {ending}. {last}".strip()
    return Trial(status="failed", reason=reason, out_of_memory=was_killed, machine=platform.node())


def run_in_child(folder: str, parent: int) -> None:
    """Runs the job in `folder` as the new process, which ends with its parent and goes first if memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    Path(folder, "outcome").write_bytes(pickle.dumps(_run_pickled(Path(folder, "job").read_bytes(), None)))
    os._exit(0)  # threads that the trial left behind must not hold it up


def _exit_with(parent: int) -> None:
    if sys.platform == "win32":  # there, a thread that is reading standard input makes NumPy's import hang
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        os.read(0, 1)
    os._exit(1)
