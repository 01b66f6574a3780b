"""A model's tokenizer, as the engine reads it. It mirrors csrc/text/tokenizer.cpp."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .header import Header
from .settings import Settings

TEMPLATE_KEY = "tokenizer.chat_template"
# What stands in when a key names no token.
USUAL_TOKENS = {"bos_token_id": ("<|endoftext|>",), "eos_token_id": ("<|im_end|>", "<|endoftext|>")}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Those of Qwen's tokens that libllama takes for an end, whatever the keys say.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")


def byte_tokens() -> list[str]:
    """GPT-2 spells a visible byte as itself and the others as the characters from U+0100 on."""
    spare = itertools.count(256)
    return [chr(b if chr(b).isprintable() and b != ord(" ") else next(spare)) for b in range(256)]


class Vocabulary(Settings):
    def __init__(self, header: Header[Any]) -> None:
        super().__init__(header, "tokenizer.ggml.")

    @cached_property
    def tokens(self) -> list[str]:
        return self.texts("tokens")

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, itertools.count(), strict=False))

    def named(self, key: str) -> int | None:
        """The token that a key names, if it exists."""
        token = self.number(key)
        return int(token) if token is not None and 0 <= token < self.count_texts("tokens") else None

    def spelled(self, spellings: Sequence[str]) -> list[int]:
        return [self.ids[spelling] for spelling in spellings if spelling in self.ids]

    def end_tokens(self) -> dict[int, str]:
        ends = {*map(self.named, END_KEYS), *self.spelled(_ENDS)}
        return {token: self.tokens[token] for token in sorted(t for t in ends if t is not None)}
