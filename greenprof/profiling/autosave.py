"""Rewrites a run's file while its block runs, so that a process that is killed loses only its last seconds."""

import time
from collections.abc import Callable

from greenprof._util.files import Destination, PathLike, as_path
from greenprof.errors import ArgumentError, FileError, describe
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes
from greenprof.results.run import Run
from greenprof.system.sampling_thread import SamplingJob

FIRST_AFTER_S, EVERY_S = 0.5, 2.0
_LONGEST_S = 10.0
_SHARE_OF_TIME = 0.02  # that saving may take
_AGAIN_AFTER_S = 0.2
_OF_OTHER_FORMATS = (".csv", ".html", ".md", ".ipynb", ".py")


class Autosave:
    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path).absolute()  # the block may change the working folder
        if self._path.suffix.lower() in _OF_OTHER_FORMATS:
            raise ArgumentError(f"autosave writes JSON, so give it a name such as run.json, not {self._path.name}.")
        Destination(as_path(path)).check()
        self._wait_s = FIRST_AFTER_S
        self._failure: str | None = None

    def job(self, so_far: Callable[[], Run | None]) -> SamplingJob:
        def save(_: float) -> None:
            began_s = time.thread_time()
            try:
                if run := so_far():
                    run.save(self._path)
            except Exception as error:  # a disk may be full, or the work may have changed a table that was being read
                self._wait_s = EVERY_S if self._failure else _AGAIN_AFTER_S
                self._failure = describe(error)
            else:
                self._wait_s = min(max(EVERY_S, (time.thread_time() - began_s) / _SHARE_OF_TIME), _LONGEST_S)
                self._failure = None

        return SamplingJob("Saving the run", save, lambda _: self._wait_s)

    def save_last(self, run: Run) -> None:
        try:
            run.save(self._path)
        except FileError as error:
            add_notes(run, [warning("autosave_failed", f"The run was not saved. {error}")])
