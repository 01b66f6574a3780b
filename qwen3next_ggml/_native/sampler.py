"""Chooses tokens from a step's logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binding import Handle, check, ffi, lib
from .context import Context


class Sampler(Handle):
    def __init__(self, biases: Mapping[int, float], n_logprobs: int, /, **options: float) -> None:
        """`options` are the other fields of qn_sampler_options."""
        lib()
        pairs = ffi.new("qn_token_value[]", list(biases.items()))
        fields = {"biases": pairs, "n_biases": len(biases), "n_logprobs": n_logprobs, **options}
        super().__init__("sampler", ffi.new("qn_sampler_options*", fields))
        self._token: Sequence[int] = ffi.new("int32_t[1]")
        self._logprobs: Any = ffi.new("qn_token_value[]", n_logprobs + 1)
        self._words = ffi.typeof("uint32_t[]")

    @property
    def n_candidates(self) -> int:
        return int(self._lib.qn_sampler_candidates(self._pointer))

    def accept(self, tokens: list[int]) -> None:
        check(self._lib.qn_sampler_accept(self._pointer, tokens, len(tokens)))

    def set_mask(self, mask: NDArray[np.uint32] | None) -> None:
        """Copies it. It holds until the next call."""
        words = [] if mask is None else ffi.from_buffer(self._words, mask.data)
        if status := self._lib.qn_sampler_mask(self._pointer, words, len(words)):
            check(status)

    def sample(self, context: Context, row: int = 0) -> int:
        if status := self._lib.qn_sample(self._pointer, context._pointer, row, self._token):
            check(status)
        return self._token[0]

    def take_logprobs(self) -> list[tuple[int, float]]:
        """Of the oldest choice not yet taken: its token's, then the best tokens'."""
        count = self._lib.qn_sampler_logprobs(self._pointer, self._logprobs)
        return [(pair.token, pair.value) for pair in self._logprobs[0:count]]
