"""A model's weights on their devices."""

import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from . import _checks, _native, placement
from ._native import ContextOptions, ModelInfo
from .cores import default_threads
from .errors import ModelFileError
from .session import Session
from .state.sequence import Progress, TokenSequence
from .tokenizer import Tokenizer

KERNELS = ("auto", "portable", "chunked", "fused")
KV_TYPES = ("f16", "q8_0")
MAX_THREADS = 512  # ggml's limit
LONGEST_CONTEXT = 262_144  # of any published model; what fitting assumes for n_ctx=0
CHECKPOINT_BYTES = 1 << 30
CHECKPOINT_INTERVAL = 2048


class Model:
    """A GGUF file, loaded. Threads may share it."""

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
        checkpoint_bytes: int = CHECKPOINT_BYTES,
        progress: Progress | None = None,
    ) -> None:
        self.path = Path(os.fsdecode(path))
        n_cpu_moe = -1 if n_cpu_moe == "auto" else _checks.integer("n_cpu_moe", n_cpu_moe, 0)
        n_threads = default_threads() if n_threads is None else n_threads
        shares = () if tensor_split is None else tensor_split
        devices = placement.device_list(device, rpc or ())
        context = ContextOptions(
            n_ctx=LONGEST_CONTEXT,
            n_ubatch=placement.default_ubatch(devices, experts_in_ram=n_cpu_moe != 0),
            n_threads=_checks.integer("n_threads", n_threads, 1, MAX_THREADS),
        )
        self._checkpoint_bytes = _checkpoint_budget(checkpoint_bytes)
        self._progress = progress
        try:
            self._native = _native.Model(
                self.path,
                devices=",".join(devices),
                kernels=_checks.choice("kernels", kernels, KERNELS),
                context=_override(context, LONGEST_CONTEXT, n_ctx, n_ubatch, type_k, type_v),
                tensor_split=[_checks.number("tensor_split", share, 0) for share in shares],
                n_gpu_layers=_checks.integer("n_gpu_layers", n_gpu_layers, -1),
                n_cpu_moe=n_cpu_moe,
                progress=functools.partial(progress, "load") if progress else None,
            )
        except ModelFileError as error:
            raise ModelFileError(_diagnose(self.path) or str(error)) from None
        self.info: ModelInfo = self._native.info
        placed = placement.default_ubatch(self.info.devices.split(","), self.info.n_cpu_moe > 0)
        context = replace(context, n_ubatch=min(placed, context.n_ubatch))
        self._options = _override(context, self.info.n_ctx_train, n_ctx, n_ubatch, type_k, type_v)
        self._tokenizer = Tokenizer(self._native)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()

    @property
    def n_threads(self) -> int:
        return self._options.n_threads

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        return self._tokenizer.encode(text, special=special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = True) -> str:
        return self._tokenizer.decode(tokens, special=special)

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
        options = _override(self._options, self.info.n_ctx_train, n_ctx, n_ubatch, type_k, type_v)
        session = Session(self._sequence(options, checkpoint_bytes, checkpoint_interval))
        self._sessions.add(session)
        return session

    def close(self) -> None:
        self._native.close()
        for session in list(self._sessions):
            session.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sequence(
        self, options: ContextOptions, budget: int | None = None, interval: int | None = None
    ) -> TokenSequence:
        """The last slot of a new context."""
        budget = self._checkpoint_bytes if budget is None else _checkpoint_budget(budget)
        if interval is None:
            interval = max(CHECKPOINT_INTERVAL, options.n_ubatch)
        interval = _checks.integer("checkpoint_interval", interval, 1)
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
        options = replace(options, n_ctx=_checks.integer("n_ctx", n_ctx, 0) or n_ctx_train)
    if n_ubatch is not None:
        options = replace(options, n_ubatch=_checks.integer("n_ubatch", n_ubatch, 1))
    if type_k is not None:
        options = replace(options, type_k=_checks.choice("type_k", type_k, KV_TYPES))
    if type_v is not None:
        options = replace(options, type_v=_checks.choice("type_v", type_v, KV_TYPES))
    return options


def _checkpoint_budget(checkpoint_bytes: int) -> int:
    return _checks.integer("checkpoint_bytes", checkpoint_bytes, 0, 2**63)


def _diagnose(path: Path) -> str | None:
    from .gguf import diagnose

    return diagnose(path)
