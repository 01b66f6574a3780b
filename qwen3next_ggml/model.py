"""A model's weights on their devices."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._base import checks
from ._base.choices import KERNELS, KV_TYPES, MAX_THREADS
from ._base.cores import default_threads
from ._engine import budgets, placement, sampling
from ._engine.batch import finished_replies, of_prompt, run_batch
from ._engine.branch import Limits
from ._engine.completion import Completion
from ._engine.drafts import DraftChoice
from ._engine.generation import Generation, Options, check_names
from ._engine.reply import Reply
from ._engine.requests import Progress
from ._engine.rope import rope_overrides
from ._engine.service import Service
from ._engine.stream import TextSource
from ._native import ContextOptions, ModelInfo
from ._text.messages import Message
from ._text.prompts import Prompt, Prompter, TemplateOptions
from ._text.tokenizer import token_ids
from .errors import Error, ModelFileError
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_PARALLEL = 1024  # sequences in a native step
MAX_CONTEXT = 1 << 24
LONGEST_CONTEXT = 262_144  # of any published model; what fitting assumes for n_ctx=0
AUTO_CONTEXT = 65_536  # and for n_ctx="auto"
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
        moe_cache_bytes: int | None = None,
        rpc: str | Sequence[str] | None = None,
        tensor_split: Sequence[float] | None = None,
        n_ctx: int | Literal["auto"] = 32768,
        n_ubatch: int | None = None,
        type_k: str = "f16",
        type_v: str = "f16",
        rope_scaling: Mapping[str, Any] | None = None,
        checkpoint_bytes: int = CHECKPOINT_BYTES,
        n_parallel: int = 16,
        cache_bytes: int | None = None,
        draft: str = "auto",
        draft_model: str | os.PathLike[str] | None = None,
        draft_max: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.path = Path(os.fsdecode(path))
        n_cpu_moe = -1 if n_cpu_moe == "auto" else checks.integer("n_cpu_moe", n_cpu_moe, 0)
        n_threads = default_threads() if n_threads is None else n_threads
        shares = () if tensor_split is None else tensor_split
        devices = placement.device_list(device, rpc or ())
        context = ContextOptions(
            n_ctx=AUTO_CONTEXT,
            n_ubatch=placement.default_ubatch(devices, experts_in_ram=n_cpu_moe != 0),
            n_threads=checks.integer("n_threads", n_threads, 1, MAX_THREADS),
        )
        self._checkpoint_bytes = _checkpoint_budget(checkpoint_bytes)
        self.n_parallel = checks.integer("n_parallel", n_parallel, 1, MAX_PARALLEL)
        if cache_bytes is not None:
            cache_bytes = checks.integer("cache_bytes", cache_bytes, 0, 2**63)
        if moe_cache_bytes is not None:
            moe_cache_bytes = checks.integer("moe_cache_bytes", moe_cache_bytes, 0, 2**63 - 1)
        choice = DraftChoice.checked(draft, draft_model, draft_max)
        given_ctx = None if n_ctx == "auto" else n_ctx
        self._progress = progress
        try:
            self._native = _native.Model(
                self.path,
                devices=",".join(devices),
                kernels=checks.choice("kernels", kernels, KERNELS),
                context=_override(context, LONGEST_CONTEXT, given_ctx, n_ubatch, type_k, type_v),
                tensor_split=[checks.number("tensor_split", share, 0) for share in shares],
                n_gpu_layers=checks.integer("n_gpu_layers", n_gpu_layers, -1),
                n_cpu_moe=n_cpu_moe,
                moe_cache_bytes=-1 if moe_cache_bytes is None else moe_cache_bytes,
                rope=rope_overrides(rope_scaling),
                load_draft=choice.wants_block,
                draft_path=draft_model,
                progress=functools.partial(progress, "load") if progress else None,
            )
        except ModelFileError as error:
            raise ModelFileError(_diagnose(self.path) or str(error)) from None
        self.info: ModelInfo = self._native.info
        placed = placement.default_ubatch(self.info.devices.split(","), self.info.n_cpu_moe > 0)
        context = replace(
            context,
            n_ctx=budgets.longest_context(self.info),
            n_ubatch=min(placed, context.n_ubatch),
        )
        self._options = _override(
            context, self.info.n_ctx_train, given_ctx, n_ubatch, type_k, type_v
        )
        self._limits = self._limits_for(self._options)
        costs = budgets.step_costs(self.info, kernels, self.n_threads)
        self._drafts = choice.settings(self.info, costs, self.path)
        super().__init__(
            Prompter(self._native),
            sampling.defaults(self._native.metadata),
            budgets.open_scheduler(
                self._native, self._limits, self.n_threads, self.n_parallel, cache_bytes
            ),
        )
        self.scheduler = Service(
            self._scheduler, functools.partial(Completion, limits=self._limits, drafts=self._drafts)
        )

    @property
    def n_ctx(self) -> int:
        return self._options.n_ctx

    @property
    def n_threads(self) -> int:
        return self._options.n_threads

    @property
    def chat_template(self) -> str:
        """The file's Jinja source, which is empty if it has none."""
        return self._prompter.template({})

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """The settings that a call gets if it gives none."""
        return self._defaults.copy()

    def token_bytes(self, token: int) -> bytes:
        """Its spelling, which may hold part of a character."""
        return self._prompter.tokenizer.describe(*token_ids([token], self.info.n_vocab)).data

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

    def prepare(self, prompt: Prompt, **options: "Unpack[Options]") -> Generation:
        """A checked request, for the server to submit to `scheduler`."""
        return self._generation(prompt, options)

    def impose_acceptance(self, tokens_per_round: float) -> None:
        """For benchmarks: drafts are computed, but accepted at random, which ruins the text."""
        if not self._drafts:
            raise ValueError("--spec-synth-len needs drafts, but they are turned off")
        self._drafts.impose(tokens_per_round)

    def iter_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        n_parallel: int | None = None,
        **options: "Unpack[Options]",
    ) -> Iterator[tuple[int, Reply | Exception]]:
        """Yields each prompt's index as it finishes, with its reply or its error."""
        generations, errors = self._batch(_listed(prompts), options)
        results = run_batch(self._scheduler, generations, self._completion, self._width(n_parallel))
        return (result for part in (errors.items(), results) for result in part)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        n_parallel: int | None = None,
        **options: "Unpack[Options]",
    ) -> list[Reply]:
        """As `generate` for each prompt. What it raises has the finished ones as `replies`."""
        prompts = _listed(prompts)
        generations: dict[int, Generation] = {}
        try:
            width = self._width(n_parallel)
            generations, errors = self._batch(prompts, options)
            if not errors:
                results = run_batch(self._scheduler, generations, self._completion, width)
                with contextlib.closing(results):
                    errors = {i: error for i, error in results if isinstance(error, Exception)}
            if errors:
                raise of_prompt(min(errors), errors[min(errors)])
        except BaseException as error:
            replies = finished_replies(generations, len(prompts))
            error.replies = replies  # type: ignore[attr-defined]
            raise
        return [generation.reply() for generation in generations.values()]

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
        limits = self._limits_for(options, checkpoint_bytes, checkpoint_interval)
        return Session(
            self._prompter, self._defaults, self._scheduler, limits, self._drafts, self._progress
        )

    def close(self) -> None:
        """Frees the weights, and closes the model's sessions."""
        self._native.close()
        self._scheduler.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _completion(self, generation: Generation) -> Completion:
        return Completion(generation, self._limits, self._drafts, progress=self._progress)

    def _width(self, n_parallel: int | None) -> int:
        if n_parallel is None:
            return self.n_parallel
        return min(checks.integer("n_parallel", n_parallel, 1), MAX_PARALLEL)

    def _batch(
        self, prompts: list[Prompt], options: Options
    ) -> tuple[dict[int, Generation], dict[int, Exception]]:
        check_names(options, Options)
        generations: dict[int, Generation] = {}
        errors: dict[int, Exception] = {}
        for index, prompt in enumerate(prompts):
            try:
                generations[index] = self._generation(prompt, options)
            except (Error, TypeError, ValueError) as error:
                errors[index] = error
        return generations, errors

    def _limits_for(
        self, options: ContextOptions, budget: int | None = None, interval: int | None = None
    ) -> Limits:
        budget = self._checkpoint_bytes if budget is None else _checkpoint_budget(budget)
        if interval is None:
            interval = max(CHECKPOINT_INTERVAL, options.n_ubatch)
        return Limits(
            n_ctx=checks.integer("n_ctx", options.n_ctx, 1, MAX_CONTEXT),
            n_ubatch=options.n_ubatch,
            types=(options.type_k, options.type_v),
            n_checkpoints=budget // max(self.info.state_bytes, 1),
            interval=checks.integer("checkpoint_interval", interval, 1),
        )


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


def _listed(prompts: Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string")
    return list(prompts)


def _checkpoint_budget(checkpoint_bytes: int) -> int:
    return checks.integer("checkpoint_bytes", checkpoint_bytes, 0, 2**63)


def _diagnose(path: Path) -> str | None:
    from .gguf.diagnosis import diagnose

    return diagnose(path)
