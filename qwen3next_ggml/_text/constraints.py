"""The options that say what a reply must look like."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from .._base import checks
from .._base.isolated import CrashError
from . import grammars, limits
from .tools import Tool


class ConstraintOptions(TypedDict, total=False):
    """What a reply must look like. None is the same as leaving an option out."""

    response_format: Mapping[str, Any] | None
    grammar: str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_budget: int | None


@dataclass(frozen=True)
class Grammar:
    source: str
    awaits_call: bool  # any text may come first, and it applies from the first call on


class Constraints:
    """A request's checked options."""

    def __init__(self, options: ConstraintOptions, offered: Mapping[str, Tool]) -> None:
        self.tools, self._must_call = _choose_tools(options.get("tool_choice"), offered)
        parallel = options.get("parallel_tool_calls")
        if not isinstance(parallel, bool | None):
            raise TypeError(f"parallel_tool_calls must be True or False, not {parallel!r}")
        self.single_call = parallel is False
        budget = options.get("reasoning_budget")
        budget = -1 if budget is None else checks.integer("reasoning_budget", budget, -1)
        self.reasoning_budget = None if budget < 0 else budget

        self._schema = _response_schema(options.get("response_format"))
        self._gbnf = options.get("grammar")
        if not isinstance(self._gbnf, str | None):
            raise TypeError(f"grammar must be a string of GBNF, not {type(self._gbnf).__name__}")
        if self._gbnf and self._schema is not None:
            raise ValueError("grammar and response_format cannot both be given")
        has_answer = bool(self._gbnf) or self._schema is not None
        self.fixes_content = has_answer and not self._must_call
        is_strict = any(tool.strict for tool in self.tools.values())
        self.has_grammar = has_answer or self._must_call or is_strict

    def grammar(self, *, xml: bool, after_reasoning: bool) -> Grammar:
        """`xml` chooses the dialect of calls. What cannot be enforced raises ValueError."""
        awaits_call = not self._must_call and not self.fixes_content
        request = {
            "tools": [(tool.name, tool.parameters, tool.strict) for tool in self.tools.values()],
            "schema": self._schema if self.fixes_content else None,
            "gbnf": self._gbnf if self.fixes_content else None,
            "xml": xml,
            "single_call": self.single_call,
            "may_lack_opener": xml and awaits_call,
            "after_reasoning": after_reasoning and not awaits_call,
        }
        try:
            return Grammar(_build(json.dumps(request)), awaits_call)
        except limits.LimitError as error:
            reason = f"compiling it {error.excess}"
        except (CrashError, RecursionError):
            reason = "it is too large, or its rules or references nest too deeply"
        subject = "grammar" if self._gbnf else "schema"
        raise ValueError(f"The {subject} cannot be enforced: {reason}.")


@functools.lru_cache(16)  # an agent sends the same tools every time
def _build(request: str) -> str:
    return limits.run(grammars.build, request)


def _choose_tools(choice: object, offered: Mapping[str, Tool]) -> tuple[Mapping[str, Tool], bool]:
    """Those that may be called, and whether one must be."""
    if choice is None or choice in ("auto", "none"):
        return {} if choice == "none" else offered, False
    if choice == "required":
        if not offered:
            raise ValueError('tool_choice is "required", but there are no tools')
        return offered, True
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise TypeError(
            f'tool_choice must be "auto", "none", "required" or a tool\'s name, not {choice!r}'
        )
    if name not in offered:
        raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return {name: offered[name]}, True


def _response_schema(response_format: object) -> object:
    if response_format is None:
        return None
    if not isinstance(response_format, Mapping):
        raise TypeError(f"response_format must be a dict, not {type(response_format).__name__}")
    kinds = ("text", "json_object", "json_schema")
    kind = checks.choice("response_format's type", response_format.get("type"), kinds)
    if kind == "text":
        return None
    holder = response_format.get("json_schema", response_format)
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if schema is None and kind == "json_object":
        return {"type": "object"}
    if not isinstance(schema, Mapping | bool):
        raise ValueError('response_format needs a schema, as {"json_schema": {"schema": {...}}}')
    return schema
