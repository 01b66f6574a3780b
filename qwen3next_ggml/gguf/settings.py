"""A header's keys, read as leniently and as strictly as the engine reads them.

This file and `sizes` mirror csrc/model/{metadata,config}.cpp. tests/gguf/test_agreement.py holds
the two to the same verdicts.
"""

import math
from typing import Any

from gguf.constants import GGUFValueType as Kind

from .header import Header, Value

INT_MAX = 2**31 - 1
_LONGEST_ARRAY = 1 << 24


class BadKeyError(Exception):
    """`complaint` continues a sentence that starts with the file's name."""

    def __init__(self, key: str, complaint: str, rule: str = "bad-key") -> None:
        super().__init__(complaint)
        self.key, self.complaint, self.rule = key, complaint, rule


class Settings:
    """The keys that start with a prefix. A value of the wrong kind raises BadKeyError."""

    def __init__(self, header: Header[Any], prefix: str = "") -> None:
        self._metadata, self.prefix = header.metadata, prefix

    def get(self, name: str) -> Value | None:
        """The engine passes over nested arrays."""
        value = self._metadata.get(self.prefix + name)
        return None if value is None or (value.item_kind == Kind.ARRAY and value.length) else value

    def names(self) -> list[str]:
        names = (key[len(self.prefix) :] for key in self._metadata if key.startswith(self.prefix))
        return [name for name in names if self.get(name) is not None]

    def error(self, name: str, complaint: str, rule: str = "bad-key") -> BadKeyError:
        """`complaint` has {} where the key belongs."""
        key = self.prefix + name
        return BadKeyError(key, complaint.replace("{}", key, 1), rule)

    def text(self, name: str) -> str | None:
        if (value := self.get(name)) is None:
            return None
        if value.kind != Kind.STRING:
            raise self.error(name, "has no text in {}")
        return str(value.decode().partition("\0")[0])

    def count_texts(self, name: str) -> int:
        if (value := self.get(name)) is None:
            return 0
        if value.length is None or value.item_kind != Kind.STRING:
            raise self.error(name, "has no list of texts in {}")
        return value.length

    def texts(self, name: str) -> list[str]:
        value = self.get(name)
        if value is None or not self.count_texts(name):
            return []
        return [text.partition("\0")[0] if "\0" in text else text for text in value.decode()]

    def numbers(self, name: str) -> list[float]:
        """An array, or one number."""
        if (value := self.get(name)) is None:
            return []
        if value.item_kind == Kind.STRING:
            raise self.error(name, "has text in {}, where numbers belong")
        if (value.length or 0) > _LONGEST_ARRAY:
            raise self.error(name, "has an absurd number of entries in {}")
        return [value.decode()] if value.length is None else list(value.decode())

    def number(self, name: str) -> float | None:
        if self.get(name) is None:
            return None
        values = self.numbers(name)
        if len(values) != 1 or not math.isfinite(values[0]):
            raise self.error(name, "must have one finite number in {}")
        return values[0]

    def integer(self, name: str, least: int, most: int, default: int | None = None) -> int:
        value = self._required(name, default)
        if not least <= value <= most or value % 1:
            bounds = f"a whole number from {least} to {most}"
            raise self.error(name, f"has {{}} = {value}, which must be {bounds}")
        return int(value)

    def positive(self, name: str, default: float | None = None) -> float:
        value = self._required(name, default)
        if not 1e-30 <= value <= 1e30:
            raise self.error(name, f"has {{}} = {value}, which must be positive")
        return value

    def largest(self, name: str, least: int, most: int, default: int | None = None) -> int:
        """Some writers list a size layer by layer, with 0 where it does not apply."""
        values = self.numbers(name)
        if len(values) <= 1:
            return self.integer(name, least, most, default)
        if not least <= (value := max(values)) <= most:
            raise self.error(name, f"has {value} in {{}}, which must be from {least} to {most}")
        return int(value)

    def _required(self, name: str, default: float | None) -> float:
        if (value := self.number(name)) is not None:
            return value
        if default is None:
            raise self.error(name, "lacks the key {}", "missing-key")
        return default
