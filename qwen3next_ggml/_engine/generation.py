"""One reply in the making, and the calls that models and sessions have in common."""

import abc
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from .._base import checks
from .._native import Context
from .._text.messages import Message, check_messages
from .._text.prompts import Prompt, Prompter, TemplateOptions
from . import sampling
from .reply import FinishReason, Reply, TextBuilder, Timings
from .sequence import TokenSequence, check_room

if TYPE_CHECKING:
    from typing_extensions import Unpack

Pieces = Generator[str, None, None]


class Options(sampling.SamplingOptions, TemplateOptions, total=False):
    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


class Generation:
    """A checked request, and its reply so far. Whoever runs it evaluates each token it chooses."""

    def __init__(
        self,
        prompter: Prompter,
        defaults: dict[str, float],
        prompt: Prompt,
        options: Options,
        n_ctx: int,
    ) -> None:
        check_names(options, Options)
        max_tokens = options.get("max_tokens")
        wanted = n_ctx if max_tokens is None else checks.integer("max_tokens", max_tokens, 0, 2**63)
        stop = options.get("stop")
        self._text = TextBuilder(() if stop is None else stop)
        self.prompt = prompter.tokens(prompt, options)
        check_room(len(self.prompt) + min(wanted, 1), n_ctx)
        self.limit = min(wanted, n_ctx - len(self.prompt))
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._sampler = sampling.open_sampler(defaults, options, self.prompt, n_ctx)
        self.n_candidates = self._sampler.n_candidates
        self._describe = prompter.tokenizer.describe
        self._ignore_eos = options.get("ignore_eos", False)
        self._cached = self._evaluated = 0
        self._prompt_seconds = self.decode_seconds = 0.0

    def start(self, sequence: TokenSequence, marks: Collection[int]) -> str:
        """Evaluates what `sequence` lacks of the prompt, and returns the first piece."""
        began = time.perf_counter()
        self._cached = sequence.become(self.prompt, marks, self.n_candidates)
        self._evaluated = len(self.prompt) - self._cached
        piece = ""
        if self.limit:
            piece = self.sample(sequence.context, 0)
        else:
            self.finish_reason = "length"
        self._prompt_seconds = time.perf_counter() - began
        return piece

    def sample(self, context: Context, row: int) -> str:
        """Chooses the next token, and returns the text that it completes."""
        token = self._sampler.sample(context, row)
        info = self._describe(token)
        self.tokens.append(token)
        ended = info.ends_generation and not self._ignore_eos
        final = ended or len(self.tokens) == self.limit
        piece = self._text.add(b"" if ended or info.control else info.data, final)
        if ended or self._text.stopped:
            self.finish_reason = "stop"
        elif final:
            self.finish_reason = "length"
        if self.finish_reason:
            self._sampler.close()  # it may hold megabytes, and a batch keeps thousands of us
        return piece

    def reply(self) -> Reply:
        timings = Timings(
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached,
            evaluated_tokens=self._evaluated,
            generated_tokens=len(self.tokens),
            prompt_seconds=self._prompt_seconds,
            decode_seconds=self.decode_seconds,
        )
        return Reply(
            self._text.text, self.tokens.copy(), self.finish_reason or "cancelled", timings
        )


class Stream(Iterator[str]):
    """A reply's text, piece by piece. The model runs only while the next piece is asked for."""

    def __init__(self, generation: Generation, pieces: Pieces) -> None:
        self._generation = generation
        self._pieces = pieces

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """The reply so far. Until it is complete, its `finish_reason` is "cancelled"."""
        return self._generation.reply()

    def close(self) -> None:
        """Gives up the rest."""
        self._pieces.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class TextSource(abc.ABC):
    """Generation, for both a model and a session. Only what the last call lacked is evaluated."""

    def __init__(self, prompter: Prompter, defaults: dict[str, float]) -> None:
        self._prompter = prompter
        self._defaults = defaults

    @property
    @abc.abstractmethod
    def n_ctx(self) -> int:
        """How many tokens a prompt and its reply may have together."""

    def stream(self, prompt: Prompt, **options: "Unpack[Options]") -> Stream:
        """Continues a text, token ids or a list of messages, yielding whole characters."""
        generation = self._generation(prompt, options)
        return Stream(generation, self._run(generation))

    def generate(self, prompt: Prompt, **options: "Unpack[Options]") -> Reply:
        """Continues a text, token ids or a list of messages."""
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        return stream.reply

    def chat(self, messages: Sequence[Message], **options: "Unpack[Options]") -> Reply:
        """The assistant's next message, through the file's chat template."""
        return self.generate(check_messages(messages), **options)

    def _generation(self, prompt: Prompt, options: Options) -> Generation:
        return Generation(self._prompter, self._defaults, prompt, options, self.n_ctx)

    @abc.abstractmethod
    def _run(self, generation: Generation) -> Pieces: ...


def check_names(options: Mapping[str, object], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            names = ", ".join(sorted(known.__annotations__))
            raise TypeError(f"unknown option {name!r}; the options are {names}")
