"""Reads tool calls, in both of Qwen's dialects, from the complete text that holds them.

    <tool_call>                 <tool_call>
    <function=show>             {"name": "show", "arguments": {"path": "a.txt"}}
    <parameter=path>            </tool_call>
    a.txt
    </parameter>
    </function>
    </tool_call>

The XML dialect escapes nothing, so only what follows a tag tells whether it is part of a value.
"""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .tools import Tool

NAME = r"[^<>\n]{1,256}"
WRAPPED = r"<tool_call>\s*(?:<function=|\{)"
_OPENER = re.compile(rf"{WRAPPED}|<function=(?P<bare>{NAME})>\s*(?:<parameter=|</function>)")
_FUNCTION = re.compile(rf"(?:<tool_call>\s*)?<function=({NAME})>\s*")
_NO_PARAMETERS = re.compile(r"</function>(?:\s*</tool_call>)?|</tool_call>")
_BORDER = re.compile(
    rf"(?P<inner><function={NAME}>\s*(?=<parameter=|</function>\s*</tool_call>))"
    r"|(?=</(?:parameter|function)>)"
    r"(?P<parameter></parameter>)?(?P<function>\s*</function>)?(?P<call>\s*</tool_call>)?"
)
_PARAMETER_TAG = re.compile(rf"<parameter=({NAME})>|</parameter>\s*")
_EXACT_PARAMETER = re.compile(rf"<parameter=({NAME})>\n(.*?)\n</parameter>\n", re.DOTALL)
_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`id` is random, and takes no part in comparisons."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


def find_opener(text: str, tools: Mapping[str, Tool], start: int = 0) -> re.Match[str] | None:
    """Without <tool_call>, only the name of a tool on offer opens a call."""
    matches = _OPENER.finditer(text, start)
    return next((m for m in matches if m["bare"] is None or m["bare"] in tools), None)


@dataclass(frozen=True)
class CallReader:
    text: str
    tools: Mapping[str, Tool]
    cut_off: bool  # the model had more to say, so a missing tag may have been on its way
    exact: bool = False  # a grammar wrote it, so no tag is missing and no value holds its own end

    def parts(self) -> Iterator[str | ToolCall]:
        """The calls, and the text around them. A call that is not whole stays text."""
        done = position = 0
        while opener := find_opener(self.text, self.tools, position):
            read = self._json_call if opener[0].endswith("{") else self._xml_call
            call, position = read(opener)
            if call:
                yield self.text[done : opener.start()]
                yield call
                done = position
        yield self.text[done:]

    def _json_call(self, opener: re.Match[str]) -> tuple[ToolCall | None, int]:
        """The call, if there is one, and where to look for the next."""
        try:
            body, end = _JSON.raw_decode(self.text, opener.end() - 1)
            name, arguments = body.get("name"), body.get("arguments", body.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = _JSON.decode(arguments)
            json.dumps(arguments, allow_nan=False)
        except (ValueError, RecursionError):
            line = self.text.find("\n<tool_call>", opener.end())
            return None, len(self.text) if line < 0 else line
        if not isinstance(name, str) or not name or not isinstance(arguments, dict):
            return None, end
        if self.text.startswith("</tool_call>", after := self._after_space(end)):
            end = after + len("</tool_call>")
        return _new_call(name, arguments), end

    def _xml_call(self, opener: re.Match[str]) -> tuple[ToolCall | None, int]:
        if not (head := _FUNCTION.match(self.text, opener.start())):
            return None, opener.end()
        name, start = head[1].strip(), head.end()
        tool = self.tools.get(name) or Tool(name, {})
        if self.exact and not head[0].endswith(">\n"):
            return None, start
        texts: dict[str, str] = {}
        while self.exact and (parameter := _EXACT_PARAMETER.match(self.text, start)):
            texts[parameter[1]], start = parameter[2], parameter.end()
        if closers := _NO_PARAMETERS.match(self.text, start):
            if not closers[0].endswith("</tool_call>") and not self._nothing_but_calls(closers):
                return None, closers.end()
        elif self.exact:
            return None, len(self.text)
        elif not self.text.startswith("<parameter=", start):
            return None, start
        elif closers := self._closers(start, is_bare=opener["bare"] is not None):
            if not self._ends_a_call(closers):
                return None, closers.end()
            end = closers.end("parameter") if closers["parameter"] else closers.start()
            texts = _parameters(self.text[start:end], tool)
        else:
            return None, len(self.text)
        return _new_call(name, tool.arguments(texts)), closers.end()

    def _closers(self, start: int, is_bare: bool) -> re.Match[str] | None:
        """The closing tags of the call whose parameters begin at `start`."""
        depth, found, fallback = 0, None, None
        for border in _BORDER.finditer(self.text, start):
            if border["inner"]:
                if found:
                    break
                depth += 1  # a value quotes a call
            elif not self._is_run_of_closers(border):
                continue
            elif depth:
                depth -= 1
                if not self.cut_off and self._nothing_but_calls(border):
                    fallback = fallback or border  # in case the quotation had no end of its own
            elif found:
                if border["parameter"] and self._ends_a_call(border):
                    found = border  # it closes nothing else, so the earlier ones were quoted
            elif is_bare or self._ends_a_call(border):
                found = border
        return found or fallback

    def _is_run_of_closers(self, border: re.Match[str]) -> bool:
        count = sum(tag is not None for tag in border.group("parameter", "function", "call"))
        return count > 1 or self._call_follows(border)

    def _ends_a_call(self, closers: re.Match[str]) -> bool:
        return closers["call"] is not None or self._nothing_but_calls(closers)

    def _nothing_but_calls(self, closers: re.Match[str]) -> bool:
        is_last = self._after_space(closers.end()) == len(self.text)
        return not self.cut_off if is_last else self._call_follows(closers)

    def _call_follows(self, closers: re.Match[str]) -> bool:
        return _OPENER.match(self.text, self._after_space(closers.end())) is not None

    def _after_space(self, position: int) -> int:
        space = _SPACE.match(self.text, position)
        return space.end() if space else position


def _new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)


def _parameters(body: str, tool: Tool) -> dict[str, str]:
    """Cuts a call's body at the opening tags that are not part of a value."""
    tags = list(_PARAMETER_TAG.finditer(body))
    closer_of: dict[int, int] = {}
    unclosed = []
    for index, tag in enumerate(tags):
        if tag[1]:
            unclosed.append(index)
        elif unclosed:
            closer_of[unclosed.pop()] = index
    after_closer = {tag.end() for tag in tags if not tag[1]}
    properly_opened = {tag[1] for tag in tags if tag.start() in after_closer}

    def value(index: int, end: int) -> str:
        text = body[tags[index].end() : end]
        if end in after_closer:
            text = text.rstrip().removesuffix("</parameter>")
        return text.removeprefix("\n").removesuffix("\n")

    if not tags or not tags[0][1]:
        return {}
    texts: dict[str, str] = {}
    current = 0
    for index, tag in enumerate(tags):
        if not (name := tag[1]) or index <= closer_of.get(current, current):
            continue
        is_declared = name in tool.properties or not tool.properties
        if tag.start() in after_closer:
            begins = is_declared or current in closer_of
        else:  # the last value lacks its closing tag, or quotes this one
            begins = is_declared and body[tag.start() - 1] == "\n" and name not in properly_opened
        so_far = {tags[current][1]: value(current, tag.start())} if begins else {}
        if begins and (earlier := so_far.get(name, texts.get(name))) is not None:
            # A model may repeat a parameter, but a second value for it comes from a quotation.
            begins = index in closer_of and earlier == value(index, tags[closer_of[index]].end())
        if begins:
            texts |= so_far
            current = index
    return texts | {tags[current][1]: value(current, len(body))}
