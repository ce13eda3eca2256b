"""The generation figures of one profile."""

import statistics
import threading
from collections import deque

from greenprof.errors import describe_failure
from greenprof.results.records.notes import Note, warning
from greenprof.results.records.steps import Generation
from greenprof.tracing.libraries.transformers import GENERATION, Token, TokenCount
from greenprof.tracing.steps.finder import StepFinder
from greenprof.tracing.steps.recorder import StepRecorder

_MOST_FIRST_TOKENS = 4096


class _GenerationProgress:
    """Of one thread's generation."""

    def __init__(self) -> None:
        self.tokens = TokenCount()
        self.since: float | None = None
        self.has_token = False


class GenerationTracer:
    """Listens from `attach` until `detach`, and gives the steps their prefill and their decoding."""

    def __init__(self, steps: StepRecorder) -> None:
        self.notes: list[Note] = []
        self.cache_bytes: int | None = None
        self._steps = steps
        self._threads: dict[int, _GenerationProgress] = {}
        self._first_tokens_s: deque[float] = deque(maxlen=_MOST_FIRST_TOKENS)
        self._calls = self._decode_steps = 0
        self._prefill_s = self._decode_s = self._busy_s = self._busy_until = 0.0

    def attach(self) -> None:
        GENERATION.subscribe(self)

    def detach(self) -> None:
        GENERATION.unsubscribe(self)

    def failed(self, error: Exception) -> None:
        text = f"The generation figures may be wrong ({describe_failure(error)})."
        self.notes = [warning("token_times_missing", text)]

    def generation_begins(self) -> None:
        progress = self._threads.setdefault(threading.get_ident(), _GenerationProgress())
        progress.tokens.total()

        def begin(finder: StepFinder, at: float) -> None:
            progress.since, progress.has_token = at, False
            finder.generation_begins(at)

        self._steps.at_this_point(begin)

    def token_came(self, token: Token) -> None:
        if (progress := self._threads.get(threading.get_ident())) is None:  # it began before the profile
            return
        self._steps.at_this_point(lambda finder, at: self._add_token(progress, finder, at))
        progress.tokens.add(token)
        if (size := token.cache_bytes()) is not None:
            self.cache_bytes = max(size, self.cache_bytes or 0)

    def _add_token(self, progress: _GenerationProgress, finder: StepFinder, at: float) -> None:
        assert progress.since is not None
        if progress.has_token:
            self._decode_steps += 1
            self._decode_s += at - progress.since
        else:
            self._calls += 1
            self._prefill_s += at - progress.since
            self._first_tokens_s.append(at - progress.since)
        self._busy_s += max(0.0, at - max(progress.since, self._busy_until))  # threads that overlap count once
        self._busy_until = max(at, self._busy_until)
        finder.token_came("decode" if progress.has_token else "prefill", at)
        progress.since, progress.has_token = at, True

    def first_token_s(self) -> float | None:
        return statistics.median(self._first_tokens_s) if self._first_tokens_s else None

    def totals(self) -> Generation | None:
        """Call it after the GPU timeline has been read."""
        if not self._calls:
            return None
        return Generation(
            calls=self._calls,
            tokens=sum(progress.tokens.total() for progress in self._threads.values()),
            wall_s=self._busy_s,
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            decode_steps=self._decode_steps,
        )
