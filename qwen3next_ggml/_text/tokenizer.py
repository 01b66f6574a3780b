"""Text to tokens and back, through the vocabulary in the model's file."""

import functools
import operator
from collections.abc import Iterable

import numpy as np

from .. import _native
from ..errors import ModelFileError


class Tokenizer:
    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self.describe = functools.cache(model.token if model.info.has_tokenizer else _textless)

    def require_open(self) -> None:
        if self._model.closed:
            raise ValueError("the model is closed")

    def require(self) -> None:
        """Raises unless text can be used."""
        self.require_open()
        if not self._model.info.has_tokenizer:
            raise ModelFileError("This model's file has no tokenizer, so it takes token ids only.")

    def encode(self, text: str, *, special: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        self.require()
        try:
            return self._model.tokenize(text.encode(), special)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it has a lone surrogate, {text[error.start]!a}"
            ) from None

    def decode(self, tokens: Iterable[int], *, special: bool) -> str:
        self.require()
        infos = map(self._model.token, token_ids(tokens, self._model.info.n_vocab))
        data = b"".join(info.data for info in infos if special or not info.control)
        return data.decode(errors="replace")

    def control_tokens(self) -> dict[str, int]:
        """Each control token, by its spelling."""
        tokens = self._model.control_tokens()
        spellings = {self.decode([token], special=True): token for token in tokens}
        spellings.pop("", None)
        return spellings


def _textless(token: int) -> _native.TokenInfo:
    return _native.TokenInfo(b"", control=False, ends_generation=False)


def token_ids(tokens: Iterable[int], n_vocab: int) -> list[int]:
    """`tokens` as a list of ids that the model knows."""
    if type(tokens) is list and len(tokens) == 1:  # decoding, where every microsecond counts
        token = tokens[0]
        if type(token) is int and 0 <= token < n_vocab:
            return [token]
    if isinstance(tokens, str | bytes):
        raise TypeError("tokens must be token ids, not text: see Model.tokenize")
    try:
        ids = list(
            map(operator.index, tokens.tolist() if isinstance(tokens, np.ndarray) else tokens)
        )
    except TypeError as error:
        raise TypeError(f"tokens must be a flat sequence of integers: {error}") from None
    if ids and (min(ids) < 0 or max(ids) >= n_vocab):
        wrong = next(token for token in ids if not 0 <= token < n_vocab)
        raise ValueError(f"token id {wrong} is out of range: the vocabulary has {n_vocab} tokens")
    return ids
