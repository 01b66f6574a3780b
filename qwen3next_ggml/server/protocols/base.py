"""What a protocol is given and must give, and the fields that all of them share."""

import abc
import base64
import binascii
import itertools
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic

from ..._engine.events import ContentText, Event, Piece, ReasoningText, TokenLogprobs
from ..._engine.reply import Reply, Timings
from ..errors import ApiError, unsupported

Json = dict[str, Any]
Count = Annotated[int, pydantic.Field(ge=0)]
AnyFields = TypeVar("AnyFields", bound="Fields")

_SEAL = "qwen3next:"


@dataclass(frozen=True)
class Served:
    names: Sequence[str]
    n_ctx: int
    since: int = field(default_factory=lambda: int(time.time()))


@dataclass
class Task:
    """A request in the library's terms: prompts to continue, or else one conversation."""

    prompts: Sequence[str | list[int]] = ()
    options: Json = field(default_factory=dict)
    messages: list[Json] | None = None
    effort: str | None = None
    n: int = 1
    stream: bool = False


class Answer(abc.ABC):
    """One request's answer. Its methods yield a stream's frames, each used before the next is made.

    They are called for a request that does not stream too, and `whole` after them.
    """

    names_events: ClassVar[bool]  # whether each frame follows an `event:` line with its type
    terminator: ClassVar[bytes] = b""

    @abc.abstractmethod
    def begin(self, timings: Timings) -> Iterator[Json]: ...

    @abc.abstractmethod
    def add(self, index: int, events: Sequence[Event]) -> Iterator[Json]: ...

    @abc.abstractmethod
    def finish(self, index: int, reply: Reply) -> Iterator[Json]: ...

    def end(self, replies: Sequence[Reply]) -> Iterator[Json]:
        """Follows the last reply's `finish`."""
        return iter(())

    @abc.abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """An event that says nothing. Agents' idle timers take no notice of a comment."""

    @abc.abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...

    @abc.abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...


class Fields(pydantic.BaseModel):
    """Part of a request. Unknown fields are ignored, and a null one counts as absent."""

    model_config = pydantic.ConfigDict(strict=True)

    # The known fields that cannot be honoured, each with the values that ask for nothing.
    refused: ClassVar[Mapping[str, Sequence[object]]] = {}

    @classmethod
    def of(cls: type[AnyFields], body: Json) -> AnyFields:
        for name, harmless in cls.refused.items():
            if body.get(name) is not None and body[name] not in harmless:
                raise unsupported(name)
        try:
            return cls.model_validate(body)
        except pydantic.ValidationError as error:
            # Of a union's failures, the deepest is the one that was meant.
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            path = ".".join(str(part) for part in fault["loc"] if not _names_a_type(part))
            raise ApiError(f"{path}: {fault['msg']}.", param=path) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        return present(value) if isinstance(value, dict) else value


class Sampling(Fields):
    """The APIs' own sampling fields and llama-server's, all taken by every endpoint."""

    refused: ClassVar[Mapping[str, Sequence[object]]] = {
        "mirostat": [0],
        "typical_p": [1],
        "dry_multiplier": [0],
        "xtc_probability": [0],
        "dynatemp_range": [0],
        "top_n_sigma": [-1, 0],
        "lora": [[]],
        "chat_template": [],
    }

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int | None = None
    seed: int = -1
    ignore_eos: bool | None = None
    chat_template_kwargs: Json | None = None

    def sampling(self) -> Json:
        names = Sampling.model_fields.keys() - {"stream", "chat_template_kwargs"}
        options = {name: getattr(self, name) for name in names}
        return options | {"seed": None if self.seed == -1 else self.seed}


def present(options: Mapping[str, Any]) -> Json:
    return {name: value for name, value in options.items() if value is not None}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": present(function | {"strict": strict or None})}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def call_of(call_id: str | None, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def coalesced(events: Sequence[Event]) -> Iterator[Event]:
    """A chat's events, with each run of reasoning or of content as one."""
    parsed = (event for event in events if not isinstance(event, Piece))
    for kind, run in itertools.groupby(parsed, type):
        if kind is ContentText or kind is ReasoningText:
            yield kind("".join(event.text for event in run))  # type: ignore[union-attr]
        else:
            yield from run


def logprobs_of(events: Sequence[Event]) -> list[TokenLogprobs]:
    return [event for event in events if isinstance(event, TokenLogprobs)]


def seal(reasoning: str) -> str:
    """Reasoning for a field that clients send back unread. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty if another server made it."""
    try:
        return base64.b64decode(sealed[len(_SEAL) :]).decode() if sealed.startswith(_SEAL) else ""
    except (binascii.Error, ValueError):
        return ""


def _names_a_type(part: int | str) -> bool:
    """pydantic puts the member of a union in an error's path."""
    return isinstance(part, str) and (
        "[" in part or part[:1].isupper() or part in ("str", "int", "float", "bool")
    )
