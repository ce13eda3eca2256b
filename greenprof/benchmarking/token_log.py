"""When each token of a benchmark's calls came: from a Python generator, or from transformers' `generate`."""

import contextlib
import threading
from collections.abc import Iterator

from greenprof._util.clocks import Clock
from greenprof.errors import describe_failure
from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils.devices import synchronize
from greenprof.tracing.libraries.transformers import GENERATION, Token, TokenCount


class TokenLog:
    def __init__(self, clock: Clock, notes: list[Note]) -> None:
        self.generations: list[list[float]] = []  # when each began, and then when each round of tokens came
        self.cache_bytes: int | None = None
        self.is_first_call = True  # the KV cache is measured only then, since that call is not among the samples
        self._now, self._notes = clock.now, notes
        self._yielded = 0
        self._threads: dict[int, tuple[list[float], TokenCount]] = {}
        self._uses_generate = False

    def clear(self) -> None:
        self.generations, self._threads = [], {}
        self._yielded = 0

    def tokens(self) -> int:
        return self._yielded + sum(count.total() for _, count in self._threads.values())

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Work whose first call did not reach `generate` is left alone."""
        if not self.is_first_call and not self._uses_generate:
            yield
            return
        try:
            GENERATION.subscribe(self)
            yield
        finally:
            GENERATION.unsubscribe(self)

    def add_yielded(self, times: list[float]) -> None:
        """A generator that streams from `generate` yields pieces of text, and the tokens are known better."""
        if not self._uses_generate:
            self.generations.append(times)
            self._yielded += len(times) - 1

    def generation_begins(self) -> None:
        self._uses_generate = True
        _, count = self._threads.get(threading.get_ident(), ([], TokenCount()))
        count.total()
        self.generations.append(times := [self._now()])
        self._threads[threading.get_ident()] = times, count

    def token_came(self, token: Token) -> None:
        if (latest := self._threads.get(threading.get_ident())) is None:
            return
        times, count = latest
        if len(times) == 1:  # later tokens are timed as they are launched, which lags by a token at most
            synchronize()
        times.append(self._now())
        count.add(token)
        if self.is_first_call and (size := token.cache_bytes()) is not None:
            self.cache_bytes = max(size, self.cache_bytes or 0)

    def failed(self, error: Exception) -> None:
        note = warning("token_times_missing", f"The figures for tokens may be wrong ({describe_failure(error)}).")
        if note not in self._notes:
            self._notes.append(note)
