"""What OpenAI's APIs share: errors, the list of models, and the two kinds of completion's parts."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import pydantic

from ..._engine.events import Logprob, TokenLogprobs
from ..._engine.reply import Reply, Timings
from ..._native import ModelInfo
from ..errors import ApiError, PromptTooLongError
from .base import Answer, Fields, Json, Sampling, Served, new_id, schema_format

_IMPOSSIBLE = -9999.0  # the log-probability that OpenAI writes for minus infinity
_ERRORS = {
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", "forbidden"),
    404: ("not_found_error", "not_found"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    500: ("server_error", "server_error"),
    503: ("server_error", "server_error"),
}


def error_body(error: ApiError) -> Json:
    kind, code = _ERRORS.get(error.status, ("invalid_request_error", None))
    body: Json = {"message": str(error), "type": kind, "param": error.param, "code": code}
    if isinstance(error, PromptTooLongError):
        body |= {
            "message": f"This model's maximum context length is {error.n_ctx} tokens. However, "
            f"your messages resulted in {error.n_tokens} tokens. Shorten them, or raise -c.",
            "code": "context_length_exceeded",
            "n_prompt_tokens": error.n_tokens,
            "n_ctx": error.n_ctx,
        }
    return {"error": body}


def model_list(served: Served, info: ModelInfo) -> Json:
    cards = [model_card(name, served, info) for name in served.names]
    return {"object": "list", "data": cards, "has_more": False}


def model_card(name: str, served: Served, info: ModelInfo) -> Json:
    """With the fields where Anthropic's clients, llama-server's and vLLM's look."""
    sizes = {size: getattr(info, size) for size in ("n_vocab", "n_ctx_train", "n_embd", "n_params")}
    return {
        "id": name,
        "object": "model",
        "created": served.since,
        "owned_by": "qwen3next-ggml",
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(served.since)),
        "meta": sizes | {"n_ctx": served.n_ctx, "size": info.weight_bytes},
        "max_model_len": served.n_ctx,
    }


def token_logprobs(entry: TokenLogprobs) -> Json:
    return _logprob(entry) | {"top_logprobs": [_logprob(other) for other in entry.top]}


def _logprob(entry: Logprob) -> Json:
    return {"token": spelling(entry), "logprob": finite(entry.logprob), "bytes": list(entry.data)}


def spelling(entry: Logprob) -> str:
    return entry.data.decode(errors="backslashreplace")


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


class _StreamOptions(Fields):
    include_usage: bool = False


class CompletionFields(Sampling):
    max_tokens: Annotated[int, pydantic.Field(ge=-1)] = pydantic.Field(
        -1,
        validation_alias=pydantic.AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
    )
    n: Annotated[int, pydantic.Field(ge=1)] = 1
    stop: str | list[str] = []
    stream_options: _StreamOptions = _StreamOptions()
    logit_bias: dict[str, float | bool] | list[list[Any]] = {}
    response_format: Json | None = None
    json_schema: Json | None = None
    grammar: str | None = None

    def options(self) -> Json:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return self.sampling() | {
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "stop": [stop for stop in stops if stop] or None,
            "logit_bias": self._biases() or None,
            "response_format": self._format(),
            "grammar": self.grammar or None,
        }

    def _format(self) -> Json | None:
        """llama-server also takes a schema beside the format's type, or as a field of its own."""
        schema = self.json_schema
        if self.response_format and isinstance(self.response_format.get("schema"), dict):
            schema = self.response_format["schema"]
        return self.response_format if schema is None else schema_format(schema)

    def _biases(self) -> dict[int, float]:
        """llama-server also takes a list of pairs, and false for a ban."""
        pairs = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
        try:
            return {int(token): -math.inf if bias is False else bias for token, bias in pairs}
        except (TypeError, ValueError):
            raise ApiError(
                "logit_bias must map token ids to numbers.", param="logit_bias"
            ) from None


class Completion(Answer):
    """The envelope around the choices of a chat's or a text's completion."""

    names_events = False
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, request: CompletionFields, served: Served) -> None:
        self._n = request.n
        self._include_usage = request.stream_options.include_usage
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": served.names[0],
        }

    def end(self, replies: Sequence[Reply]) -> Iterator[Json]:
        if self._include_usage:
            yield self._envelope | {"choices": []} | self._totals(replies)

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _chunk(self, choice: Json) -> Json:
        return self._envelope | {"choices": [choice]}

    def _last_chunk(self, choice: Json, reply: Reply) -> Json:
        return self._chunk(choice) | {"timings": _timings(reply.timings)}

    def _whole(self, choices: list[Json], replies: Sequence[Reply]) -> Json:
        whole = {"object": self.whole_object, "choices": choices}
        return self._envelope | whole | self._totals(replies)

    def _totals(self, replies: Sequence[Reply]) -> Json:
        prompts = [reply.timings for reply in replies[:: self._n]]
        n_prompt = sum(timings.prompt_tokens for timings in prompts)
        n_reply = sum(reply.timings.generated_tokens for reply in replies)
        usage = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_reply,
            "total_tokens": n_prompt + n_reply,
            "prompt_tokens_details": {"cached_tokens": sum(t.cached_tokens for t in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.timings.reasoning_tokens for reply in replies)
            },
        }
        return {"usage": usage, "timings": _timings(replies[0].timings)}


def _timings(timings: Timings) -> Json:
    """llama-server's addition, which front ends show."""
    return {
        "cache_n": timings.cached_tokens,
        "prompt_n": timings.evaluated_tokens,
        "prompt_ms": 1000 * timings.prompt_seconds,
        "prompt_per_second": timings.prompt_tokens_per_second,
        "predicted_n": timings.generated_tokens,
        "predicted_ms": 1000 * timings.decode_seconds,
        "predicted_per_second": timings.tokens_per_second,
        "draft_n": timings.drafted_tokens,
        "draft_n_accepted": timings.accepted_tokens,
    }
