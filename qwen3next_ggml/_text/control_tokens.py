"""Only a template may write a control token: what it is given stays text."""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from .tokenizer import any_of

# Stands before each control token's spelling in the caller's text while a template renders it.
# Digits survive any filter (tojson, string, upper), and nobody can guess these.
_GUARD = str(secrets.randbits(96))


class ControlTokens:
    """Tells the control tokens that a template writes from their spellings in what it was given."""

    def __init__(self, tokens: Mapping[str, int], encode: Callable[[str], list[int]]) -> None:
        """`encode` tokenises text without making control tokens."""
        self._tokens = tokens
        self._encode = encode
        self._spellings = tuple(sorted(tokens, key=len, reverse=True))
        self._beginnings = {word[:n] for word in tokens for n in range(1, len(word))}
        self._initial = re.compile(any_of({word[0] for word in tokens}))
        self._unguarded = re.compile(f"(?<!{_GUARD})({any_of(self._spellings)})")
        self._last_runs: dict[str, list[int]] = {}

    def guard(self, value: Any) -> Any:
        """A copy of `value` whose strings `tokenize` will keep as text."""
        if isinstance(value, str):
            return self._guard_text(value)
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def tokenize(self, rendered: str) -> list[int]:
        # Each turn repeats the conversation, which would take longer to tokenise than to resume.
        known, runs = self._last_runs, {}
        tokens = []
        for index, part in enumerate(self._unguarded.split(rendered)):
            if index % 2:
                tokens.append(self._tokens[part])
            elif part:
                runs[part] = known.get(part) or self._encode(part.replace(_GUARD, ""))
                tokens += runs[part]
        self._last_runs = runs
        return tokens

    def _guard_text(self, text: str) -> str:
        end = len(text.rstrip())

        def guard(initial: re.Match[str]) -> str:
            start = initial.start()
            # A template may join this text to another that completes the spelling.
            cut_short = (
                end - start < len(self._spellings[0]) and text[start:end] in self._beginnings
            )
            spelled = cut_short or text.startswith(self._spellings, start)
            return _GUARD + initial[0] if spelled else initial[0]

        return self._initial.sub(guard, text)
