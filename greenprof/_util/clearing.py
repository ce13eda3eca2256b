"""Watches for `clear_output` in a notebook's kernel."""

from collections.abc import Callable
from typing import Any

from greenprof._util.patching import Function, Patch

_OUTPUTS = ("stream", "display_data", "execute_result", "error")


class ClearWatch:
    """Counts the clearings until `close`. After one with `wait=True`, a new output of ours would erase the user's."""

    def __init__(self, shell: Any) -> None:
        self.count, self.is_pending = 0, False
        # That is ipykernel's one way out, and it has no hook that sees both printed text and displays.
        session = getattr(shell.display_pub, "session", None)
        self._patch = Patch(session, "send", self._watching) if session else None
        if self._patch:
            self._patch.apply()

    def close(self) -> None:
        if self._patch:
            self._patch.undo()

    def _watching(self, original: Function, is_active: Callable[[], bool]) -> Function:
        def send(stream: object, message: Any, *args: Any, **kwargs: Any) -> Any:
            is_whole = isinstance(message, dict)
            kind = message.get("header", {}).get("msg_type") if is_whole else message
            if kind == "clear_output" and is_active():
                content = message["content"] if is_whole else args[0] if args else kwargs.get("content")
                self.count, self.is_pending = self.count + 1, bool(content and content.get("wait"))
            elif kind in _OUTPUTS:
                self.is_pending = False
            return original(stream, message, *args, **kwargs)

        return send
