"""Sequences, and the steps that advance them."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binding import (
    Handle,
    allocate,
    byte_buffer,
    c_string,
    check,
    enum,
    ffi,
    float_buffer,
    output,
    text_of,
)
from .model import ContextOptions, Model


class Context(Handle):
    def __init__(self, model: Model, options: ContextOptions) -> None:
        struct = ffi.new("qn_context_options*", options._struct())
        super().__init__("context", model._pointer, struct)
        self.options = options
        self.info = model.info
        self.kv_bytes_per_token: int = self._lib.qn_kv_bytes_per_token(self._pointer)
        self._modes = {mode: enum("LOGITS", mode) for mode in ("none", "last", "all")}
        self._step: Any = ffi.new("qn_step*")
        self._floats = ffi.typeof("float[]")

    def eval(
        self,
        tokens: list[int],
        *,
        slot: int = 0,
        n_seqs: int = 1,
        logits: str = "last",
        n_candidates: int = 0,
    ) -> None:
        """One step: `tokens` for `slot`, or one each for the `n_seqs` slots that start there."""
        step = self._step
        step.tokens = self._tokens = ffi.new("int32_t[]", tokens)
        step.n_tokens = len(tokens) // n_seqs
        step.first_slot = slot
        step.n_seqs = n_seqs
        step.logits = self._modes[logits]
        step.n_candidates = n_candidates
        check(self._lib.qn_eval(self._pointer, step))

    def repeat(self, token: int, out: NDArray[np.float32] | None) -> None:
        """The last step, which had one token, with another. The next `eval` passes its log on."""
        self._tokens[0] = token
        pointer = self._pointer
        status = self._lib.qn_eval(pointer, self._step)
        if not status and out is not None:
            status = self._lib.qn_logits(pointer, ffi.from_buffer(self._floats, out), len(out))
        if status:
            check(status)

    def read_logits(self, out: NDArray[np.float32]) -> None:
        check(self._lib.qn_logits(self._pointer, *float_buffer(out)))

    def fetch_logits(self) -> None:
        """Bring the last step's logits to RAM, where samplers read them."""
        check(self._lib.qn_logits_row(self._pointer, 0, ffi.new("const float**")))

    def length(self, slot: int = 0) -> int:
        return int(self._lib.qn_slot_length(self._pointer, slot))

    def reset(self, slot: int = 0) -> None:
        check(self._lib.qn_slot_reset(self._pointer, slot))

    def copy(self, source: int, target: int) -> None:
        check(self._lib.qn_slot_copy(self._pointer, source, target))

    def read_state(self, slot: int, out: NDArray[np.uint8]) -> None:
        check(self._lib.qn_state_read(self._pointer, slot, *byte_buffer(out)))

    def write_state(self, slot: int, length: int, data: NDArray[np.uint8]) -> None:
        check(self._lib.qn_state_write(self._pointer, slot, length, *byte_buffer(data)))

    def read_kv(self, slot: int, first: int, count: int, out: NDArray[np.uint8]) -> None:
        check(self._lib.qn_kv_read(self._pointer, slot, first, count, *byte_buffer(out)))

    def write_kv(self, slot: int, first: int, count: int, data: NDArray[np.uint8]) -> None:
        check(self._lib.qn_kv_write(self._pointer, slot, first, count, *byte_buffer(data)))

    def inspect(self, mode: str) -> None:
        """`mode` is off, profile or trace."""
        check(self._lib.qn_inspect(self._pointer, enum("INSPECT", mode)))

    def report(self) -> dict[str, Any]:
        return dict(json.loads(text_of(output("const char*", self._lib.qn_report, self._pointer))))

    def trace(self) -> dict[str, NDArray[np.float32]]:
        """Every traced result of the last step, by name."""
        results = {}
        for name, shape in self.report()["traced"].items():
            results[name] = out = allocate(tuple(shape), np.float32)
            check(self._lib.qn_trace_read(self._pointer, c_string(name), *float_buffer(out)))
        return results
