"""Runs the chart libraries in a worker process, where they cannot abort, hang or bloat the user's.

The caller waits for each answer, so the worker is never busy during a later measurement.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

import psutil

from greenprof.errors import GreenprofError, describe

TIMEOUT_S = 60.0

# The worker is started by a launcher that ends at once. It is then no child of ours, so no profile counts it.
_LAUNCHER = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:], stdin=0, stdout=1).pid)"

Answer = TypeVar("Answer")


class DrawingError(GreenprofError):
    """Says that a chart could not be drawn. The page then shows the reason in its place."""


class Worker:
    """Runs functions in a process of its own, which it starts when one is first needed."""

    def __init__(self) -> None:
        self.process: psutil.Process | None = None
        self._pipes: tuple[IO[bytes], ...] = ()
        self._lock = threading.Lock()

    def call(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Gives what a picklable function returns in the worker, or raises `DrawingError`."""
        request = pickle.dumps((function, arguments))
        with self._lock:
            try:
                answer, failure = self._exchange(request)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError, psutil.Error) as error:
                self.stop()
                cause = f"crashed or took more than {TIMEOUT_S:g} s ({describe(error)})"
                raise DrawingError(f"The process that draws charts {cause}.") from None
            except BaseException:  # after an interrupt, it must not go on drawing
                self.stop()
                raise
        if failure:
            raise DrawingError(failure)
        return cast(Answer, answer)

    def stop(self) -> None:
        self._kill()
        pipes, self._pipes, self.process = self._pipes, (), None
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.close()

    def _exchange(self, request: bytes) -> tuple[Any, str | None]:
        """Sends one request, and waits for its answer or its failure. A worker that takes too long is killed."""
        if not self._is_alive():
            self.stop()
            self._start()
        requests, replies = self._pipes
        watchdog = threading.Timer(TIMEOUT_S, self._kill)
        watchdog.daemon = True
        try:
            watchdog.start()
            requests.write(request)
            requests.flush()
            return cast(tuple[Any, str | None], pickle.load(replies))
        finally:
            watchdog.cancel()

    def _is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(self.process and self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE)
        return False

    def _start(self) -> None:
        launcher = subprocess.Popen(
            [sys.executable, "-I", "-c", _LAUNCHER, sys.executable, "-P", "-m", "greenprof.views.charts.drawing"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(place) for place in sys.path)},
            start_new_session=True,  # Stop signals the kernel's whole process group
        )
        self._pipes = _, replies = cast(tuple[IO[bytes], IO[bytes]], (launcher.stdin, launcher.stdout))
        launcher.wait()
        self.process = psutil.Process(int(replies.readline()))

    def _kill(self) -> None:
        if process := self.process:
            with contextlib.suppress(psutil.Error):
                process.kill()


_workers: dict[int, Worker] = {}


def worker() -> Worker:
    """Gives this process's worker. A forked process gets its own, since it cannot share its parent's pipes."""
    return _workers.setdefault(os.getpid(), Worker())


atexit.register(lambda: worker().stop())


def serve() -> None:
    """Runs in the worker, and answers each pickled call on its standard input until that is closed."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not get into a reply
    # jsonschema, which Altair imports, would spend seconds on this grammar for addresses that no chart holds.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    while True:
        try:
            function, arguments = pickle.load(requests)
        except EOFError:
            return
        reply: tuple[object, str | None]
        try:
            reply = (function(*arguments), None)
        except Exception as error:
            reply = (None, str(error) if isinstance(error, GreenprofError) else f"{describe(error)}.")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
