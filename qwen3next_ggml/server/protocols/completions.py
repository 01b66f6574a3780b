"""OpenAI's Completions API: text or token ids, continued with no template."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, cast

from ..._engine.events import Event, Piece, TokenLogprobs
from ..._engine.reply import Reply, Timings
from ..errors import ApiError, unsupported
from .base import Answer, Count, Json, Served, Task, logprobs_of
from .openai import Completion, CompletionFields, finite, spelling


class _Request(CompletionFields):
    refused: ClassVar[Mapping[str, Sequence[object]]] = {**CompletionFields.refused, "suffix": [""]}

    prompt: str | list[int] | list[str | list[int]]
    logprobs: Count | None = None
    echo: bool = False
    best_of: int = 1


def translate(body: Json, served: Served) -> tuple[Task, Answer]:
    request = _Request.of(body)
    prompt = request.prompt
    if not prompt:
        raise ApiError("The prompt is empty.", param="prompt")
    single = isinstance(prompt, str) or isinstance(prompt[0], int)
    prompts = cast("list[str | list[int]]", [prompt] if single else prompt)
    if request.best_of > request.n:
        raise unsupported("best_of")
    if request.echo and request.logprobs is not None:
        raise unsupported("echo", "a prompt's own log-probabilities are not computed")
    if request.echo and not all(isinstance(text, str) for text in prompts):
        raise unsupported("echo", "it needs a prompt that is text")
    echoes = [str(text) if request.echo else "" for text in prompts]
    options = request.options() | {"logprobs": request.logprobs}
    task = Task(prompts, options, n=request.n, stream=request.stream)
    return task, _TextCompletion(request, served, echoes)


class _TextCompletion(Completion):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: _Request, served: Served, echoes: list[str]) -> None:
        super().__init__(request, served)
        self._echoes = echoes
        self._offsets: collections.Counter[int] = collections.Counter()

    def begin(self, timings: Timings) -> Iterator[Json]:
        for index in range(len(self._echoes) * self._n):
            if echo := self._echoes[index // self._n]:
                yield self._chunk(_choice(index, echo))

    def add(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        text = "".join(event.text for event in events if isinstance(event, Piece))
        entries = logprobs_of(events)
        if text or entries:
            yield self._chunk(_choice(index, text, _logprobs(entries, self._offsets[index])))
            self._offsets[index] += sum(map(_characters, entries))

    def finish(self, index: int, reply: Reply) -> Iterator[Json]:
        yield self._last_chunk(_choice(index, "", None, reply.finish_reason), reply)

    def keep_alive(self) -> Iterator[Json]:
        yield self._chunk(_choice(0, ""))

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            _choice(
                index,
                self._echoes[index // self._n] + reply.text,
                _logprobs(reply.logprobs, 0),
                reply.finish_reason,
            )
            for index, reply in enumerate(replies)
        ]
        return self._whole(choices, replies)


def _choice(index: int, text: str, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _logprobs(entries: Sequence[TokenLogprobs] | None, offset: int) -> Json | None:
    if not entries:
        return None
    offsets = []
    for entry in entries:
        offsets.append(offset)
        offset += _characters(entry)
    return {
        "tokens": [spelling(entry) for entry in entries],
        "token_logprobs": [finite(entry.logprob) for entry in entries],
        "top_logprobs": [{spelling(t): finite(t.logprob) for t in entry.top} for entry in entries],
        "text_offset": offsets,
    }


def _characters(entry: TokenLogprobs) -> int:
    """Those that begin in the token: every byte but UTF-8's continuations."""
    return sum(byte & 0xC0 != 0x80 for byte in entry.data)
