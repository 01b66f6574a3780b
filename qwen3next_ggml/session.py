"""One sequence's state."""

import threading
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from . import _checks, _native
from .state.sequence import TokenSequence
from .tokenizer import token_ids


class Session:
    """The state of one sequence of tokens; `Model.session` makes one."""

    def __init__(self, sequence: TokenSequence) -> None:
        self._sequence = sequence
        self._context = sequence.context
        self._lock = threading.RLock()

    @property
    def n_ctx(self) -> int:
        return self._context.options.n_ctx

    @property
    def n_ubatch(self) -> int:
        return self._context.options.n_ubatch

    @property
    def tokens(self) -> list[int]:
        with self._lock:
            return self._sequence.tokens.copy()

    def eval(
        self, tokens: Iterable[int], logits: Literal["last", "all"] = "last"
    ) -> NDArray[np.float32]:
        n_vocab = self._context.info.n_vocab
        ids = token_ids(tokens, n_vocab)
        if not ids:
            raise ValueError("tokens is empty: there is nothing to evaluate")
        mode = _checks.choice("logits", logits, ("last", "all"))
        out = _native.allocate((len(ids), n_vocab) if mode == "all" else n_vocab, np.float32)
        with self._lock:
            self._sequence.extend(ids, logits=mode, out=out)
        return out

    def rewind(self, n: int) -> None:
        with self._lock:
            self._sequence.rewind(_checks.integer("n", n, 0, len(self._sequence.tokens)))

    def reset(self) -> None:
        with self._lock:
            self._sequence.clear()

    def close(self) -> None:
        with self._lock:
            self._context.close()
            self._sequence.checkpoints.clear()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
