"""A progress bar that appears only once work has gone on for a while."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

SHOW_AFTER_S, UPDATE_EVERY_S = 1.5, 0.25

Report = Callable[[float, str], None]  # the share that is done, and what is under way
_outermost = threading.Lock()


def _has_audience() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def progress(title: str) -> Iterator[Report]:
    if not _has_audience() or not _outermost.acquire(blocking=False):
        yield lambda share, step: None
        return
    bar: Any = None  # its class is made below
    next_at = time.perf_counter() + SHOW_AFTER_S

    def report(share: float, step: str) -> None:
        nonlocal bar, next_at
        if time.perf_counter() < next_at and (bar is None or bar.postfix == step):
            return
        with contextlib.suppress(ImportError):
            if bar is None:
                from tqdm.auto import tqdm

                without_thread = type("Bar", (tqdm,), {"monitor_interval": 0})
                bar = without_thread(total=1.0, desc=title, leave=False, bar_format="{desc} {bar} {elapsed}{postfix}")
            bar.n = min(1.0, share)
            bar.set_postfix_str(step)
        next_at = time.perf_counter() + UPDATE_EVERY_S

    try:
        yield report
    finally:
        _outermost.release()
        if bar is not None:
            bar.n = bar.total  # a notebook keeps a bar that was left unfinished
            bar.close()
