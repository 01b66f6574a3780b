"""JSON schemas as parts of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .tools import Schema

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
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_VALUES = ("const", "enum", "default", "examples")


def json_rule(schema: object, layout: Mapping[str, object]) -> str:
    """`layout` replaces any options of the schema's own, which could turn enforcement off."""
    body = _edited(schema if isinstance(schema, Mapping) else {"allOf": [schema]}, _with_real_dates)
    # Otherwise a model that begins \u4e03 is forced on into a control character.
    options = {"json_allow_general_unicode_escapes": True, **layout}
    return "%json " + json.dumps(body | {"x-guidance": options}, allow_nan=False)


def narrowed(part: object, root: Schema, types: list[str]) -> Schema:
    """A part of `root` that stands alone, and admits only `types`."""
    alone = {"allOf": [_edited(part, _under_defs), {"type": types}]}
    if '"$ref"' not in json.dumps(part):
        return alone
    return alone | {"$defs": {"root": _edited(root, _under_defs)}}


def string_terminals(schema: Schema) -> Iterator[str]:
    """What a string must match, all at once, when it is written without quotes and escapes."""
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        yield f"/(?s:.){{{int(schema.get('minLength', 0))},{most}}}/"
    if "pattern" in schema:
        yield f"({' | '.join(map(_regex, _whole_matches(schema['pattern'])))})"
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise ValueError(f"the format {schema['format']!r} is unknown")
        yield _regex(_FORMATS[schema["format"]])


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


def _edited(node: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `edit` has changed every schema."""
    if isinstance(node, list | tuple):
        return [_edited(item, edit) for item in node]
    if not isinstance(node, Mapping):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: _edited(schema, edit) for name, schema in value.items()}
        elif key not in _HOLD_VALUES:
            copy[key] = _edited(value, edit)
    edit(copy)
    return copy


def _under_defs(schema: dict[str, Any]) -> None:
    schema.pop("$id", None)
    schema.pop("$schema", None)
    if isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/"):
        schema["$ref"] = f"#/$defs/root{reference[1:]}"


def _with_real_dates(schema: dict[str, Any]) -> None:
    """llguidance's own admit days that no calendar has."""
    if schema.get("format") in ("date", "date-time"):
        schema["allOf"] = [*schema.get("allOf", ()), {"pattern": f"^({_DATE})"}]
