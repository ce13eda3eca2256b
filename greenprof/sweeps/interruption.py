"""What an interrupted sweep tells its user."""

import functools

from greenprof._util.files import PathLike, as_path
from greenprof.results.sweep import Sweep


def explain(interrupt: KeyboardInterrupt, so_far: Sweep, checkpoint: PathLike | None) -> None:
    """It stays a KeyboardInterrupt, so that a script or Run All still stops."""
    count = len(so_far.records.trials)
    text = f"The sweep was interrupted after {count} {'trial' if count == 1 else 'trials'}.\n"
    if checkpoint is None:
        text += (
            f"To resume it, run greenprof.runs({so_far.name!r}).save('sweep.json') in this session, "
            "then the same call with checkpoint='sweep.json'."
        )
    else:
        text += f"To resume it from {as_path(checkpoint)}, run the same call again."
    interrupt.add_note(text)
    # IPython shows these lines in place of the traceback. Unlike a lambda, a partial can be pickled.
    interrupt._render_traceback_ = functools.partial(list, text.splitlines())  # type: ignore[attr-defined]
