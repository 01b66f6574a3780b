"""One sequence's state."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._base import checks
from ._engine.branch import Branch, Limits, check_room
from ._engine.completion import Completion
from ._engine.drafts import DraftSettings
from ._engine.generation import Generation, Options
from ._engine.marks import WORTH_A_CHECKPOINT
from ._engine.requests import Evaluation, Progress, Request
from ._engine.scheduler import Scheduler
from ._engine.session_file import SessionFiles
from ._engine.stream import TextSource
from ._native import ALL_LOGITS, LAST_LOGITS, NO_LOGITS
from ._text.prompts import Prompt, Prompter
from ._text.tokenizer import token_ids
from .errors import Error


class Session(TextSource):
    """The state of one sequence of tokens; `Model.session` makes one.

    Calls from several threads take turns. After Ctrl-C it holds exactly its `tokens`.
    """

    def __init__(
        self,
        prompter: Prompter,
        defaults: dict[str, float],
        scheduler: Scheduler,
        limits: Limits,
        drafts: DraftSettings | None,
        progress: Progress | None,
    ) -> None:
        super().__init__(prompter, defaults, scheduler)
        self._branch = scheduler.pin(limits)
        self._files = SessionFiles(prompter.model, scheduler, self._branch)
        self._drafts = drafts
        self._progress = progress
        self._lock = threading.RLock()
        self._closed = False
        self._request: Request | None = None  # the last
        self._decoding = False  # whether the last call was an `eval` of one token
        _sessions.add(self)

    @property
    def n_ctx(self) -> int:
        return self._branch.limits.n_ctx

    @property
    def n_ubatch(self) -> int:
        """The most tokens that one step evaluates."""
        return self._branch.limits.n_ubatch

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens that have been evaluated."""
        with self._lock:
            return self._open().tokens.copy()

    @property
    def checkpoints(self) -> list[int]:
        """The lengths that `rewind` reaches without evaluating anything."""
        with self._lock:
            return [checkpoint.position for checkpoint in self._open().checkpoints]

    def eval(
        self, tokens: Iterable[int], logits: Literal["last", "all"] = "last"
    ) -> NDArray[np.float32]:
        """Appends tokens. Returns the last one's logits, [vocab], or all, [tokens, vocab]."""
        n_vocab = self._scheduler.context.info.n_vocab
        ids = token_ids(tokens, n_vocab)
        if not ids:
            raise ValueError("tokens is empty: there is nothing to evaluate")
        is_all = logits != "last" and checks.choice("logits", logits, ("last", "all")) == "all"
        with self._lock:
            branch = self._change()
            length = len(branch.tokens)
            check_room(length + len(ids), self.n_ctx)
            out = _native.allocate((len(ids), n_vocab) if is_all else n_vocab, np.float32)
            request = Evaluation(
                branch, ids, ALL_LOGITS if is_all else LAST_LOGITS, out, self._progress
            )
            is_seam = len(ids) > 1 or not self._decoding
            if is_seam and length - branch.last_checkpoint >= WORTH_A_CHECKPOINT:
                request.marks = [length]
            self._decoding, self._request = len(ids) == 1, request
            self._scheduler.finish(request)
        return out

    def rewind(self, n: int) -> None:
        """Keeps the first `n` tokens: restores the nearest checkpoint and replays the rest."""
        with self._lock:
            n = checks.integer("n", n, 0, len(self._open().tokens))
            branch, self._decoding = self._change(), False
            kept = branch.tokens[:n]
            self._scheduler.alone(lambda: branch.resume(branch, n))
            if missing := kept[len(branch.tokens) :]:
                self._request = request = Evaluation(
                    branch, missing, NO_LOGITS, None, self._progress
                )
                self._scheduler.finish(request)

    def reset(self) -> None:
        """Forgets all tokens and frees the checkpoints."""
        with self._lock:
            self._scheduler.alone(self._change().clear)

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Writes the state to a file, atomically, with anything that JSON can hold."""
        with self._lock:
            self._open()
            self._files.save(Path(path), metadata)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Replaces the state with a saved one, and returns the metadata saved with it."""
        with self._lock:
            self._change()
            return self._files.load(Path(path))

    def close(self) -> None:
        """Frees the state, once a call under way in another thread has returned."""
        with self._lock:
            if self._request:
                self._request.cancel(ValueError("the session is closed"))
            with contextlib.suppress(ValueError, Error):  # there is nothing left to free
                self.reset()
            self._closed = True

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Branch:
        """Its branch, once a step that an interrupted call has left behind has ended."""
        if self._closed or self._scheduler.context.closed:
            raise ValueError("the session is closed")
        if self._request and (self._request.is_cut_short or not self._request.is_done):
            self._scheduler.settle()
        return self._branch

    def _change(self) -> Branch:
        if self._request and not self._request.is_over:
            self._request.cancel(
                Error("This stream cannot go on: another call has changed its session.")
            )
        branch = self._open()
        self._request = None
        return branch

    def _generation(self, prompt: Prompt, options: Options) -> Generation:
        self._open()
        return super()._generation(prompt, options)

    def _completion(self, generation: Generation) -> Completion:
        with self._lock:
            branch = self._change()
            request = Completion(generation, branch.limits, self._drafts, branch, self._progress)
            self._decoding, self._request = False, request
            return request

    def _in_turn(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._closed:
                raise ValueError("the session is closed")
            work()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _take_over_in_child() -> None:
    """The threads that held these locks do not exist here."""
    for session in _sessions:
        if not session._lock.acquire(blocking=False):
            session._lock = threading.RLock()
        else:
            session._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_take_over_in_child)
