"""From a translated request to its generations, within the limits and with the defaults."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from .._engine.generation import Generation
from .._text.messages import Message
from .._text.prompts import Prompt
from ..errors import ContextFullError
from ..model import Model
from . import settings as limits
from .errors import ApiError
from .metrics import Metrics
from .protocols.base import Json, Task, present
from .settings import Settings
from .thinking import Thinking
from .worker import Job, Worker

_log = logging.getLogger("qwen3next_ggml.server")

_CONSTRAINTS = ("response_format", "grammar")
_TEMPLATE_DEFAULTS = ("enable_thinking", "template_args", "chat_template", "reasoning_budget")


class Dispatcher:
    def __init__(self, model: Model, settings: Settings) -> None:
        """Raises if a default in `settings` is wrong, which would fail every request."""
        self.model = model
        self.settings = settings
        self.worker = Worker(model, settings.max_queue)
        self.metrics = Metrics(self.worker.usage)
        self._chat_defaults = dict(settings.options)
        self._text_defaults = _without(self._chat_defaults, _TEMPLATE_DEFAULTS)
        self.chat_template: str = self._chat_defaults.get("chat_template", model.chat_template)
        self._thinking = Thinking(model, self._chat_defaults)
        self.count_tokens(Task([[0]]))
        if model.info.has_tokenizer and self.chat_template:
            self.count_tokens(Task(messages=[{"role": "user", "content": "Hi"}]))

    def prepare(self, task: Task) -> list[Generation]:
        """`n` generations for each prompt. This renders and tokenises, so it wants a thread."""
        _check_limits(task)
        prompts, options = self._inputs(task)
        seed = options.pop("seed", None)
        seeds = [None if seed is None else (seed + i) % 2**32 for i in range(task.n)]
        return [self.model.prepare(p, seed=seed, **options) for p in prompts for seed in seeds]

    def count_tokens(self, task: Task) -> int:
        """Of the prompt, even if it does not fit."""
        task.options["max_tokens"] = 0
        try:
            return len(self.prepare(task)[0].prompt)
        except ContextFullError as error:
            return error.n_tokens

    def retire(self, job: Job, path: str, status: int) -> None:
        self.worker.cancel(job)
        self.metrics.count_request(path, status)
        for generation in job.generations:
            timings = generation.reply().timings
            self.metrics.count_tokens(timings)
            _log.info(
                "%s %d: %d tokens in (%d cached) in %.2f s, %d out at %.1f tokens/s",
                path,
                status,
                timings.prompt_tokens,
                timings.cached_tokens,
                timings.prompt_seconds,
                timings.generated_tokens,
                timings.tokens_per_second,
            )

    def _inputs(self, task: Task) -> tuple[Sequence[Prompt], Json]:
        asked = present(task.options)
        if most := self.settings.options.get("max_tokens"):
            asked["max_tokens"] = min(asked.get("max_tokens", most), most)
        defaults = self._text_defaults if task.messages is None else self._chat_defaults
        if asked.keys() & _CONSTRAINTS:
            defaults = _without(defaults, _CONSTRAINTS)
        if task.messages is None:
            return task.prompts, defaults | asked
        messages, prefill = _final_turn(task.messages)
        options = {"continue_final_message": prefill and self.settings.prefill} | defaults | asked
        return [messages], options | self._thinking.options(asked, task.effort)


def _final_turn(messages: Sequence[Message]) -> tuple[Sequence[Message], bool]:
    """The messages without an empty one of the assistant's at the end, and whether to continue."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or last.get("tool_calls"):
        return messages, False
    content = last.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", part) if isinstance(part, Mapping) else part for part in parts)
    if any(texts) or last.get("reasoning_content") or last.get("reasoning"):
        return messages, True
    return messages[:-1], False


def _without(options: Json, names: Sequence[str]) -> Json:
    return {name: value for name, value in options.items() if name not in names}


def _check_limits(task: Task) -> None:
    options = task.options
    tools, stops = options.get("tools") or (), options.get("stop") or ()
    counts: list[tuple[str, int, int]] = [
        ("replies", max(len(task.prompts), 1) * task.n, limits.MAX_CHOICES),
        ("tools", len(tools), limits.MAX_TOOLS),
        ("stop strings", len(stops), limits.MAX_STOPS),
        ("characters in a stop string", max(map(len, stops), default=0), limits.MAX_STOP_LENGTH),
    ]
    schemas: list[Any] = [options.get("response_format"), options.get("grammar"), *tools]
    largest = max(len(json.dumps(schema)) for schema in schemas)
    counts.append(("bytes in one schema, grammar or tool", largest, limits.MAX_SCHEMA_BYTES))
    for what, count, limit in counts:
        if count > limit:
            raise ApiError(f"The request has {count} {what}, and the limit is {limit}.")
