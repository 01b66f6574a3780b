"""Text to tokens and back, through the vocabulary in the model's file."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from .. import _native
from ..errors import ModelFileError

_PIECE_LENGTH = 4096


class Tokenizer:
    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self.describe = functools.cache(model.token if model.info.has_tokenizer else _textless)
        self.token_test = functools.lru_cache(8)(functools.partial(_token_test, self.describe))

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
            pieces = [piece.encode() for piece in self._pieces(text, special)]
        except UnicodeEncodeError as error:
            raise ValueError(
                "the text is not valid Unicode: it has a lone surrogate, "
                f"{error.object[error.start]!a}"
            ) from None
        return [token for piece in pieces for token in self._model.tokenize(piece, special)]

    def decode(self, tokens: Iterable[int], *, special: bool) -> str:
        self.require()
        infos = map(self._model.token, token_ids(tokens, self._model.info.n_vocab))
        data = b"".join(info.data for info in infos if special or not info.control)
        return data.decode(errors="replace")

    def control_tokens(self) -> dict[str, int]:
        """Each control token, by its spelling."""
        return {word: token for word, token in self._added.items() if self.describe(token).control}

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        """The control and user-defined tokens, by their spellings."""
        tokens = self._model.added_tokens()
        spellings = {self.decode([token], special=True): token for token in tokens}
        spellings.pop("", None)
        return spellings

    def _pieces(self, text: str, special: bool) -> Iterator[str]:
        """`text`, cut after added tokens, across which nothing merges.

        libllama takes time that is quadratic in how many of them one call meets.
        """
        start = 0
        if len(text) > _PIECE_LENGTH:
            words = self._added.keys() - (() if special else self.control_tokens())
            for found in re.finditer(any_of(words), text):
                if found.end() - start >= _PIECE_LENGTH:
                    yield text[start : found.end()]
                    start = found.end()
        yield text[start:]


def any_of(words: Iterable[str]) -> str:
    """A pattern that matches the longest of these words that it can."""
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _token_test(
    describe: Callable[[int], _native.TokenInfo], wanted: frozenset[int]
) -> Callable[[int], bool]:
    """A test of whether a token ends generation or has one of the `wanted` bytes."""

    @functools.cache
    def test(token: int) -> bool:
        info = describe(token)
        return info.ends_generation or not wanted.isdisjoint(info.data)

    return test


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
