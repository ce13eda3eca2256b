"""A progress bar that appears only once work has gone on for a while, and leaves nothing behind."""

import contextlib
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from greenprof._util.shells import running_shell

SHOW_AFTER_S, UPDATE_EVERY_S = 1.5, 0.25

Report = Callable[[float, str], None]  # the share that is done, and what is under way
_outermost = threading.Lock()


@contextlib.contextmanager
def progress(title: str) -> Iterator[Report]:
    """Gives a function to report progress to. Only the outermost bar shows, and a failure to draw is ignored."""
    bar: _NotebookBar | _TerminalBar | None = None
    with contextlib.suppress(Exception):
        if getattr(shell := running_shell(), "kernel", None) is not None:
            bar = _NotebookBar(title, shell)
        elif sys.stderr and sys.stderr.isatty():
            bar = _TerminalBar(title)
    if bar is None or not _outermost.acquire(blocking=False):
        yield lambda share, step: None
        return
    shown_step: str | None = None
    next_at = time.perf_counter() + SHOW_AFTER_S

    def report(share: float, step: str) -> None:
        nonlocal shown_step, next_at
        if time.perf_counter() < next_at and shown_step in (None, step):
            return
        with contextlib.suppress(Exception):
            bar.draw(min(1.0, share), step)
        shown_step, next_at = step, time.perf_counter() + UPDATE_EVERY_S

    try:
        yield report
    finally:
        _outermost.release()
        with contextlib.suppress(Exception):
            bar.close()


class _NotebookBar:
    """Draws in an output that is emptied at the end. A widget's first text would stay in the saved notebook."""

    def __init__(self, title: str, shell: Any) -> None:
        self._title, self._publisher = title, shell.display_pub
        self._id, self._is_shown = uuid.uuid4().hex, False
        self._started_at = time.perf_counter()

    def draw(self, share: float, step: str) -> None:
        minutes, seconds = divmod(int(time.perf_counter() - self._started_at), 60)
        status = f"{minutes:02}:{seconds:02}, {step}".removesuffix(", ")
        bar = f'<progress value="{share:.3f}" style="width:min(300px,40%);vertical-align:middle"></progress>'
        markup = f'<div class="tex2jax_ignore mathjax_ignore">{escape(self._title)} {bar} {escape(status)}</div>'
        self._publish({"text/html": markup, "text/plain": f"{self._title} {share:.0%} {status}"})

    def close(self) -> None:
        if self._is_shown:
            self._publish({})

    def _publish(self, data: dict[str, str]) -> None:
        is_update, self._is_shown = self._is_shown, True
        self._publisher.publish(data, transient={"display_id": self._id}, update=is_update)


class _TerminalBar:
    """Draws with tqdm, which is imported only when the bar first shows."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._bar: Any = None

    def draw(self, share: float, step: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            # tqdm's own lock would settle multiprocessing's start method, and `set_start_method` would then raise.
            lock = getattr(tqdm, "_lock", None) or threading.RLock()
            without_thread = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": lock})
            layout = "{desc} {bar} {elapsed}{postfix}"
            self._bar = without_thread(total=1.0, desc=self._title, leave=False, bar_format=layout)
        self._bar.n = share
        self._bar.set_postfix_str(step)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
