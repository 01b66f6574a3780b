"""Varied JSON schemas, from a seed."""

STRINGS = [
    {},
    {"maxLength": 5},
    {"minLength": 2, "maxLength": 9},
    {"pattern": r"^[a-c]{2}-\d+$"},
    {"pattern": "ab|^c/$", "maxLength": 6},
    {"enum": ["red", "dark blue", 'say "é"', "e\u0301", "5", "true"]},
    *({"format": name} for name in ("date", "uuid", "ipv4")),
]
SCALARS = [
    *({"type": "string"} | keywords for keywords in STRINGS),
    {"type": "integer"},
    {"type": "integer", "minimum": 10, "exclusiveMaximum": 250},
    {"type": "integer", "multipleOf": 7, "minimum": -30, "maximum": 30},
    {"type": "number", "minimum": -1.5, "maximum": 2.25},
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["string", "null"]},
    {"const": {"a": [1, None]}},
    {"enum": [1, "one", None, False]},
    {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 100}, {"const": True}]},
    {"allOf": [{"type": "string", "minLength": 1}, {"maxLength": 3}]},
    {"$ref": "#/$defs/tree"},
    {"$ref": "#/$defs/word", "description": "with a sibling"},
]
DEFINITIONS = {
    "word": {"type": "string", "pattern": "^[x-z]+$"},
    "tree": {
        "type": "object",
        "properties": {"more": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
        "additionalProperties": False,
    },
}


def random_schema(random, is_object=False):
    return (_object if is_object else _value)(random, 2) | {"$defs": DEFINITIONS}


def _value(random, depth):
    kind = random.choice(
        ["scalar"] * 3 + ["object", "array", "tuple", "union", "map"] * (depth > 0)
    )
    if kind == "object":
        return _object(random, depth - 1)
    if kind == "array":
        least = random.randrange(3)
        items = _value(random, depth - 1)
        return {"type": "array", "items": items, "minItems": least, "maxItems": least + 1}
    if kind == "tuple":
        items = [_value(random, depth - 1) for _ in range(2)]
        return {"type": "array", "prefixItems": items, "items": False}
    if kind == "union":
        return {"anyOf": [_value(random, depth - 1) for _ in range(2)]}
    if kind == "map":
        return {"type": "object", "additionalProperties": _value(random, 0), "maxProperties": 2}
    return random.choice(SCALARS)


def _object(random, depth):
    names = random.sample(["a", "file path", "名", "$ref", "enum", "x-y"], random.randrange(4))
    return {
        "type": "object",
        "properties": {name: _value(random, depth) for name in names},
        "required": [name for name in names if random.random() < 0.6],
        "additionalProperties": False,
    }
