"""Messages to a prompt, through a chat template that renders as it does in transformers."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from .._base.printable import printable

Message = Mapping[str, Any]

# Stands before each control token's spelling in the caller's text while a template renders it.
# Digits survive any filter (tojson, string, upper), and nobody can guess these.
_GUARD = str(secrets.randbits(96))


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    present = [{key: value for key, value in m.items() if value is not None} for m in messages]
    compiled = _compile(template)
    try:
        return compiled.render({**defaults, **variables, "messages": present})
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(
            f"the chat template refuses these messages: {printable(str(error))}"
        ) from None


def check_messages(messages: object) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    if not messages:
        raise ValueError("messages is empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
        if not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} has no role")
        if message["role"] != "assistant" and message.get("content") is None:
            raise ValueError(f"message {index} has no content")
    return list(messages)


class ControlTokens:
    """Tells the control tokens that a template writes from their spellings in what it was given."""

    def __init__(self, tokens: Mapping[str, int], encode: Callable[[str], list[int]]) -> None:
        """`encode` tokenises text without making control tokens."""
        self._tokens = tokens
        self._encode = encode
        self._spellings = tuple(sorted(tokens, key=len, reverse=True))
        self._beginnings = {word[:n] for word in tokens for n in range(1, len(word))}
        self._initial = re.compile(_any_of(sorted({word[0] for word in tokens})))
        self._unguarded = re.compile(f"(?<!{_GUARD})({_any_of(self._spellings)})")
        self._last_runs: dict[str, list[int]] = {}

    def guard(self, value: Any) -> Any:
        """A copy of `value` whose strings `tokenize` will keep as text."""
        if isinstance(value, str):
            return self._guard_text(value)
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def tokenize(self, rendered: str) -> list[int]:
        # Each turn repeats the conversation, which would take longer to tokenise than to resume.
        known, runs = self._last_runs, {}
        tokens = []
        for index, part in enumerate(self._unguarded.split(rendered)):
            if index % 2:
                tokens.append(self._tokens[part])
            elif part:
                runs[part] = known.get(part) or self._encode(part.replace(_GUARD, ""))
                tokens += runs[part]
        self._last_runs = runs
        return tokens

    def _guard_text(self, text: str) -> str:
        end = len(text.rstrip())

        def guard(initial: re.Match[str]) -> str:
            start = initial.start()
            # A template may join this text to another that completes the spelling.
            cut_short = (
                end - start < len(self._spellings[0]) and text[start:end] in self._beginnings
            )
            spelled = cut_short or text.startswith(self._spellings, start)
            return _GUARD + initial[0] if spelled else initial[0]

        return self._initial.sub(guard, text)


def _any_of(words: Sequence[str]) -> str:
    return "|".join(map(re.escape, words)) or "(?!)"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(template)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise ValueError(
            f"the chat template is not valid Jinja: {printable(str(error)).rstrip('.')}. "
            "Give another with chat_template (--chat-template-file)."
        ) from None


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
