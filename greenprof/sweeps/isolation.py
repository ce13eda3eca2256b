"""Runs a job in a process of its own, so that a crash, a hang or running out of memory is one failed row."""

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
from collections.abc import Callable
from pathlib import Path

import psutil

from greenprof.errors import ArgumentError, describe, require
from greenprof.results.sweep import Trial
from greenprof.sweeps.trials import Outcome, failure

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from greenprof.sweeps import isolation; isolation.serve(sys.argv[1], int(sys.argv[3]))"
)
_PR_SET_PDEATHSIG = 1


def pickled_job(job: Callable[[], Outcome]) -> bytes:
    """cloudpickle takes a notebook's functions by value."""
    cloudpickle = require("cloudpickle", "cloudpickle")
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise ArgumentError(
            f"build, or something that it uses, cannot be sent to another process ({describe(error)}). "
            "Create that object inside build instead."
        ) from error


def run(job: bytes, timeout_s: float | None) -> Outcome:
    """In a new process if there is a time limit, else in this one."""
    if timeout_s is None:
        try:
            return pickle.loads(job)()
        except Exception as error:
            return failure(error)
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
            _end(process)
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # it died before it had written this
            return pickle.loads((folder / "outcome").read_bytes())
        return _lost(status, timeout_s, folder / "log")


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it started."""
    with contextlib.suppress(Exception):
        if sys.platform == "win32":
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.communicate()


def _lost(status: int | None, timeout_s: float, log: Path) -> Trial:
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


def serve(folder: str, parent: int) -> None:
    """The new process. It ends with its parent, and offers itself first when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    Path(folder, "outcome").write_bytes(pickle.dumps(run(Path(folder, "job").read_bytes(), None)))
    os._exit(0)  # threads that the trial left behind must not hold it up


def _exit_with(parent: int) -> None:
    if sys.platform == "win32":  # there, a thread that is reading standard input makes NumPy's import hang
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        os.read(0, 1)
    os._exit(1)
