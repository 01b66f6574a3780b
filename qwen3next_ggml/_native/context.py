"""A model's sequences, and the steps that advance them."""

import collections
import contextlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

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
from .model import Model

if TYPE_CHECKING:
    from .sampler import Sampler

# As in qwen3next.h.
NO_LOGITS, LAST_LOGITS, ALL_LOGITS = range(3)
MAX_DRAFTS = 7
UNLIMITED = 2**64 - 1

KvTypes = tuple[str, str]


class Sequence(Protocol):
    """Its id is at index 0. It is closed once nothing refers to it."""

    def __getitem__(self, index: int) -> int: ...


class Span:
    """A qn_span, with its tokens."""

    __slots__ = (
        "_chooser", "_struct", "is_tentative", "logits", "n_predicted", "samples", "sequence",
        "tokens",
    )  # fmt: skip

    def __init__(
        self,
        sequence: Sequence,
        tokens: list[int],
        logits: int = LAST_LOGITS,
        sampler: "Sampler | None" = None,
        samples: bool = False,
        is_tentative: bool = False,
        n_predicted: int = 0,
        n_imposed: int = -1,
        n_draft_vocab: int = 0,
    ) -> None:
        self.sequence, self.tokens, self.logits = sequence, tokens, logits
        self.samples, self.is_tentative, self.n_predicted = samples, is_tentative, n_predicted
        self._chooser = chooser = sampler._pointer if sampler else ffi.NULL  # keeps it open
        self._struct: Any = (
            sequence[0], len(tokens), logits, chooser, samples, is_tentative, n_predicted,
            n_imposed, n_draft_vocab,
        )  # fmt: skip

    def pack(self) -> None:
        """Converts it once, for many steps. Its tokens may still change, but not their number."""
        self._struct = ffi.new("qn_span*", self._struct)[0]


class SpanResult(Protocol):
    """A qn_span_result."""

    evaluated: bool
    first_row: int
    n_sampled: int
    failed: bool
    sampled: Any
    drafts: Any
    n_expert_uses: int
    n_expert_hits: int


class Usage(NamedTuple):
    device_bytes: int
    parked_bytes: int


class Context(Handle):
    """It serves one thread at a time, but any thread may drop a sequence."""

    def __init__(
        self, model: Model, n_threads: int, pool_bytes: int = UNLIMITED, ram_bytes: int = UNLIMITED
    ) -> None:
        super().__init__("context", model._pointer, n_threads, pool_bytes, ram_bytes)
        self.info = model.info
        self._dropped: collections.deque[Sequence] = collections.deque()
        self._results = ffi.typeof("qn_span_result[]")
        self._last_size = 0

    def collect(self) -> None:
        """Frees the sequences that have been dropped."""
        while self._dropped:
            sequence = self._dropped[0]
            self._lib.qn_sequence_close(self._pointer, sequence[0])
            with contextlib.suppress(ValueError):  # if a finalizer has collected meanwhile
                self._dropped.remove(sequence)

    def open(self, types: KvTypes = ("f16", "f16")) -> Sequence:
        return self._make(self._lib.qn_sequence_open, enum("KV", types[0]), enum("KV", types[1]))

    def fork(self, source: Sequence, *, parked: bool = False) -> Sequence:
        return self._make(self._lib.qn_sequence_fork, source[0], parked)

    def length(self, sequence: Sequence) -> int:
        return int(output("int32_t", self._lib.qn_sequence_length, self._pointer, sequence[0]))

    def reserve(self, sequence: Sequence, n_tokens: int) -> None:
        self.collect()
        check(self._lib.qn_sequence_reserve(self._pointer, sequence[0], n_tokens))

    def park(self, sequence: Sequence) -> None:
        check(self._lib.qn_sequence_park(self._pointer, sequence[0]))

    def usage(self, sequences: Iterable[Sequence] | None = None) -> Usage:
        """What these hold together, or all."""
        self.collect()
        ids = [sequence[0] for sequence in sequences or ()]
        array = ffi.NULL if sequences is None else ffi.new("qn_sequence[]", [*ids, 0])
        usage = output("qn_usage", self._lib.qn_context_usage, self._pointer, array, len(ids))
        return Usage(usage.device_bytes, usage.parked_bytes)

    def part_bytes(self, sequence: Sequence, part: str) -> int:
        """The parts are state, kv, prediction_kv and hidden."""
        find = self._lib.qn_sequence_part_bytes
        return int(output("size_t", find, self._pointer, sequence[0], enum("PART", part)))

    def read(self, sequence: Sequence, part: str, rows: range = range(0)) -> NDArray[np.uint8]:
        size = self.part_bytes(sequence, part) * (len(rows) if part.endswith("kv") else 1)
        data = allocate(size, np.uint8)
        self._transfer(self._lib.qn_sequence_read, sequence, part, rows, data)
        return data

    def write(
        self, sequence: Sequence, part: str, data: NDArray[np.uint8], rows: range = range(0)
    ) -> None:
        self._transfer(self._lib.qn_sequence_write, sequence, part, rows, data)

    def resize(self, sequence: Sequence, length: int) -> None:
        check(self._lib.qn_sequence_resize(self._pointer, sequence[0], length))

    def new_results(self, count: int) -> list[SpanResult]:
        """For `eval` to fill, so that they outlast an interrupt as it returns."""
        results: list[SpanResult] = ffi.new(self._results, count)
        return results

    def eval(self, spans: list[Span], results: list[SpanResult] | None = None) -> list[SpanResult]:
        """One step."""
        if self._dropped:
            self.collect()
        if results is None:
            results = self.new_results(len(spans))
        structs, all_tokens = [], []
        for span in spans:
            structs.append(span._struct)
            all_tokens += span.tokens
        status = self._lib.qn_eval(self._pointer, structs, len(structs), all_tokens, results)
        # Only a new graph has anything to log, and asking would release the GIL again.
        if status or len(all_tokens) != self._last_size:
            self._last_size = len(all_tokens)
            check(status)
        return results

    def keep(self, sequence: Sequence, n_tokens: int) -> None:
        check(self._lib.qn_sequence_keep(self._pointer, sequence[0], n_tokens))

    def predict(self, sequence: Sequence, token: int) -> None:
        check(self._lib.qn_predict(self._pointer, sequence[0], token))

    def read_logits(self, out: NDArray[np.float32], first_row: int = 0) -> None:
        if status := self._lib.qn_logits(self._pointer, first_row, *float_buffer(out)):
            check(status)

    def fetch_logits(self) -> None:
        """Brings the last step's logits to RAM, where samplers read them."""
        check(self._lib.qn_logits_row(self._pointer, 0, ffi.new("const float**")))

    def inspect(self, mode: str) -> None:
        """`mode` is off, profile or trace."""
        check(self._lib.qn_inspect(self._pointer, enum("INSPECT", mode)))

    def report(self) -> dict[str, Any]:
        return dict(json.loads(text_of(output("const char*", self._lib.qn_report, self._pointer))))

    def trace(self, suffix: str = "") -> dict[str, NDArray[np.float32]]:
        """The last step's traced results whose names end in `suffix`."""
        results = {}
        for name, shape in self.report()["traced"].items():
            if not name.endswith(suffix):
                continue
            results[name] = out = allocate(tuple(shape), np.float32)
            check(self._lib.qn_trace_read(self._pointer, c_string(name), *float_buffer(out)))
        return results

    def _make(self, function: Any, *arguments: int) -> Sequence:
        self.collect()
        # It has its owner before it exists, so no interrupt can leak it.
        sequence: Sequence = ffi.gc(ffi.new("qn_sequence*"), self._dropped.append)
        check(function(self._pointer, *arguments, sequence))
        return sequence

    def _transfer(
        self, function: Any, sequence: Sequence, part: str, rows: range, data: NDArray[np.uint8]
    ) -> None:
        where = (sequence[0], enum("PART", part), rows.start, len(rows))
        check(function(self._pointer, *where, *byte_buffer(data)))
