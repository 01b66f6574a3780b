"""Tool calls as rules in llguidance's dialect of Lark. calls.py reads what they let through."""

import json
import re

from .calls import NAME
from .schemas import json_rule, narrowed, string_terminals
from .tools import Branch, Tool, listed_values, takes_any_text, types_of

# The spacing of a template's `tojson`, with which a call that is rendered again hits the cache.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_PARAMETERS = 64  # a rule keeps track of them in one word
_BEYOND_XML = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
_END_VALUE = json.dumps("\n</parameter>\n")

# Within a line of its own, llguidance allows most tokens without trying each: `any_text` takes a
# sixth of the time of RAW, which is for values that must also match something else.
SHARED_RULES = r"""
any_parameter: "<parameter=" /[a-zA-Z0-9_.$-]{1,64}>\n/ any_text
any_text: WHOLE_LINE+ "</parameter>\n"
WHOLE_LINE: /[^\n]*\n/ & ~"</parameter>\n"
RAW: LINE ("\n" LINE)*
LINE: /[^\n]*/ & ~"</parameter>"
"""

# Where a value may be text or something else, text must not look like that other thing.
_LOOKS = {
    "null": r"(?i:null|none)",
    "boolean": r"(?i:true|false)",
    **dict.fromkeys(["integer", "number"], r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


def json_call(rule: str, tool: Tool, enforced: bool) -> str:
    """Defines `rule` as what stands between <tool_call> and </tool_call>, newlines aside."""
    schema = (
        narrowed(tool.parameters, tool.parameters, ["object"]) if enforced else {"type": "object"}
    )
    head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
    return f'{rule}: {json.dumps(head)} {rule}_x "}}"\n{rule}_x: {json_rule(schema, _ONE_LINE)}'


def xml_call(rule: str, tool: Tool, enforced: bool) -> str:
    """As `json_call`. Parameters come in any order, each at most once."""
    head, tail = json.dumps(f"<function={_checked(tool.name)}>\n"), '"</function>"'
    if not enforced:
        return f"{rule}: {head} any_parameter* {tail}"
    parameters = _parameters(tool)
    if not parameters:
        return f"{rule}: {head} {tail}"
    n_required = len(tool.required)
    rules = [
        f"{rule}: {head} {rule}_rest::0x0",
        f"{rule}_rest::_: {tail}" + (f" %if is_ones([0:{n_required}])" if n_required else ""),
    ]
    for bit, (name, schema) in enumerate(parameters.items()):
        opener = json.dumps(f"<parameter={_checked(name)}>\n")
        rules[1] += f"\n  | {opener} {rule}_{bit} {rule}_rest::set_bit({bit}) %if bit_clear({bit})"
        rules += _value(f"{rule}_{bit}", schema, tool)
    return "\n".join(rules)


def _checked(name: str) -> str:
    if not re.fullmatch(NAME, name) or name != name.strip():
        raise ValueError(f"the name {name!r} cannot stand in a tag")
    return name


def _parameters(tool: Tool) -> dict[str, object]:
    """The required ones first."""
    branches = tool.branches(tool.parameters)
    if len(branches) != 1 or sum("properties" in part for part in branches[0]) > 1:
        raise ValueError("anyOf, oneOf and allOf must not part the parameters themselves")
    for part in branches[0]:
        if keyword := next((word for word in _BEYOND_XML if word in part), None):
            raise ValueError(f"{keyword} must not apply to the parameters themselves")
    others = {"allOf": [part.get("additionalProperties", True) for part in branches[0]]}
    allowed = {name: schema for name, schema in tool.properties.items() if schema is not False}
    parameters = {name: allowed.get(name, others) for name in tool.required} | allowed
    if len(parameters) > _MAX_PARAMETERS:
        raise ValueError(f"it has over {_MAX_PARAMETERS} properties")
    return parameters


def _value(rule: str, schema: object, tool: Tool) -> list[str]:
    """A string is written raw, and anything else as JSON."""
    branches = tool.branches(schema)
    others = sorted(frozenset().union(*map(types_of, branches)) - {"string"})
    if others in ([], ["null"]) and any(map(takes_any_text, branches)):
        return [f"{rule}: any_text"]
    rules, forms = [], []
    texts = [text for b in branches if "string" in types_of(b) and (text := _text(b, others))]
    if texts:
        rules.append(f"{rule.upper()}: ({' | '.join(texts)}) {_END_VALUE}")
        forms.append(rule.upper())
    if others:
        rules.append(f"{rule}_x: {json_rule(narrowed(schema, tool.parameters, others), _ONE_LINE)}")
        forms.append(f"{rule}_x {_END_VALUE}")
    for kind, words in (("boolean", '("True" | "False")'), ("null", '"None"')):
        if any(kind in types_of(b) and listed_values(b) is None for b in branches):
            forms.append(f"{words} {_END_VALUE}")  # as templates spell them
    if not forms:
        raise ValueError("no value satisfies one of its properties")
    return [f"{rule}: {' | '.join(forms)}", *rules]


def _text(branch: Branch, other_types: list[str]) -> str:
    """A terminal for the strings that `branch` admits."""
    terms = ["RAW"]
    if (values := listed_values(branch)) is not None:
        strings = [json.dumps(value) for value in values if isinstance(value, str)]
        terms.append(f"({' | '.join(strings)})")
    else:
        terms += [f"~/[\\s\\x1c-\\x1f]*{_LOOKS[kind]}[\\s\\x1c-\\x1f]*/" for kind in other_types]
    terms += [term for part in branch for term in string_terminals(part)]
    return f"({' & '.join(terms)})"
