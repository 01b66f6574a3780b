"""Tools, and calls of them as a model writes them."""

import json


def tool(name, required=(), strict=None, **properties):
    """A property's schema may be the name of a type."""
    schemas = {key: {"type": s} if isinstance(s, str) else s for key, s in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return with_schema(name, parameters, strict)


def with_schema(name, parameters, strict=None):
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}


def xml(name, **texts):
    values = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def as_json(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


SAVE = tool("save", ["path", "body"], path="string", body="string")
SHOW = tool("show", ["path"], path="string", count="integer")
CLOCK = tool("clock")
TOOLS = [SAVE, SHOW, CLOCK]
