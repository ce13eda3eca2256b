"""`greenprof run` profiles a script, which runs as it would under `python`."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType

from greenprof._util.files import too_large
from greenprof.errors import FileError
from greenprof.profiling.instruments import ProfileOptions
from greenprof.profiling.recording import Recording
from greenprof.results.run import Run
from greenprof.tracing.stacks.source import Source

_MOST_BYTES = 100_000_000


class Terminated(BaseException):
    """Raised in the script when the process gets SIGTERM."""


def profile_script(script: Path, arguments: list[str], options: ProfileOptions) -> tuple[Run, int]:
    """Runs a script and gives its run and its exit status. The working folder stays where the script left it."""
    _check(script)
    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    path, failure, status = str(script.absolute()), None, None
    recording = Recording(script.name, options)
    parent, earlier_threads = os.getpid(), _lasting_threads()
    terminations: list[Terminated] = []

    def terminate(number: int, _: object) -> None:
        """Handles the SIGTERM that a scheduler sends when time is up. A forked worker still dies of it at once."""
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == parent:
            terminations.append(Terminated("SIGTERM"))
            raise terminations[0]
        signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, terminate)
    # With `runpy`, the script would cease to be `__main__` while its threads still look things up there.
    our_main, main = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"], main.__file__ = main, path
    try:
        recording.start(source=Source.of_file(path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        failure = error
    if _lasting_threads() - earlier_threads and not isinstance(failure, Terminated):
        try:
            status = _status(failure, path)  # Python shows the error before it waits
            _wait_for_threads()
            if _lasting_threads():  # from 3.13 on, Python prints what ended the wait, and does not raise it
                raise terminations[0] if terminations else KeyboardInterrupt
        except (KeyboardInterrupt, Terminated) as error:
            failure, status = error, None
    run = recording.finish(failure)
    signal.signal(signal.SIGTERM, before)
    sys.modules["__main__"] = our_main
    return run, _status(failure, path) if status is None else status


def _check(script: Path) -> None:
    if not script.is_file():
        raise FileError(f"{script} is not a file.")
    with contextlib.suppress(OSError), script.open("rb") as file:  # running it says why it cannot be read
        if b"\0" in file.read(1024):
            raise FileError(f"{script} is not a Python source file.")
    if script.stat().st_size > _MOST_BYTES:
        raise too_large(script, "a script", _MOST_BYTES)


def end_if_terminated(status: int) -> None:
    """Exits at once after a SIGTERM, since an ordinary exit would wait for the script's threads."""
    if status == 128 + signal.SIGTERM and _lasting_threads():
        sys.stdout.flush()
        os._exit(status)


def _lasting_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if not thread.daemon} - {threading.main_thread()}


def _wait_for_threads() -> None:
    """Waits as Python does at exit. Joining would hang on an idle pool, or a thread that waits for the main one."""
    try:
        vars(threading)["_shutdown"]()
    finally:
        vars(threading)["_SHUTTING_DOWN"] = False  # or no library that we import from here on could import a pool


def _status(error: BaseException | None, path: str) -> int:
    """Prints a script's error as Python would, and gives the exit status that goes with it."""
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
