"""A model's weights on their devices."""

import collections
import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._base import checks
from ._base.choices import KERNELS, KV_TYPES, MAX_THREADS
from ._base.cores import default_threads
from ._engine import placement, sampling
from ._engine.batch import run_batch
from ._engine.generation import Generation, Options, Pieces, TextSource, check_names
from ._engine.reply import Reply
from ._engine.rope import rope_overrides
from ._engine.sequence import Progress, TokenSequence
from ._native import ContextOptions, ModelInfo
from ._text.messages import Message
from ._text.prompts import Prompt, Prompter, TemplateOptions
from .errors import DeviceError, ModelFileError
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

_log = logging.getLogger("qwen3next_ggml")

MAX_SLOTS = 1024  # in one native context
LONGEST_CONTEXT = 262_144  # of any published model; what fitting assumes for n_ctx=0
CHECKPOINT_BYTES = 1 << 30
CHECKPOINT_INTERVAL = 2048


class Model(TextSource):
    """A GGUF file, loaded. Threads may share it. docs/library.md describes the arguments."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | Sequence[str] = "auto",
        kernels: str = "auto",
        n_threads: int | None = None,
        n_cpu_moe: int | Literal["auto"] = 0,
        *,
        n_gpu_layers: int = -1,
        rpc: str | Sequence[str] | None = None,
        tensor_split: Sequence[float] | None = None,
        n_ctx: int = 32768,
        n_ubatch: int | None = None,
        type_k: str = "f16",
        type_v: str = "f16",
        rope_scaling: Mapping[str, Any] | None = None,
        checkpoint_bytes: int = CHECKPOINT_BYTES,
        progress: Progress | None = None,
    ) -> None:
        self.path = Path(os.fsdecode(path))
        n_cpu_moe = -1 if n_cpu_moe == "auto" else checks.integer("n_cpu_moe", n_cpu_moe, 0)
        n_threads = default_threads() if n_threads is None else n_threads
        shares = () if tensor_split is None else tensor_split
        devices = placement.device_list(device, rpc or ())
        context = ContextOptions(
            n_ctx=LONGEST_CONTEXT,
            n_ubatch=placement.default_ubatch(devices, experts_in_ram=n_cpu_moe != 0),
            n_threads=checks.integer("n_threads", n_threads, 1, MAX_THREADS),
        )
        self._checkpoint_bytes = _checkpoint_budget(checkpoint_bytes)
        self._progress = progress
        try:
            self._native = _native.Model(
                self.path,
                devices=",".join(devices),
                kernels=checks.choice("kernels", kernels, KERNELS),
                context=_override(context, LONGEST_CONTEXT, n_ctx, n_ubatch, type_k, type_v),
                tensor_split=[checks.number("tensor_split", share, 0) for share in shares],
                n_gpu_layers=checks.integer("n_gpu_layers", n_gpu_layers, -1),
                n_cpu_moe=n_cpu_moe,
                rope=rope_overrides(rope_scaling),
                progress=functools.partial(progress, "load") if progress else None,
            )
        except ModelFileError as error:
            raise ModelFileError(_diagnose(self.path) or str(error)) from None
        self.info: ModelInfo = self._native.info
        placed = placement.default_ubatch(self.info.devices.split(","), self.info.n_cpu_moe > 0)
        context = replace(context, n_ubatch=min(placed, context.n_ubatch))
        self._options = _override(context, self.info.n_ctx_train, n_ctx, n_ubatch, type_k, type_v)
        super().__init__(Prompter(self._native), sampling.defaults(self._native.metadata))
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._sessions_lock = threading.Lock()
        self._idle: collections.deque[Session] = collections.deque(maxlen=1)

    @property
    def n_ctx(self) -> int:
        return self._options.n_ctx

    @property
    def n_threads(self) -> int:
        return self._options.n_threads

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        """`special` turns spellings such as <|im_end|> into control tokens. No BOS is added."""
        return self._prompter.tokenizer.encode(text, special=special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """`special` spells control tokens out; otherwise they are left out."""
        return self._prompter.tokenizer.decode(tokens, special=special)

    def render_chat(self, messages: Sequence[Message], **options: "Unpack[TemplateOptions]") -> str:
        """The text that `chat` continues."""
        check_names(options, TemplateOptions)
        return self._prompter.render(messages, options)

    def generate_batch(
        self, prompts: Iterable[Prompt], *, n_parallel: int = 16, **options: "Unpack[Options]"
    ) -> list[Reply]:
        """As `generate` for each prompt, with up to `n_parallel` of them decoded in one step."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not one string")
        n_parallel = checks.integer("n_parallel", n_parallel, 1)
        generations = [self._generation(prompt, options) for prompt in prompts]
        width = min(n_parallel, len(generations), self._options.n_ubatch, MAX_SLOTS - 1)
        while width and not self._run_batch(generations, width):
            width //= 2
        if not width:  # fitting leaves room for one session, and a batch needs two slots
            for generation in generations:
                collections.deque(self._run(generation), maxlen=0)
        return [generation.reply() for generation in generations]

    def session(
        self,
        n_ctx: int | None = None,
        n_ubatch: int | None = None,
        *,
        type_k: str | None = None,
        type_v: str | None = None,
        checkpoint_bytes: int | None = None,
        checkpoint_interval: int | None = None,
    ) -> Session:
        """A new, empty sequence. Arguments that are left out take the model's values."""
        options = _override(self._options, self.info.n_ctx_train, n_ctx, n_ubatch, type_k, type_v)
        sequence = self._sequence(options, checkpoint_bytes, checkpoint_interval)
        session = Session(sequence, self._prompter, self._defaults)
        with self._sessions_lock:
            self._sessions.add(session)
        return session

    def close(self) -> None:
        """Frees the weights, and closes the model's sessions."""
        self._native.close()
        with self._sessions_lock:
            sessions = list(self._sessions)
        for session in sessions:
            session.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, generation: Generation) -> Pieces:
        """Borrows the session that served the last call; if that is busy, makes another."""
        try:
            session = self._idle.pop()
        except IndexError:
            session = self.session()
        try:
            yield from session._run(generation)
        finally:
            self._idle.append(session)

    def _run_batch(self, generations: Sequence[Generation], width: int) -> bool:
        """Returns False, with nothing generated, if `width` sequences do not fit in memory."""
        n_ctx = max(len(generation.prompt) + generation.limit for generation in generations)
        options = replace(self._options, n_ctx=n_ctx, n_slots=width + 1)
        try:
            # Only the forks between prompts are ever returned to, so no interval falls due.
            sequence = self._sequence(options, interval=n_ctx)
            with sequence.context:
                run_batch(generations, sequence)
        except DeviceError as error:
            if any(generation.tokens for generation in generations):
                raise
            _log.warning("A batch of %d does not fit, so a narrower one follows. %s", width, error)
            return False
        return True

    def _sequence(
        self, options: ContextOptions, budget: int | None = None, interval: int | None = None
    ) -> TokenSequence:
        """The last slot of a new context."""
        budget = self._checkpoint_bytes if budget is None else _checkpoint_budget(budget)
        if interval is None:
            interval = max(CHECKPOINT_INTERVAL, options.n_ubatch)
        interval = checks.integer("checkpoint_interval", interval, 1)
        context = _native.Context(self._native, options)
        return TokenSequence(context, options.n_slots - 1, budget, interval, self._progress)


def _override(
    options: ContextOptions,
    n_ctx_train: int,
    n_ctx: int | None,
    n_ubatch: int | None,
    type_k: str | None,
    type_v: str | None,
) -> ContextOptions:
    """`options`, with those that the caller gave checked and put in."""
    if n_ctx is not None:
        options = replace(options, n_ctx=checks.integer("n_ctx", n_ctx, 0) or n_ctx_train)
    if n_ubatch is not None:
        options = replace(options, n_ubatch=checks.integer("n_ubatch", n_ubatch, 1))
    if type_k is not None:
        options = replace(options, type_k=checks.choice("type_k", type_k, KV_TYPES))
    if type_v is not None:
        options = replace(options, type_v=checks.choice("type_v", type_v, KV_TYPES))
    return options


def _checkpoint_budget(checkpoint_bytes: int) -> int:
    return checks.integer("checkpoint_bytes", checkpoint_bytes, 0, 2**63)


def _diagnose(path: Path) -> str | None:
    from .gguf.diagnosis import diagnose

    return diagnose(path)
