"""The process that draws charts. It answers each pickled call on its standard input, until that is closed."""

import os
import pickle
import sys

from greenprof.errors import GreenprofError, describe


def serve() -> None:
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not get into a reply
    # jsonschema, which Altair imports, would spend seconds on this grammar for addresses that no chart holds.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    while True:
        try:
            function, arguments = pickle.load(requests)
        except EOFError:
            return
        reply: tuple[object, str | None]
        try:
            reply = (function(*arguments), None)
        except Exception as error:
            reply = (None, str(error) if isinstance(error, GreenprofError) else f"{describe(error)}.")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
