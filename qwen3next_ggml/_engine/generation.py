"""One reply in the making."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from .._base import checks
from .._text.constraints import ConstraintOptions, Constraints
from .._text.messages import plain
from .._text.prompts import Prompt, Prompter, TemplateOptions, is_chat
from .._text.replies import Expectations, ReplyParser
from .._text.tools import read_tools
from .._text.turn import Turn
from . import sampling
from .branch import check_room
from .events import ContentText, Event, Logprob, Piece, ReasoningText, TokenLogprobs
from .guide import Guide
from .marks import find_landmarks
from .reply import FinishReason, Reply, TextBuilder, Timings

# Only a tag's last byte takes the parser into or out of the reasoning.
_END_OF_TAG = frozenset(b">")


class Options(sampling.SamplingOptions, TemplateOptions, ConstraintOptions, total=False):
    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


class Generation:
    """A checked request, and its reply so far.

    Whoever runs it has `sampler` choose each token, passes that to `accept`, and sets the counters.
    `events` and `reply` may be read on another thread.
    """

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
        self.error: Exception | None = None  # where a service has ended it instead
        self.events: deque[Event] = deque()  # complete once `finish_reason` is set
        self.is_watched = True  # otherwise its text may come late, and in longer pieces
        self.cached_tokens = self.evaluated_tokens = 0
        self.sampled_tokens = 0  # where it was cancelled before it had accepted them all
        self.drafted_tokens = self.accepted_tokens = 0
        self.expert_uses = self.expert_hits = 0
        self.prompt_seconds = self.decode_seconds = 0.0
        self._reasoning_tokens = 0
        self._piece_ends = [0]  # the number of tokens before any piece, and after each
        self._describe = prompter.tokenizer.describe
        self._token_test = prompter.tokenizer.token_test
        self.landmarks = find_landmarks(self.prompt, self._describe)
        self.end_tokens = prompter.vocabulary.end_tokens
        self._logprobs: list[TokenLogprobs] | None = None if options.get("logprobs") is None else []

        constraints = Constraints(options, read_tools(plain(options.get("tools"))))
        turn = Turn.of(self.prompt, self._describe)
        self._guide = _open_guide(prompter, options, constraints, turn, is_chat(prompt))
        expected = Expectations(
            constraints.tools,
            in_reasoning=turn.in_reasoning,
            resumed=bool(turn.written),
            single_call=constraints.single_call,
            exact_calls=constraints.has_grammar,
            fixed_content=constraints.fixes_content,
        )
        self._parser = ReplyParser(expected, self.events.append)
        self._needs_each_token = expected.single_call or self._logprobs is not None
        self._is_plain = not (stop or self._needs_each_token)
        self.sampler = sampling.open_sampler(
            defaults,
            options,
            self.prompt,
            n_ctx=n_ctx,
            n_vocab=prompter.vocabulary.size,
            banned=_banned_tokens(prompter, options),
        )

    @property
    def is_guided(self) -> bool:
        """Whether `prepare` must come before the next sample. Once false, it stays so."""
        return self._guide is not None

    @property
    def may_run_ahead(self) -> bool:
        """Whether its sampler can go on before `accept` has seen the last token."""
        return self._is_plain and self._guide is None

    @property
    def takes_each_token(self) -> bool:
        """Whether `accept` must follow every step."""
        return self.is_watched or self._needs_each_token or self._guide is not None

    def notability_test(self) -> Callable[[int], bool]:
        """A test of whether a token must be accepted before the next step."""
        if self.takes_each_token:
            return _always
        if last_bytes := self._text.last_bytes:
            return self._token_test(last_bytes)
        return self.end_tokens.__contains__

    def prepare(self) -> None:
        """Tells the sampler which tokens may come next. It raises if a grammar gets too costly."""
        if self._guide:
            self.sampler.set_mask(self._guide.mask())
            if self._guide.is_done:
                self._guide = None

    def accept(self, token: int) -> None:
        """Takes the sampler's next choice."""
        info = self._describe(token)
        self.tokens.append(token)
        self._reasoning_tokens += self._parser.in_reasoning
        if self._logprobs is not None:
            self._logprobs.append(logprobs := self._take_logprobs())
            self.events.append(logprobs)
        ended = info.ends_generation
        is_last = ended or len(self.tokens) == self.limit
        data = b"" if ended or info.control else info.data
        self._add_text(data, is_last)
        if ended or self._text.stop_string is not None:
            self._finish("stop")
        elif self._parser.has_its_call:
            self._add_text(b"", is_last=True)
            self._finish("stop")
        elif is_last:
            self._finish("length")
        elif self._guide:
            self._guide.accept(token, data)

    def accept_all(self, tokens: list[int]) -> None:
        """Takes the sampler's choices, until one ends the reply."""
        if self.finish_reason:
            return
        is_bulk = len(tokens) > 1 and not self.takes_each_token
        for token in self._skim(tokens) if is_bulk else tokens:
            self.accept(token)
            if self.finish_reason:
                break

    def _skim(self, tokens: list[int]) -> Iterator[int]:
        """Yields the tokens that may end the reply or a tag, and takes those between in bulk."""
        is_pivot = self._token_test(self._text.last_bytes | _END_OF_TAG)
        pivots = itertools.compress(itertools.count(), map(is_pivot, tokens[:-1]))
        start = 0
        for pivot in [*pivots, len(tokens) - 1]:
            # Text that is held back may have the end of a tag, which any token may release.
            while start < pivot and self._text.is_holding:
                yield tokens[start]
                start += 1
            if start < pivot:
                self._add_run(tokens[start:pivot])
            yield tokens[pivot]
            start = pivot + 1

    def _add_run(self, tokens: list[int]) -> None:
        data = b"".join([info.data for info in map(self._describe, tokens) if not info.control])
        self.tokens += tokens
        self._reasoning_tokens += len(tokens) * self._parser.in_reasoning
        self._add_text(data, is_last=False)

    def _take_logprobs(self) -> TokenLogprobs:
        (token, logprob), *best = self.sampler.take_logprobs()
        top = tuple(Logprob(other, self._describe(other).data, value) for other, value in best)
        return TokenLogprobs(token, self._describe(token).data, logprob, top)

    def _add_text(self, data: bytes, is_last: bool) -> None:
        if piece := self._text.add(data, is_last):
            self._piece_ends.append(len(self.tokens))
            self.events.append(Piece(piece))
            self._parser.feed(piece)

    def _finish(self, reason: FinishReason) -> None:
        self._parser.finish(cut_off=reason == "length")
        # They may hold megabytes, and a batch keeps thousands of us.
        self.sampler.close()
        self._guide = None
        self.finish_reason = reason

    def reply(self) -> Reply:
        reason = self.finish_reason or "cancelled"  # first, as the rest is complete once it is set
        parsed = self._parser.result()
        timings = Timings(
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            evaluated_tokens=self.evaluated_tokens,
            generated_tokens=max(len(self.tokens), self.sampled_tokens),
            prompt_seconds=self.prompt_seconds,
            decode_seconds=self.decode_seconds,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            reasoning_tokens=self._reasoning_tokens,
            expert_uses=self.expert_uses,
            expert_hits=self.expert_hits,
        )
        return Reply(
            self._text.text,
            self.tokens.copy(),
            reason,
            timings,
            content=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
            logprobs=None if self._logprobs is None else self._logprobs.copy(),
            stop_string=self._text.stop_string,
        )

    def reply_as_read(self) -> Reply:
        """Without the tokens of which nothing has been taken from `events`, as after drafts."""
        reply, events = self.reply(), self.events.copy()
        first = Piece if self._logprobs is None else TokenLogprobs  # of a token's events
        unread = list(itertools.dropwhile(lambda event: not isinstance(event, first), events))
        if not unread:
            return reply

        def as_read(text: str, kind: type[Piece | ContentText | ReasoningText]) -> str:
            return text.removesuffix("".join(e.text for e in unread if isinstance(e, kind)))

        n_unread = sum(isinstance(event, first) for event in unread)
        n_tokens = self._piece_ends[-1 - n_unread] if first is Piece else -n_unread
        return Reply(
            as_read(reply.text, Piece),
            reply.tokens[:n_tokens],
            "cancelled",
            reply.timings,
            content=as_read(reply.content, ContentText),
            reasoning=reply.reasoning and as_read(reply.reasoning, ReasoningText),
            tool_calls=[call for call in reply.tool_calls if call not in unread],
            logprobs=reply.logprobs and reply.logprobs[:n_tokens],
        )


def _always(token: int) -> bool:
    return True


def _open_guide(
    prompter: Prompter, options: Options, constraints: Constraints, turn: Turn, is_chat: bool
) -> Guide | None:
    template = prompter.template(options)
    is_fresh = not turn.has_reasoning and not turn.written
    grammar, may_reason = None, is_fresh
    if constraints.has_grammar:
        # Only a template with this switch leaves it to the model to open its reasoning.
        may_reason = is_fresh and is_chat and "enable_thinking" in template
        after_reasoning = turn.in_reasoning or may_reason
        grammar = constraints.grammar(xml="<function=" in template, after_reasoning=after_reasoning)
    elif constraints.reasoning_budget is None or not (turn.in_reasoning or may_reason):
        return None
    prompter.tokenizer.require()
    guide = Guide(
        prompter.vocabulary,
        grammar,
        constraints.tools,
        constraints.reasoning_budget,
        in_reasoning=turn.in_reasoning,
        may_reason=may_reason,
    )
    if options.get("continue_final_message") and not guide.read(turn.written.encode()):
        raise ValueError("the final message, which is to be continued, breaks the constraint")
    return guide


def _banned_tokens(prompter: Prompter, options: Options) -> list[int]:
    banned = sorted(prompter.vocabulary.end_tokens) if options.get("ignore_eos") else []
    if options.get("tools") and options.get("tool_choice") == "none":
        opener = prompter.vocabulary.tags("<tool_call>")
        return banned + opener if len(opener) == 1 else banned
    return banned


def check_names(options: Mapping[str, object], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            names = ", ".join(sorted(known.__annotations__))
            raise TypeError(f"unknown option {name!r}; the options are {names}")
