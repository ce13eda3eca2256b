"""Runs a suite in a process that outlives the page that started it. Run as a program, this module is that process."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from greenprof.errors import GreenprofError, describe
from greenprof.suites.running import run_and_keep


class State(NamedTuple):
    """How far a run has come. One that has ended has either the `folder` of its files or an `error`."""

    share: float = 0.0
    step: str = "Starting"
    folder: str | None = None
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.folder or self.error)


class BackgroundRun:
    """The latest run that was started through the folder `home`, by any process."""

    def __init__(self, home: Path) -> None:
        self._home = home

    @property
    def text(self) -> str:
        """Gives the suite file that it runs."""
        return (self._home / "suite.yaml").read_text(encoding="utf-8")

    def start(self, text: str, output: Path) -> None:
        if self._process():
            raise GreenprofError("A suite is still running. Wait for it, or press Stop.")
        (self._home / "suite.yaml").write_text(text, encoding="utf-8")
        self._write(State())
        command = [sys.executable, "-m", __name__, str(self._home), str(output)]
        # A session of its own keeps it from ending with the page's kernel.
        process = psutil.Popen(command, start_new_session=True, stdin=subprocess.DEVNULL)
        (self._home / "process").write_text(json.dumps([process.pid, process.create_time()]))

    def state(self) -> State | None:
        """Gives its state, or None if none was started."""
        if not (self._home / "process").exists():
            return None
        is_running = self._process() is not None
        state = State(*json.loads((self._home / "state").read_bytes()))
        return (
            state
            if is_running or state.has_ended
            else State(error="The suite's process died, perhaps for lack of memory.")
        )

    def stop(self) -> None:
        if process := self._process():
            process.suspend()  # so that it writes no later state
            self._write(State(error="The suite was stopped before its end."))
            process.kill()

    def run_here(self, output: Path) -> None:
        try:
            folder = run_and_keep(self.text, lambda share, step: self._write(State(share, step)), output, energy=True)[
                1
            ]
            self._write(State(folder=str(folder)))
        except Exception as error:  # the page shows it
            self._write(State(error=str(error) if isinstance(error, GreenprofError) else describe(error)))

    def _write(self, state: State) -> None:
        (self._home / "next").write_text(json.dumps(state))
        (self._home / "next").replace(self._home / "state")

    def _process(self) -> psutil.Process | None:
        try:
            process_id, created_at = json.loads((self._home / "process").read_bytes())
            process = psutil.Process(process_id)
            return process if process.create_time() == created_at and process.status() != psutil.STATUS_ZOMBIE else None
        except (FileNotFoundError, psutil.NoSuchProcess):
            return None


if __name__ == "__main__":
    BackgroundRun(Path(sys.argv[1])).run_here(Path(sys.argv[2]))
