"""Times the tokens of transformers' `generate`, and of Python generators, for profiles and benchmarks."""

import contextlib
import statistics
import threading
from array import array
from collections.abc import Iterator, MutableSequence, Sequence

from greenprof._util.clocks import Clock
from greenprof.errors import describe_failure
from greenprof.results.records.notes import Note, warning
from greenprof.results.records.steps import Generation
from greenprof.torch_utils import devices
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.libraries.transformers import COMPILED_CALLS, GENERATION, Token, TokenCount
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.streams import CHUNKS_NOT_TOKENS, Reply


class TokenLog:
    """Keeps the time of each round of tokens, from `attach` until `detach`. It tells `steps` of them too."""

    def __init__(
        self, clock: Clock, notes: list[Note], timeline: GpuTimeline | None = None, steps: StepRecorder | None = None
    ) -> None:
        self.cache_bytes: int | None = None
        self.is_first_call = True  # a benchmark measures the KV cache only then, since that call is not timed
        self._notes, self._timeline, self._steps = notes, timeline or GpuTimeline(clock), steps
        self._uses_generate = False
        self.clear()

    def clear(self) -> None:
        self._generations: list[Sequence[float]] = []
        self._threads: dict[int, tuple[MutableSequence[float], TokenCount]] = {}  # each one's latest generation
        self._yielded = 0

    def attach(self) -> None:
        GENERATION.subscribe(self)
        COMPILED_CALLS.subscribe(self)

    def detach(self) -> None:
        GENERATION.unsubscribe(self)
        COMPILED_CALLS.unsubscribe(self)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Attaches it for a benchmark's calls. Work whose first call did not reach `generate` is left alone."""
        try:
            if self.is_first_call or self._uses_generate:
                self.attach()
            yield
        finally:
            self.detach()

    def add_stream(self, began_at: float, reply: Reply) -> None:
        """Adds a stream's tokens, unless it streams from `generate`, whose own tokens are known better."""
        if self._uses_generate or not reply.is_streamed:
            return
        self._generations.append([began_at, *reply.token_times()])
        self._yielded += reply.tokens or 0
        if reply.is_chat and reply.counted is None and CHUNKS_NOT_TOKENS not in self._notes:
            self._notes.append(CHUNKS_NOT_TOKENS)

    def generation_begins(self) -> None:
        self._uses_generate = True
        _, count = self._threads.get(threading.get_ident(), (None, TokenCount()))
        count.total()
        self._generations.append(times := array("d"))
        self._threads[threading.get_ident()] = times, count
        self._add_time(times)

    def token_came(self, token: Token) -> None:
        if (latest := self._threads.get(threading.get_ident())) is None:  # it began before the log
            return
        times, count = latest
        if not devices.cuda_devices_in_use():  # other devices have no events, and `generate` is about to wait anyway
            devices.synchronize()
        self._add_time(times, token.batch_size)
        count.add(token)
        if self.is_first_call and (size := token.cache_bytes()) is not None:
            self.cache_bytes = max(size, self.cache_bytes or 0)

    def failed(self, error: Exception) -> None:
        note = warning("token_times_missing", f"The figures for tokens may be wrong ({describe_failure(error)}).")
        if all(other.code != note.code for other in self._notes):
            self._notes.append(note)

    @property
    def generations(self) -> list[Sequence[float]]:
        """For each generation that gave a token, when it began, and then when each round of tokens came."""
        self._timeline.read(wait=True)
        return [times for times in self._generations if len(times) > 1]

    def tokens(self) -> int:
        return self._yielded + sum(count.total() for _, count in self._threads.values())

    def first_token_s(self) -> float:
        return statistics.median(times[1] - times[0] for times in self.generations)

    def totals(self) -> Generation | None:
        if not (generations := self.generations):
            return None
        busy_s = busy_until = 0.0
        for times in sorted(generations, key=lambda times: times[0]):  # threads that overlap count once
            busy_s += max(0.0, times[-1] - max(times[0], busy_until))
            busy_until = max(busy_until, times[-1])
        return Generation(
            calls=len(generations),
            tokens=self.tokens(),
            wall_s=busy_s,
            prefill_s=sum(times[1] - times[0] for times in generations),
            decode_s=sum(times[-1] - times[1] for times in generations),
            decode_steps=sum(len(times) - 2 for times in generations),
        )

    def _add_time(self, times: MutableSequence[float], batch_size: int = 0) -> None:
        finder = self._steps.finder() if self._steps else None

        def add(at: float) -> None:
            times.append(at)
            if finder and len(times) == 1:
                finder.generation_begins(at)
            elif finder:
                finder.token_came("prefill" if len(times) == 2 else "decode", at, batch_size)

        self._timeline.at_this_point(add)
