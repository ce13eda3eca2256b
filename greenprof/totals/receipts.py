"""A receipt is an invisible output in a notebook that says what its cell's work used."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from greenprof._util.patching import Function, Patch
from greenprof._util.shells import running_shell
from greenprof.errors import FileError
from greenprof.results.publishing import published
from greenprof.results.records import plain
from greenprof.results.records.spending import Spending

MIME = "application/vnd.greenprof.spent"
_VERSION = 1


def bundle(spendings: Sequence[Spending]) -> dict[str, str]:
    """The empty text keeps a front end from saying that it cannot show the data."""
    from greenprof.results.embedding import squeezed

    rows = plain(published(list(spendings)))
    rows = [{field: value for field, value in row.items() if value is not None} for row in rows]
    return {"text/plain": "", MIME: squeezed(json.dumps({"format_version": _VERSION, "spent": rows}))}


def read(packed: str | list[str]) -> list[Spending]:
    import pydantic

    from greenprof.results.embedding import unsqueezed

    try:
        content = json.loads(unsqueezed(packed))
        if content["format_version"] <= _VERSION:
            return pydantic.TypeAdapter(Annotated[list[Spending], pydantic.FailFast()]).validate_python(
                content["spent"]
            )
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError("The record of a cell's work is damaged.") from error
    raise FileError("The record of a cell's work is from a newer version of greenprof. Upgrade to count it.")


def publish(spendings: Sequence[Spending]) -> None:
    from IPython.display import display

    display(bundle(spendings), raw=True)


# Adds an output at the end of a notebook's cell, with or without the extension, and without erasing the user's.

_OUTPUTS = ("stream", "display_data", "execute_result", "error")


class CellEnding:
    """After `clear_output(wait=True)`, the next output erases the cell's. Then `action` waits for a later cell."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._shell: Any = None
        self._is_clear_pending = False
        self._patch: Patch | None = None

    def expect(self) -> bool:
        """Has `action` run once when this cell ends. False outside a notebook's kernel."""
        shell = running_shell()
        if getattr(shell, "kernel", None) is None:
            return False
        if self._shell is None:
            self._shell = shell
            shell.events.register("post_run_cell", self._cell_ended)
            self._watch_messages(getattr(shell.display_pub, "session", None))
        return True

    def reach(self) -> None:
        """The cell has ended."""
        if self._shell is None or is_output_captured():  # %%capture runs a cell within the cell
            return
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        is_clear_pending, self._is_clear_pending = self._is_clear_pending, False
        if not is_clear_pending:
            shell, self._shell = self._shell, None
            shell.events.unregister("post_run_cell", self._cell_ended)
            if self._patch:
                self._patch.undo()
            self._action()

    def _cell_ended(self, _: object) -> None:
        # The extension calls `reach` itself, after its own profiles have ended.
        if self._shell and "greenprof" not in self._shell.extension_manager.loaded:
            self.reach()

    def _watch_messages(self, session: Any) -> None:
        """ipykernel has no hook that sees both printed text and displays, so its one way out is wrapped."""
        if session is not None:
            self._patch = Patch(session, "send", self._watching)
            self._patch.apply()

    def _watching(self, original: Function, is_active: Callable[[], bool]) -> Function:
        def send(stream: object, message: Any, *args: Any, **kwargs: Any) -> Any:
            is_whole = isinstance(message, dict)
            kind = message.get("header", {}).get("msg_type") if is_whole else message
            if kind == "clear_output" and is_active():
                content = message["content"] if is_whole else args[0] if args else kwargs.get("content")
                self._is_clear_pending = bool(content and content.get("wait"))
            elif kind in _OUTPUTS:
                self._is_clear_pending = False
            return original(stream, message, *args, **kwargs)

        return send


def is_output_captured() -> bool:
    return type(getattr(running_shell(), "display_pub", None)).__name__ == "CapturingDisplayPublisher"
