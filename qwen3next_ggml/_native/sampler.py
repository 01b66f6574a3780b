"""Chooses tokens from a step's logits."""

from collections.abc import Sequence

from .binding import Handle, check, ffi, lib
from .context import Context


class Sampler(Handle):
    def __init__(self, **options: float) -> None:
        """`options` are the fields of qn_sampler_options."""
        lib()
        super().__init__("sampler", ffi.new("qn_sampler_options*", options))
        self.n_candidates: int = self._lib.qn_sampler_candidates(self._pointer)
        self._token: Sequence[int] = ffi.new("int32_t[1]")

    def accept(self, tokens: list[int]) -> None:
        check(self._lib.qn_sampler_accept(self._pointer, tokens, len(tokens)))

    def sample(self, context: Context, row: int = 0) -> int:
        if status := self._lib.qn_sample(self._pointer, context._pointer, row, self._token):
            check(status)
        return self._token[0]
