"""The tools that a request offers, and what their schemas say of a parameter's value."""

import ast
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
Branch = tuple[Schema, ...]  # schemas that a value meets all at once, their applicators aside

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_MAX_BRANCHES = 256
_MAX_VISITS = 4096
_MAX_DEPTH = 32
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NOT_A_VALUE = object()


class TooIntricateError(ValueError):
    """A schema's references loop, or lead to more alternatives than are worth listing."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @functools.cached_property
    def properties(self) -> dict[str, object]:
        """Each parameter's schema. One that several alternatives declare may meet any of them."""
        found: dict[str, list[object]] = {}
        for part in self._parts:
            if isinstance(declared := part.get("properties"), Mapping):
                for name, schema in declared.items():
                    found.setdefault(name, []).append(schema)
        return {
            name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in found.items()
        }

    @functools.cached_property
    def required(self) -> list[str]:
        names = (name for part in self._parts for name in _listed(part, "required"))
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    @functools.cached_property
    def _parts(self) -> list[Schema]:
        with contextlib.suppress(TooIntricateError):
            return [part for branch in self.branches(self.parameters) for part in branch]
        return [self.parameters]

    def branches(self, schema: object) -> list[Branch]:
        """The alternatives of a part of `parameters`, with references followed."""
        return _branches(schema, self.parameters, itertools.count(), 0)

    def arguments(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Values of the schema's types from their spellings. What fits no type stays text."""
        values = {}
        for name, text in texts.items():
            try:
                branches = self.branches(self.properties.get(name, True))
            except TooIntricateError:
                branches = [()]
            types = frozenset().union(*map(types_of, branches))
            if any(text in (listed_values(branch) or ()) for branch in branches):
                values[name] = text
            elif text.strip() or "string" in types or name in self.required:
                values[name] = _typed(text, types, any(map(takes_any_text, branches)))
        return values


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """By name, from OpenAI's shape with or without its "function" wrapper."""
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools must be a list of JSON schemas, not {type(tools).__name__}")
    found = {}
    for entry in tools or ():
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            parameters = function.get("parameters", function.get("input_schema"))
            schema = parameters if isinstance(parameters, Mapping) else {}
            found[name] = Tool(name, schema, function.get("strict") is True)
    return found


def types_of(branch: Branch) -> frozenset[str]:
    """The types that it admits. Where "number" is among them, so is "integer"."""
    types = TYPES
    for part in branch:
        named = _listed(part, "type") or [part.get("type")]
        if known := {name for name in named if isinstance(name, str)} & TYPES:
            types &= known | ({"integer"} if "number" in known else set())
    values = listed_values(branch)
    return types if values is None else types & set(map(_type_of, values))


def listed_values(branch: Branch) -> list[Any] | None:
    """What its `enum` and `const` leave; None if it has neither."""
    lists = [_listed(part, "enum") for part in branch if "enum" in part]
    lists += [[part["const"]] for part in branch if "const" in part]
    return [v for v in lists[0] if all(v in other for other in lists[1:])] if lists else None


def _listed(schema: Schema, keyword: str) -> Sequence[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list | tuple) else ()


def _branches(schema: object, root: Schema, visits: Iterator[int], depth: int) -> list[Branch]:
    if depth > _MAX_DEPTH or next(visits) > _MAX_VISITS:
        raise TooIntricateError("its $ref, allOf and anyOf loop, or nest too deeply")
    if not isinstance(schema, Mapping):
        return [] if schema is False else [()]
    expand = functools.partial(_branches, root=root, visits=visits, depth=depth + 1)
    factors: list[list[Branch]] = [[(schema,)], *map(expand, _listed(schema, "allOf"))]
    if isinstance(reference := schema.get("$ref"), str):
        factors.append(expand(_target(reference, root)))
    for keyword in ("anyOf", "oneOf"):
        if alternatives := _listed(schema, keyword):
            factors.append([branch for each in alternatives for branch in expand(each)])
    if math.prod(map(len, factors)) > _MAX_BRANCHES:
        raise TooIntricateError(f"its anyOf and oneOf make over {_MAX_BRANCHES} alternatives")
    return [sum(choice, ()) for choice in itertools.product(*factors)]


def _target(reference: str, root: Schema) -> object:
    anchor, *path = unquote(reference).split("/")
    target: Any = root if anchor == "#" else None
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[key if isinstance(target, Mapping) else int(key)]
        if target is not None:
            return target
    raise TooIntricateError(f"its $ref {reference!r} is no path within the schema")


def _type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def takes_any_text(branch: Branch) -> bool:
    limits = ("enum", "const", "pattern", "format", "minLength", "maxLength")
    return "string" in types_of(branch) and not any(key in p for p in branch for key in limits)


def _typed(text: str, types: frozenset[str], may_be_text: bool) -> Any:
    if types <= {"string"}:
        return text
    value = _value_of(text.strip())
    if value is _NOT_A_VALUE or (kind := _type_of(value)) == "string" or kind not in types:
        return text
    # Where text will do, a number must not lose its spelling: "1.10" may be a version.
    if may_be_text and kind in ("integer", "number") and str(value) != text:
        return text
    return int(value) if kind == "integer" and "number" not in types else value


def _value_of(text: str) -> Any:
    """Templates show earlier calls in Python's spelling too, and models follow them."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    readers = [functools.partial(json.loads, strict=False), ast.literal_eval]
    for read in readers if text.startswith(("[", "{")) else readers[:1]:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text), allow_nan=False))  # type: ignore[operator]
    return _NOT_A_VALUE
