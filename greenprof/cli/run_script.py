"""`greenprof run`: a script, as `python` would run it."""

import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

from greenprof.errors import FileError
from greenprof.profiling.options import ProfileOptions
from greenprof.profiling.recording import Recording
from greenprof.results.run import Run
from greenprof.tracing.source import Source


class Terminated(BaseException):
    """The process was asked to end."""


def profile(script: Path, arguments: list[str], options: ProfileOptions) -> tuple[Run, int]:
    if not script.is_file():
        raise FileError(f"{script} is not a file.")
    sys.argv, sys.path[0], folder = [str(script), *arguments], str(script.resolve().parent), os.getcwd()
    path, failure = str(script.absolute()), None
    recording = Recording(script.name, options)
    parent = os.getpid()

    def terminate(number: int, _: object) -> None:
        """A scheduler sends this when a job's time is up. A forked worker still dies of it at once."""
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == parent:
            raise Terminated("SIGTERM")
        signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        recording.start(source=Source.of_file(path))
        runpy.run_path(path, run_name="__main__")
    except BaseException as error:
        failure = error
    run = recording.finish(failure)
    signal.signal(signal.SIGTERM, before)
    os.chdir(folder)
    return run, _status(failure, path)


def _status(error: BaseException | None, path: str) -> int:
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    if isinstance(error, Terminated):
        return 128 + signal.SIGTERM
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != path:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
