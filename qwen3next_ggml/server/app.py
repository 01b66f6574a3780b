"""The routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from . import bodies, guards
from .dispatcher import Dispatcher
from .errors import ApiError, as_api_error
from .protocols import chat, completions, llama, messages, openai, responses
from .protocols.base import Answer, Json, Served, Task
from .responding import JobResponse, error_response, json_response
from .worker import Job

_log = logging.getLogger("qwen3next_ggml.server")

Translate = Callable[[Json, Served], tuple[Task, Answer]]


def create_app(dispatcher: Dispatcher, loopback: bool) -> Starlette:
    """`loopback` says that only this machine can connect."""
    api = _Api(dispatcher)
    model, served = dispatcher.model, api.served
    routes: list[Route] = []

    def add(method: str, paths: str, handle: Callable[[Request], Awaitable[Response]]) -> None:
        endpoint = partial(api.guarded, handle)
        routes.extend(Route(path, endpoint, methods=[method]) for path in paths.split())

    add("POST", "/v1/chat/completions /chat/completions", partial(api.reply, chat.translate))
    add("POST", "/v1/completions", partial(api.reply, completions.translate))
    add("POST", "/v1/responses /responses", partial(api.reply, responses.translate))
    add("POST", "/v1/messages", partial(api.reply, messages.translate))
    add("POST", "/v1/messages/count_tokens", partial(api.count, messages.translate))
    add("POST", "/v1/responses/input_tokens", partial(api.count, responses.translate))
    add("POST", "/tokenize", partial(_compute, partial(llama.tokenize, model)))
    add("POST", "/detokenize", partial(_compute, partial(llama.detokenize, model)))
    add("GET", "/v1/models /models", partial(_constant, openai.model_list(served, model.info)))
    add("GET", "/v1/models/{name:path}", api.model)
    add(
        "GET",
        "/props",
        partial(_constant, llama.properties(model, served, dispatcher.chat_template)),
    )
    add("GET", "/health /v1/health", partial(_constant, {"status": "ok"}))
    add("GET", "/metrics", api.metrics)
    return Starlette(
        routes=routes,
        middleware=guards.middleware(dispatcher.settings, loopback),
        exception_handlers={HTTPException: _no_route},
    )


class _Api:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.served = Served(dispatcher.settings.names, dispatcher.model.n_ctx)

    async def guarded(
        self, handle: Callable[[Request], Awaitable[Response]], request: Request
    ) -> Response:
        try:
            return await handle(request)
        except Exception as exception:
            error = as_api_error(exception)
        if request.method == "POST":  # whose paths are fixed, unlike a model's
            self._count_refusal(request, error)
        return error_response(request.scope, error)

    async def reply(self, translate: Translate, request: Request) -> Response:
        dispatcher = self._dispatcher
        dispatcher.worker.check_room(1)
        body = await bodies.read(request)

        def prepare() -> tuple[Job, Answer]:
            dispatcher.worker.check_room(
                1
            )  # again: a crowd may have passed the first check together
            task, answer = translate(bodies.parse(body), self.served)
            return Job(dispatcher.prepare(task), task.stream), answer

        job, answer = await asyncio.to_thread(prepare)
        dispatcher.worker.submit(job)
        return JobResponse(dispatcher, job, answer)

    async def count(self, translate: Translate, request: Request) -> Response:
        def count(body: Json) -> Json:
            return {"input_tokens": self._dispatcher.count_tokens(translate(body, self.served)[0])}

        return await _compute(count, request)

    async def model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self.served.names:
            raise ApiError(f"There is no model {name}: see /v1/models.", 404, "model")
        return json_response(openai.model_card(name, self.served, self._dispatcher.model.info))

    async def metrics(self, _request: Request) -> Response:
        return Response(self._dispatcher.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _count_refusal(self, request: Request, error: ApiError) -> None:
        # Not the message, which may quote the prompt.
        self._dispatcher.metrics.count_request(request.scope["path"], error.status)
        _log.info("%s %d", request.scope["path"], error.status)


async def _compute(function: Callable[[Json], Json], request: Request) -> Response:
    body = await bodies.read(request)
    return await asyncio.to_thread(lambda: json_response(function(bodies.parse(body))))


async def _constant(body: Json, _request: Request) -> Response:
    return json_response(body)


async def _no_route(request: Request, exception: Exception) -> Response:
    assert isinstance(exception, HTTPException)
    message = f"{request.method} {request.scope['path']} is not one of this server's endpoints."
    response = error_response(request.scope, ApiError(message, exception.status_code))
    response.headers.update(exception.headers or {})
    return response
