"""The IPython shell that runs this process, found without importing IPython."""

import sys
from typing import Any


def running_shell() -> Any:
    """Gives the IPython shell, or None outside IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def cell_sources() -> list[str]:
    """Gives the source of each cell that has run, by its number. The last one may be running now."""
    history = getattr(running_shell(), "history_manager", None)
    return history.input_hist_raw if history else []


def running_cell() -> int | None:
    return len(sources) - 1 if (sources := cell_sources()) else None
