"""Sending an answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
import collections
import json
import math
from collections.abc import Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._engine.generation import Generation
from .._engine.reply import Reply
from .dispatcher import Dispatcher
from .errors import ApiError, as_api_error
from .protocols import messages, openai
from .protocols.base import Answer, Json
from .worker import Job

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_CLIENT_LEFT = 499  # nginx's status, which only the log and the metrics see

# ASCII, because some clients split a stream at Unicode's line separators too.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def json_response(body: Json, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(scope: Scope, error: ApiError) -> Response:
    protocol = messages if scope["path"].startswith("/v1/messages") else openai
    response = json_response(protocol.error_body(error), error.status)
    if error.status == 429:
        response.headers["retry-after"] = "1"
    return response


class JobResponse(Response):
    """Follows a job that the worker has, and cancels it however the exchange ends."""

    def __init__(self, dispatcher: Dispatcher, job: Job, answer: Answer) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._answer = answer
        self._replies: dict[Generation, Reply] = {}
        self._begun = False
        self._done = False
        self._failure: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._job.streamed:
                await self._stream(send)
            else:
                await (await self._whole(scope))(scope, receive, send)
        finally:
            watcher.cancel()
            status = self._failure.status if self._failure else 200
            self._dispatcher.retire(self._job, scope["path"], status)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.error = ApiError("The client left.", _CLIENT_LEFT)
        self._dispatcher.worker.cancel(self._job)
        self._job.changed.set()

    async def _whole(self, scope: Scope) -> Response:
        while not self._done:
            await self._job.changed.wait()
            collections.deque(self._frames(), maxlen=0)
        if self._failure:
            return error_response(scope, self._failure)
        return json_response(self._answer.whole(self._ordered_replies()))

    async def _stream(self, send: Send) -> None:
        """A slow reader blocks only this coroutine, and later finds its events coalesced."""
        loop, changed = asyncio.get_running_loop(), self._job.changed
        interval = self._dispatcher.settings.ping_seconds or math.inf
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        next_ping = loop.time() + interval
        while not self._done:
            timer = loop.call_at(next_ping, changed.set)
            await changed.wait()
            timer.cancel()
            body = self._events(self._frames())
            if not body and loop.time() >= next_ping:
                body = self._events(self._begin()) + self._events(self._answer.keep_alive())
            if self._done:
                body += self._answer.terminator
            if body:
                await send(
                    {"type": "http.response.body", "body": body, "more_body": not self._done}
                )
                next_ping = loop.time() + interval

    def _frames(self) -> Iterator[Json]:
        """All that has happened since the last call."""
        job, answer = self._job, self._answer
        job.changed.clear()
        # The worker goes on meanwhile. Taking these first leaves no event behind a reply's end.
        ended = [job.ended.popleft() for _ in range(len(job.ended))]
        error = job.error
        for index, generation in enumerate(job.generations):
            if events := self._dispatcher.worker.take_events(generation):
                yield from self._begin()
                yield from answer.add(index, events)
            if generation in ended and not error:
                self._replies[generation] = reply = generation.reply()
                yield from self._begin()
                yield from answer.finish(index, reply)
        if error:
            self._done, self._failure = True, as_api_error(error, running=True)
            yield from answer.fail(self._failure)
        elif len(self._replies) == len(job.generations):
            self._done = True
            yield from answer.end(self._ordered_replies())

    def _begin(self) -> Iterator[Json]:
        """Put off until there is something to say, as by then the cached tokens are known."""
        if not self._begun:
            self._begun = True
            yield from self._answer.begin(self._job.generations[0].reply().timings)

    def _ordered_replies(self) -> list[Reply]:
        return [self._replies[generation] for generation in self._job.generations]

    def _events(self, frames: Iterable[Json]) -> bytes:
        if self._answer.names_events:
            return "".join(f"event: {f['type']}\ndata: {_encode(f)}\n\n" for f in frames).encode()
        return "".join(f"data: {_encode(frame)}\n\n" for frame in frames).encode()
