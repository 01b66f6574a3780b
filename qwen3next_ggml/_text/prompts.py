"""Text, token ids or messages to the tokens of a prompt."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import ModelFileError
from . import conversation, limits
from .control_tokens import ControlTokens
from .messages import Message, is_message, normalise, plain
from .tokenizer import Tokenizer, token_ids
from .vocabulary import Vocabulary

Prompt = str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Message]


class TemplateOptions(TypedDict, total=False):
    """How messages become a prompt. None is the same as leaving an option out."""

    system: str | None
    tools: Sequence[Mapping[str, Any]] | None
    enable_thinking: bool | None
    template_args: Mapping[str, Any] | None
    chat_template: str | None
    continue_final_message: bool | None


class Prompter:
    def __init__(self, model: _native.Model) -> None:
        self.model = model
        self.tokenizer = Tokenizer(model)
        self.vocabulary = Vocabulary(model)

    def tokens(self, prompt: Prompt, options: TemplateOptions) -> list[int]:
        self.tokenizer.require_open()
        info = self.model.info
        if is_chat(prompt):
            self.tokenizer.require()
            text = self._render(prompt, options, self._control_tokens.guard)
            tokens = self._control_tokens.tokenize(text)
        elif given := [name for name in TemplateOptions.__annotations__ if _has(options, name)]:
            raise ValueError(f"{given[0]} needs a list of messages, but the prompt is not one")
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, special=True)
            if tokens and info.add_bos and info.bos_token not in (-1, tokens[0]):
                tokens.insert(0, info.bos_token)
        else:
            tokens = token_ids(cast("Iterable[int]", prompt), info.n_vocab)
        if not tokens:
            raise ValueError("the prompt is empty")
        return tokens

    def render(self, messages: Sequence[Message], options: TemplateOptions) -> str:
        return self._render(messages, options, guard=lambda value: value)

    def template(self, options: TemplateOptions) -> str:
        """Its source, which is empty if there is none."""
        return options.get("chat_template") or self.model.metadata("tokenizer.chat_template") or ""

    def _render(self, given: object, options: TemplateOptions, guard: Callable[[Any], Any]) -> str:
        _check_types(options)
        messages, system = normalise(given), options.get("system")
        if system is not None and messages[0]["role"] == "system":
            raise ValueError("system is given, but the messages already start with one")
        if not (template := self.template(options)):
            raise ModelFileError(
                "This model's file has no chat template. "
                "Give one with chat_template (--chat-template-file)."
            )
        return limits.run(
            conversation.render,
            template,
            guard(system),
            guard(messages),
            self._special_names | guard(_variables(options)),
            bool(options.get("continue_final_message")),
        )

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        encode = functools.partial(self.tokenizer.encode, special=False)
        return ControlTokens(self.tokenizer.control_tokens(), encode)

    @functools.cached_property
    def _special_names(self) -> dict[str, str]:
        tokens = {"bos_token": self.model.info.bos_token, "eos_token": self.model.info.eos_token}
        spell = functools.partial(self.tokenizer.decode, special=True)
        return {name: spell([token]) for name, token in tokens.items() if token >= 0}


def is_chat(prompt: object) -> bool:
    if isinstance(prompt, Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(
            "a prompt must be a string, a list of token ids or a list of messages, "
            f"not {type(prompt).__name__}"
        )
    return isinstance(prompt, Sequence) and len(prompt) > 0 and is_message(prompt[0])


def _has(options: TemplateOptions, name: str) -> bool:
    value = options.get(name)
    return bool(value) if name == "continue_final_message" else value is not None


def _variables(options: TemplateOptions) -> dict[str, Any]:
    given = dict(options.get("template_args") or {})
    given |= {n: options.get(n) for n in ("tools", "enable_thinking") if _has(options, n)}
    variables = {}
    for name, value in given.items():
        try:
            variables[name] = plain(value)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    for index, tool in enumerate(variables.get("tools") or ()):
        if not isinstance(tool, dict):
            raise TypeError(f"tool {index} must be a JSON schema, not {type(tool).__name__}")
    return variables


def _check_types(options: TemplateOptions) -> None:
    """Templates would ignore most of these mistakes."""
    expected: dict[str, tuple[type | tuple[type, ...], str]] = {
        "system": (str, "a string"),
        "tools": ((list, tuple), "a list of JSON schemas"),
        "enable_thinking": (bool, "True or False"),
        "template_args": (Mapping, "a dict"),
        "chat_template": (str, "a string"),
        "continue_final_message": (bool, "True or False"),
    }
    for name, (kind, words) in expected.items():
        if _has(options, name) and not isinstance(options.get(name), kind):
            raise TypeError(f"{name} must be {words}, not {type(options.get(name)).__name__}")
