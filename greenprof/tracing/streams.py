"""Reads a model's answer as it comes: from the OpenAI and Ollama clients, as objects or dicts, or any generator."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TypeGuard

from greenprof.results.records.notes import warning

CHUNKS_NOT_TOKENS = warning(
    "chunks_not_tokens",
    "The server sent no count of tokens, so these are chunks, and a chunk may hold several tokens. "
    'With the OpenAI client, ask for the count with stream_options={"include_usage": True}.',
)
_TEXTS = ("content", "text", "response", "reasoning_content", "reasoning", "thinking", "refusal")


def is_stream(answer: object) -> TypeGuard[Iterator[object]]:
    """Says whether an answer is a generator, or a client's stream, which can be closed. A bare iterator is neither."""
    is_a_file = hasattr(type(answer), "read")
    return isinstance(answer, Iterator) and hasattr(answer, "close") and not is_a_file


def is_async(answer: object) -> bool:
    return inspect.isawaitable(answer) or isinstance(answer, AsyncIterator)


class Reply:
    """One answer, with the times at which its content came."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.times: list[float] = []  # of the chunks with content
        self.counted: int | None = None  # tokens, by the server
        self.status: object = None  # of an HTTP response
        self.is_streamed = self.is_chat = self.is_abandoned = False
        self._now, self._parts = now, list[Any]()

    def read(self, answer: object) -> object:
        """Reads a stream to its end, or takes a whole answer. It gives what there is to compare with another's."""
        if not is_stream(answer):
            self.counted, self.status = _count_in(answer), _field(answer, "status_code")
            return answer
        try:
            for chunk in answer:
                if self.is_abandoned:
                    break
                self._add(chunk)
        finally:
            answer.close()  # type: ignore[attr-defined]
        return self._output()

    async def read_async(self, answer: Any) -> object:
        answer = await answer if inspect.isawaitable(answer) else answer
        if not isinstance(answer, AsyncIterator):
            return self.read(answer)
        try:
            async for chunk in answer:
                self._add(chunk)
        finally:
            closing = getattr(answer, "aclose", getattr(answer, "close", bool))()
            if inspect.isawaitable(closing):
                await closing
        return self._output()

    @property
    def tokens(self) -> int | None:
        """Gives the server's own count, or else the number of chunks with content."""
        return len(self.times) if self.counted is None and self.is_streamed else self.counted

    def token_times(self) -> list[float]:
        """Gives a time for each token. Where a chunk held several, they are spread over the time between chunks."""
        import numpy as np

        chunks = len(self.times)
        if chunks < 2 or self.tokens in (chunks, 0):
            return self.times
        return list(np.interp(np.linspace(0, chunks - 1, self.tokens or 0), range(chunks), self.times).tolist())

    def _add(self, chunk: object) -> None:
        at, self.is_streamed = self._now(), True
        if (messages := _messages_in(chunk)) is None:
            is_empty = chunk is None or (isinstance(chunk, str | bytes) and not chunk)
            self.times += [] if is_empty else [at]
            self._parts.append(chunk)
            return
        self.is_chat, count = True, _count_in(chunk)
        self.counted = self.counted if count is None else count
        texts = [text for one in messages for name in _TEXTS if isinstance(text := _field(one, name), str) and text]
        if texts or any(_field(one, "tool_calls") for one in messages):
            self.times.append(at)
            self._parts += texts

    def _output(self) -> object:
        """Gives a chat's text alone, since its chunks have ids and dates that differ each time."""
        return "".join(part for part in self._parts if isinstance(part, str)) if self.is_chat else self._parts


def _messages_in(chunk: object) -> list[object] | None:
    """Gives the parts of a chunk that may hold content, or None if it is of no format that we know."""
    if isinstance(choices := _field(chunk, "choices"), list):  # OpenAI's chat and text completions
        return [_field(choice, "delta") or choice for choice in choices]
    if isinstance(kind := _field(chunk, "type"), str) and kind.startswith("response."):  # OpenAI's Responses API
        return [{"text": _field(chunk, "delta")}]
    is_ollama = isinstance(_field(chunk, "done"), bool) and (_field(chunk, "message"), _field(chunk, "response"))
    if is_ollama and is_ollama != (None, None):
        return [_field(chunk, "message") or chunk]
    return [] if _count_in(chunk) is not None else None


def _count_in(chunk: object) -> int | None:
    usage = _field(chunk, "usage") or _field(_field(chunk, "response"), "usage")
    counts = _field(usage, "completion_tokens"), _field(usage, "output_tokens"), _field(chunk, "eval_count")
    return next((count for count in counts if type(count) is int), None)


def _field(value: object, name: str) -> Any:
    """Reads a key or an instance's own attribute. It runs no property, since a chunk may be any object."""
    return value.get(name) if isinstance(value, Mapping) else _own_attributes(value).get(name)


def _own_attributes(value: object) -> Mapping[str, Any]:
    # pydantic keeps apart the fields that its model does not declare, such as vLLM's `reasoning_content`.
    own, extra = getattr(value, "__dict__", {}), getattr(value, "__pydantic_extra__", None)
    return own | extra if extra else own
