"""Turns a request's constraints into one grammar for llguidance."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from . import call_grammar
from .schemas import json_rule
from .tools import Schema, Tool

# Enough for indented JSON. Without a bound, a model denied its first choice may pad for ever.
_FREE_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_BAD_INPUT = (ValueError, TypeError, RecursionError, OverflowError)
_STACK_BYTES = 1 << 20  # what fits here also fits the threads that will use the grammar


def build(request: str) -> str:
    """The grammar for `_source`'s arguments, which `request` holds as JSON.

    Only for a child process: llguidance can overflow its stack, or compute for hours.
    """
    threading.stack_size(_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_source, **json.loads(request)).result()
    finally:
        threading.stack_size(0)


def _source(
    tools: list[tuple[str, Schema, bool]],
    schema: object,
    gbnf: str | None,
    xml: bool,
    single_call: bool,
    may_lack_opener: bool,
    after_reasoning: bool,
) -> str:
    """A reply is calls of `tools`, or else what `schema` or `gbnf` describes."""
    rules, forms, others = [], [], []
    if tools:
        names = [f"tool{index}" for index in range(len(tools))]
        opener, more = r'"<tool_call>\n"', r' ("\n<tool_call>\n" call)*'
        rules = [
            f"calls: {opener}{'?' * may_lack_opener} call{'' if single_call else more}",
            rf'call: ({" | ".join(names)}) "\n</tool_call>"',
            *(_tool_rules(name, Tool(*tool), xml) for name, tool in zip(names, tools, strict=True)),
            call_grammar.SHARED_RULES,
        ]
        forms.append("calls")
    if gbnf or schema is not None:
        others.append({"name": "answer", "lark_grammar": _answer(schema, gbnf)})
        forms.append("@answer")
    gap = r"/\n{1,2}/? " if after_reasoning else ""
    main = "\n".join([f"start: {gap}({' | '.join(forms)})", *rules])
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})


def _answer(schema: object, gbnf: str | None) -> str:
    if gbnf:
        return _or_refuse("The grammar", lambda: _validate(_from_gbnf(gbnf)))
    return _or_refuse("The schema of response_format", lambda: _validate(_json_grammar(schema)))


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
    lines = (line for line in message.splitlines() if not re.match(r"\s*((\d+ )?\||\^+$)", line))
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))[:300]


def _or_refuse(subject: str, build: Callable[[], str]) -> str:
    try:
        return build()
    except _BAD_INPUT as error:
        raise ValueError(f"{subject} cannot be enforced: {error}") from None
