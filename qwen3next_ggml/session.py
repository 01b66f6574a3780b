"""One sequence's state."""

import itertools
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._base import checks
from ._engine import session_file
from ._engine.checkpoints import RECENT
from ._engine.generation import Generation, Options, Pieces, TextSource
from ._engine.reply import Reply
from ._engine.sequence import TokenSequence, check_room
from ._text.prompts import Prompt, Prompter
from ._text.tokenizer import token_ids
from .errors import Error

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Replaying fewer tokens than this costs about as much as a checkpoint saves.
WORTH_A_CHECKPOINT = 32


class Session(TextSource):
    """The state of one sequence of tokens; `Model.session` makes one.

    Calls from several threads take turns. After Ctrl-C it holds exactly its `tokens`.
    """

    def __init__(
        self, sequence: TokenSequence, prompter: Prompter, defaults: dict[str, float]
    ) -> None:
        super().__init__(prompter, defaults)
        self._sequence = sequence
        self._context = sequence.context
        self._lock = threading.RLock()
        self._closed = False
        self._changes = 0  # tells a stream that another call came between two of its pieces
        self._decoding = False  # whether the last call was an `eval` of one token

    @property
    def n_ctx(self) -> int:
        return self._context.options.n_ctx

    @property
    def n_ubatch(self) -> int:
        """The most tokens that one step evaluates."""
        return self._context.options.n_ubatch

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens that have been evaluated."""
        with self._lock:
            return self._open().tokens.copy()

    @property
    def checkpoints(self) -> list[int]:
        """The lengths that `rewind` reaches without evaluating anything."""
        with self._lock:
            length = len(self._open().tokens)
            return [at for at, _ in self._sequence.checkpoints.kept if at <= length]

    def eval(
        self, tokens: Iterable[int], logits: Literal["last", "all"] = "last"
    ) -> NDArray[np.float32]:
        """Appends tokens. Returns the last one's logits, [vocab], or all, [tokens, vocab]."""
        n_vocab = self._context.info.n_vocab
        ids = token_ids(tokens, n_vocab)
        if not ids:
            raise ValueError("tokens is empty: there is nothing to evaluate")
        with self._lock:
            sequence = self._change()
            if self._decoding and len(ids) == 1 and logits == "last":
                out = _native.allocate(n_vocab, np.float32)
                sequence.append(ids[0], out)
                return out
            mode = checks.choice("logits", logits, ("last", "all"))
            length = len(sequence.tokens)
            check_room(length + len(ids), self.n_ctx)
            out = _native.allocate((len(ids), n_vocab) if mode == "all" else n_vocab, np.float32)
            seam = len(ids) > 1 or not self._decoding
            far = length - sequence.checkpoints.last_position >= WORTH_A_CHECKPOINT
            self._decoding = len(ids) == 1
            sequence.extend(ids, marks=[length] if seam and far else (), logits=mode, out=out)
        return out

    def rewind(self, n: int) -> None:
        """Keeps the first `n` tokens: restores the nearest checkpoint and replays the rest."""
        with self._lock:
            n = checks.integer("n", n, 0, len(self._open().tokens))
            self._decoding = False
            self._change().rewind(n)

    def reset(self) -> None:
        """Forgets all tokens and frees the checkpoints."""
        with self._lock:
            self._change().clear()

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Writes the state to a file, atomically, with anything that JSON can hold."""
        with self._lock:
            session_file.save(
                self._open(), self._prompter.model.fingerprint_v1(), Path(path), metadata
            )

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Replaces the state with a saved one, and returns the metadata saved with it."""
        with self._lock:
            return session_file.load(
                self._change(), self._prompter.model.fingerprint_v1(), Path(path)
            )

    def generate(self, prompt: Prompt, **options: "Unpack[Options]") -> Reply:
        with self._lock:
            return super().generate(prompt, **options)

    def close(self) -> None:
        """Frees the state, once a call under way in another thread has returned."""
        with self._lock:
            self._closed = True
            self._context.close()
            self._sequence.checkpoints.clear()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> TokenSequence:
        if self._closed:
            raise ValueError("the session is closed")
        return self._sequence

    def _change(self) -> TokenSequence:
        self._changes += 1
        return self._open()

    def _generation(self, prompt: Prompt, options: Options) -> Generation:
        self._open()
        return super()._generation(prompt, options)

    def _run(self, generation: Generation) -> Pieces:
        # The lock is never held across a yield: a stream may be dropped, or move to another thread.
        with self._lock:
            self._decoding = False
            generation.start(self._change(), self._marks(generation.prompt))
            changes = self._changes
        while True:
            while generation.events:
                yield generation.events.popleft()
            if generation.finish_reason:
                return
            with self._lock:
                if self._changes != changes:
                    raise Error("This stream cannot go on: another call has changed its session.")
                began = time.perf_counter()
                self._open().append(generation.tokens[-1], None, generation.n_candidates)
                generation.sample(self._context, 0)
                generation.decode_seconds += time.perf_counter() - began

    def _marks(self, prompt: list[int]) -> set[int]:
        """Where a prompt gets checkpoints: at its end, and where messages begin.

        Each one ends a step. So an older message gets one only if the next message begins more
        than a micro-batch after the last checkpoint, and it lies at least half of one after it.
        """
        starts = self._prompter.message_starts(prompt)
        marks = starts[:1]  # a system prompt outlives its conversation
        for start, following in itertools.pairwise(starts):
            if following - marks[-1] > self.n_ubatch and start - marks[-1] >= self.n_ubatch // 2:
                marks.append(start)
        return {*marks, *starts[1 - RECENT :], len(prompt) - 1}
