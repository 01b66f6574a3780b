"""argparse, for flags as llama.cpp spells them: `-mli` is one flag, and never `-m li`."""

import argparse
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Foreign:
    """What to do with another program's flag that a command does not define.

    It is refused unless its value is the `same` or `harmless`. No value is the empty one.
    """

    reason: str = ""  # how we differ, and the way out
    value: str | None = None  # a pattern for the word that follows it, if one does
    same: str | None = None  # a pattern for the values that ask for what we do anyway
    harmless: str | None = None  # and for those that change no reply, and get a warning


class Parser(argparse.ArgumentParser):
    """The default named `foreign` maps spellings to `Foreign`."""

    def __init__(self, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(**options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if args is not None and self._subparsers is None:
            args = self._own_words(deque(args), self.get_default("foreign") or {})
        return super().parse_known_args(None if args is None else list(args), namespace)

    def _own_words(self, rest: deque[str], foreign: Mapping[str, Foreign]) -> list[str]:
        """The words that argparse cannot misread."""
        own, words = self._option_string_actions, []
        while rest and rest[0] != "--":
            word = rest.popleft()
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            if flag in own:
                # argparse would take this value for a flag: `-ngl -1,20`, `-r "-->"`.
                dashed = rest and rest[0].startswith("-") and rest[0] != "--"
                wanted = own[flag].nargs is None and not equals
                if wanted and dashed and rest[0] not in own and rest[0] not in foreign:
                    equals, value = "=", rest.popleft()
                words.append(flag + equals + value)
            elif flag in foreign:
                pattern = foreign[flag].value
                if not equals and pattern and rest and re.fullmatch(pattern, rest[0], re.DOTALL):
                    value = rest.popleft()
                self._judge(flag, value, foreign[flag])
            elif re.match(r"--?[A-Za-z](?!\d)", word):  # -n128 is argparse's way to write -n 128
                self.exit(2, f"error: unrecognized flag {flag}: see `{self.prog} --help`\n")
            else:
                words.append(word)
        return [*words, *rest]

    def _judge(self, flag: str, value: str, rule: Foreign) -> None:
        if rule.same is not None and re.fullmatch(rule.same, value, re.IGNORECASE):
            return
        given = f"{flag} {value}".strip()
        if rule.harmless is None or not re.fullmatch(rule.harmless, value, re.IGNORECASE):
            self.exit(2, f"error: llama.cpp's {given} is not supported: {rule.reason}\n")
        print(f"warning: ignoring {given}: {rule.reason}", file=sys.stderr)
