"""Jinja, set up so that a chat template renders as it does in transformers."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from .._base.printable import printable
from .messages import Message

_LONGEST_REASON = 500


class RefusalError(ValueError):
    """A template raised an error, or failed, on what it was given."""


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Nothing here bounds its time or memory: see `limits`."""
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    compiled = _compile(template)
    try:
        return compiled.render({**defaults, **variables, "messages": messages})
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise RefusalError(printable(str(error)[:_LONGEST_REASON])) from None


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
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
        raise ValueError(
            f"the chat template is not valid Jinja: {printable(str(error)).rstrip('.')}. "
            "Give another with chat_template (--chat-template-file)."
        ) from None


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
