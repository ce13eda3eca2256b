"""Keeps greenprof's wrappers out of the tracebacks of the user's errors."""


def hide_this_frame(error: BaseException) -> None:
    """Call it in the `except` clause of a wrapper, and follow it with a bare `raise`, which adds no frame."""
    if traceback := error.__traceback__:
        BaseException.with_traceback(error, traceback.tb_next)
