"""Turns a request's constraints into one grammar for llguidance."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from .._base import checks
from . import call_grammar
from .schemas import json_rule
from .tools import Tool

# Enough for indented JSON. Without a bound, a model denied its first choice may pad for ever.
_FREE_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_BAD_INPUT = (ValueError, TypeError, RecursionError, OverflowError)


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
    """A request's checked options. A schema that cannot be enforced raises ValueError."""

    def __init__(self, options: ConstraintOptions, offered: Mapping[str, Tool]) -> None:
        self.tools, self.must_call = _choose_tools(options.get("tool_choice"), offered)
        parallel = options.get("parallel_tool_calls")
        if not isinstance(parallel, bool | None):
            raise TypeError(f"parallel_tool_calls must be True or False, not {parallel!r}")
        self.single_call = parallel is False
        budget = options.get("reasoning_budget")
        budget = -1 if budget is None else checks.integer("reasoning_budget", budget, -1)
        self.reasoning_budget = None if budget < 0 else budget
        self._answer = _answer_grammar(options)
        self.fixes_content = self._answer is not None
        is_strict = any(tool.strict for tool in self.tools.values())
        self.has_grammar = self.fixes_content or self.must_call or is_strict

    def grammar(self, *, xml: bool, after_reasoning: bool) -> Grammar:
        """`xml` chooses the dialect of calls."""
        rules, forms, others = [], [], []
        awaits_call = not self.must_call and not self.fixes_content
        if self.tools:
            rules += self._call_rules(xml, may_lack_opener=xml and awaits_call)
            forms.append("calls")
        if self._answer and not self.must_call:
            others.append({"name": "answer", "lark_grammar": self._answer})
            forms.append("@answer")
        gap = r"/\n{1,2}/? " if after_reasoning and not awaits_call else ""
        main = "\n".join([f"start: {gap}({' | '.join(forms)})", *rules])
        return Grammar(json.dumps({"grammars": [{"lark_grammar": main}, *others]}), awaits_call)

    def _call_rules(self, xml: bool, may_lack_opener: bool) -> list[str]:
        names = [f"tool{index}" for index in range(len(self.tools))]
        opener, more = r'"<tool_call>\n"', r' ("\n<tool_call>\n" call)*'
        return [
            f"calls: {opener}{'?' * may_lack_opener} call{'' if self.single_call else more}",
            rf'call: ({" | ".join(names)}) "\n</tool_call>"',
            *(_tool_rules(*pair, xml) for pair in zip(names, self.tools.values(), strict=True)),
            call_grammar.SHARED_RULES,
        ]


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


def _tool_rules(rule: str, tool: Tool, xml: bool) -> str:
    """A tool that is not strict is held to its schema only where that can be done."""
    define = call_grammar.xml_call if xml else call_grammar.json_call
    subject = f"The schema of the tool {tool.name!r}"

    def checked(enforced: bool) -> str:
        rules = define(rule, tool, enforced)
        _validate(f"start: {rule}\n{rules}\n{call_grammar.SHARED_RULES}")
        return rules

    def enforce() -> str:
        _validate(_json_grammar(tool.parameters))
        return checked(enforced=True)

    is_free_form = not tool.properties and tool.parameters.get("additionalProperties")
    try:
        if tool.strict or not is_free_form:
            return _or_refuse(subject, enforce)
    except ValueError:
        if tool.strict:
            raise
    return _or_refuse(subject, lambda: checked(enforced=False))


def _answer_grammar(options: ConstraintOptions) -> str | None:
    schema, gbnf = _response_schema(options.get("response_format")), options.get("grammar")
    if not isinstance(gbnf, str | None):
        raise TypeError(f"grammar must be a string of GBNF, not {type(gbnf).__name__}")
    if gbnf and schema is not None:
        raise ValueError("grammar and response_format cannot both be given")
    if gbnf:
        return _or_refuse("The grammar", lambda: _validate(_from_gbnf(gbnf)))
    if schema is not None:
        return _or_refuse("The schema of response_format", lambda: _validate(_json_grammar(schema)))
    return None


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


def _json_grammar(schema: object) -> str:
    return f"start: {json_rule(schema, _FREE_LAYOUT)}"


def _from_gbnf(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        lark = gbnf_to_lark(gbnf)
    except Exception as error:  # it raises plain Exceptions
        raise ValueError(str(error)) from None
    # Terminals match greedily, where GBNF has no such rule. As a single terminal, a grammar without
    # recursion means just what it does in GBNF.
    whole = re.sub(r"(?m)^start:", "start: WHOLE__\nWHOLE__:", lark)
    try:
        return _validate(whole)
    except ValueError:
        return lark


def _validate(lark: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    if failed or messages:  # a warning says what it would ignore
        raise ValueError(reason_of(messages[0]))
    return lark


def reason_of(message: str) -> str:
    """llguidance's complaint, without its place in a grammar that the caller never saw."""
    lines = (line for line in message.splitlines() if not re.match(r"\s*(\d+ )?\|", line))
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))[:300]


def _or_refuse(subject: str, build: Callable[[], str]) -> str:
    try:
        return build()
    except _BAD_INPUT as error:
        raise ValueError(f"{subject} cannot be enforced: {error}") from None
