"""OpenAI's kinds of tool as plain functions, which are all that the models know, and back."""

import json
from collections.abc import Iterator, Sequence

from ..._engine.events import ToolCall
from ..errors import ApiError, unsupported
from .base import Fields, Json, function_tool, named_tool


class Tool(Fields):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}  # of a custom tool's input
    tools: list["Tool"] = []  # of a namespace
    namespace: str | None = None


class ToolChoice(Tool):
    mode: str = "auto"  # among `tools`, if the type is allowed_tools


def qualified(namespace: str | None, name: str) -> str:
    """The name that the model sees."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """A request's tools. Hosted ones, such as web search, are left out: nobody here runs them."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {qualified(tool.namespace, tool.name): tool for tool in _callable(tools)}

    def options(self, choice: str | ToolChoice | None, parallel: bool | None) -> Json:
        names = list(self._tools)
        chosen: str | Json | None
        if not isinstance(choice, ToolChoice):
            chosen = choice
        elif choice.type == "allowed_tools":
            allowed = {qualified(tool.namespace, tool.name) for tool in choice.tools}
            names = [n for n in names if {n, self._tools[n].namespace} & allowed]
            chosen = choice.mode
        elif choice.type in ("function", "custom"):
            chosen = named_tool(qualified(choice.namespace, choice.name))
        else:
            raise unsupported("tool_choice", f"this server runs no {choice.type} tool")
        if not names and chosen in (None, "auto", "none"):
            return {}
        functions = [_function(name, self._tools[name]) for name in names]
        return {"tools": functions, "tool_choice": chosen, "parallel_tool_calls": parallel}

    def find(self, name: str) -> Tool:
        """A model may call a tool that it was not given. The client then tells it so."""
        return self._tools.get(name) or Tool.model_construct(name=name)

    @staticmethod
    def custom_input(call: ToolCall) -> str:
        value = call.arguments.get("input", next(iter(call.arguments.values()), ""))
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _callable(tools: Sequence[Tool], namespace: str | None = None) -> Iterator[Tool]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _callable(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            if not tool.name:
                raise ApiError(f"A {tool.type} tool has no name.", param="tools")
            yield tool.model_copy(update={"namespace": namespace})


def _function(name: str, tool: Tool) -> Json:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    about = "The tool's whole input, as plain text."
    nested = tool.format.get("grammar")  # as Chat Completions has it
    grammar = nested if isinstance(nested, dict) else tool.format
    if definition := grammar.get("definition"):
        about += f" It follows this {grammar.get('syntax')} grammar:\n{definition}"
    text = {"input": {"type": "string", "description": about}}
    schema = {"type": "object", "properties": text, "required": ["input"]}
    return function_tool(name, tool.description, schema, strict=False)
