"""A model's tokens as masks and constraints need them. Each table is made on first use."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .. import _native

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = NDArray[np.uint32]  # a bit for each token, set if it may be chosen


class Vocabulary:
    def __init__(self, model: _native.Model) -> None:
        self.size = model.info.n_vocab
        self._model = model

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._model.end_tokens() if self._model.info.has_tokenizer else ())

    def tags(self, text: str) -> list[int]:
        """The tokens of a format's own text, where each tag is one if the vocabulary has it."""
        return self._model.tokenize(text.encode(), False)

    def spell(self, data: bytes) -> list[int]:
        """Tokens that have exactly these bytes."""
        return self._speller(data)

    def mask(self, tokens: Iterable[int] = ()) -> Mask:
        mask = np.zeros(-(-self.size // 32), np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    @functools.cached_property
    def for_llguidance(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self.end_tokens:
            raise ValueError("constraints need an end token, and this model's file names none")
        return LLTokenizer(TokenizerWrapper(self._speller), eos_token=sorted(self.end_tokens))

    @functools.cached_property
    def _speller(self) -> "_Speller":
        return _Speller(self._model)


class _Speller:
    """What llguidance asks of a tokenizer. Tags such as <tool_call> are text like any other."""

    bos_token_id = None

    def __init__(self, model: _native.Model) -> None:
        infos = list(map(model.token, range(model.info.n_vocab)))
        self.special_token_ids = [
            token
            for token, info in enumerate(infos)
            if info.control or info.ends_generation or not info.data
        ]
        self.tokens = [info.data for info in infos]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token
        self.eos_token_id = max(model.info.eos_token, 0)
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._model = model

    def __call__(self, data: bytes) -> list[int]:
        # The tokenizer normalises text, and a grammar may need it as it is.
        if not self._model.closed:
            tokens = self._model.tokenize(data, False)
            if b"".join([self.tokens[token] for token in tokens]) == data:
                return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]
