"""Tool calls as rules in llguidance's dialect of Lark. calls.py reads what they let through."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .calls import NAME
from .tools import TYPES, Branch, Schema, Tool, listed_values, types_of

# The spacing of a template's `tojson`, with which a call that is rendered again hits the cache.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_PARAMETERS = 64  # a rule keeps track of them in one word
_BEYOND_XML = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
_END_VALUE = json.dumps("\n</parameter>\n")

# Written line by line, so that within a line llguidance allows most tokens without trying each.
SHARED_RULES = rf"""
LINE: /[^\n]*/ & ~"</parameter>"
RAW: LINE ("\n" LINE)*
ANY_PARAMETER: "<parameter=" /[a-zA-Z0-9_.$-]{{1,64}}/ ">\n" RAW {_END_VALUE}
"""

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|[2468]000-02-29"
)
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = r"[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P([0-9]+W|([0-9]+[YMD]|[0-9]+Y[0-9]+M|([0-9]+Y)?[0-9]+M[0-9]+D)"
    r"|([0-9]+D)?T([0-9]+[HMS]|[0-9]+H[0-9]+M|([0-9]+H)?[0-9]+M[0-9]+S))",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|"
    + "|".join(f"{_GROUPS % left}::{_GROUPS % (5 - left)}" for left in range(6)),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# Where a value may be text or something else, text must not look like that other thing.
_LOOKS = {
    "null": r"(?i:null|none)",
    "boolean": r"(?i:true|false)",
    "integer": r"-?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?",
    "number": r"-?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


def json_rule(schema: object, layout: Mapping[str, object]) -> str:
    """`layout` replaces any options of the schema's own, which could turn enforcement off."""
    body = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
    return "%json " + json.dumps({**body, "x-guidance": layout}, allow_nan=False)


def json_call(rule: str, tool: Tool, enforced: bool) -> str:
    """Defines `rule` as what stands between <tool_call> and </tool_call>, newlines aside."""
    schema = _narrowed(tool.parameters, tool, ["object"]) if enforced else {"type": "object"}
    head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
    return f'{rule}: {json.dumps(head)} {rule}_x "}}"\n{rule}_x: {json_rule(schema, _ONE_LINE)}'


def xml_call(rule: str, tool: Tool, enforced: bool) -> str:
    """As `json_call`. Parameters come in any order, each at most once."""
    head, tail = json.dumps(f"<function={_checked(tool.name)}>\n"), '"</function>"'
    if not enforced:
        return f"{rule}: {head} ANY_PARAMETER* {tail}"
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
    rules, forms = [], []
    texts = [text for b in branches if "string" in types_of(b) and (text := _text(b, others))]
    if texts:
        rules.append(f"{rule.upper()}: ({' | '.join(texts)}) {_END_VALUE}")
        forms.append(rule.upper())
    if others:
        rules.append(f"{rule}_x: {json_rule(_narrowed(schema, tool, others), _ONE_LINE)}")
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
    for part in branch:
        if "minLength" in part or "maxLength" in part:
            most = int(part["maxLength"]) if "maxLength" in part else ""
            terms.append(f"/(?s:.){{{int(part.get('minLength', 0))},{most}}}/")
        if "pattern" in part:
            terms.append(f"({' | '.join(map(_regex, _whole_matches(part['pattern'])))})")
        if "format" in part:
            if part["format"] not in _FORMATS:
                raise ValueError(f"the format {part['format']!r} is unknown")
            terms.append(_regex(_FORMATS[part["format"]]))
    return f"({' & '.join(terms)})"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _whole_matches(pattern: str) -> Iterator[str]:
    """A schema's pattern is a search. This gives its alternatives as patterns for a whole text."""
    atoms: list[str] = []
    depth = 0
    for atom in [*re.findall(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern), "|"]:
        depth += (atom == "(") - (atom == ")")
        if atom != "|" or depth:
            atoms.append(atom)
            continue
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        if {"^", "$"} & set(inner := atoms[starts : len(atoms) - ends]):
            raise ValueError(f"the pattern {pattern!r} has an anchor inside a group")
        yield f"{'' if starts else '(?s:.*)'}(?:{''.join(inner)}){'' if ends else '(?s:.*)'}"
        atoms = []


def _narrowed(schema: object, tool: Tool, types: list[str]) -> Schema:
    """A part of the tool's schema that stands alone, and admits only `types`."""
    assert TYPES.issuperset(types)
    alone = {"allOf": [_rebased(schema), {"type": types}]}
    if '"$ref"' not in json.dumps(schema):
        return alone
    return alone | {"$defs": {"tool": _rebased(tool.parameters)}}


def _rebased(node: Any, is_map_of_names: bool = False) -> Any:
    """With its references pointing into $defs/tool."""
    if isinstance(node, list | tuple):
        return [_rebased(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    if is_map_of_names:
        return {name: _rebased(schema) for name, schema in node.items()}
    maps = ("properties", "patternProperties", "$defs", "definitions")
    rebased = {
        key: value if key in ("const", "enum") else _rebased(value, key in maps)
        for key, value in node.items()
        if key not in ("$id", "$schema")
    }
    if isinstance(reference := node.get("$ref"), str) and reference[:2] in ("#", "#/"):
        rebased["$ref"] = f"#/$defs/tool{reference[1:]}"
    return rebased
