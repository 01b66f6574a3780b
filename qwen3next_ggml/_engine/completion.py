"""The request behind a reply."""

from threading import RLock, current_thread, main_thread
from typing import NamedTuple

from .._native import NO_LOGITS, Context, Span, SpanResult
from ..errors import Error
from .branch import Branch, Limits
from .drafts import NO_DRAFTS, Drafter, DraftSettings
from .generation import Generation
from .requests import Progress, Request
from .streak import Streak

# A reply that nobody watches gathers about so many tokens, and then makes their text at once.
UNREAD_TOKENS = 64


class _Round(NamedTuple):
    """A reply's last step."""

    position: int = 0
    n_drafts: int = 0
    n_drafted: int = 0  # in all its steps
    n_accepted: int = 0  # in those before


class Completion(Request):
    """Continues a prompt. Afterwards its branch holds the reply but for its last token.

    Only the owner can tell whether a token breaks a grammar or completes a stop string. A reply
    that has either is held after each step that lands, and has drafts only in its owner's steps.
    """

    def __init__(
        self,
        generation: Generation,
        limits: Limits,
        drafts: DraftSettings | None,
        pinned: Branch | None = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(len(generation.prompt), limits, pinned, progress)
        self.awaited = 0 if generation.may_run_ahead else self.end
        self.generation = generation
        self.tokens = generation.prompt.copy()  # and then the reply's, as they are sampled
        self._last = self.end + generation.limit
        self._drafter = Drafter(drafts, self.tokens) if drafts else None
        self._round = _Round()
        self._unchecked: tuple[int, list[int]] | None = None  # a first row of logits, and drafts
        self._has_first_token = False
        self._text_lock = RLock()

    @property
    def _n_right(self) -> int:
        """Of the last step's drafts."""
        return min(max(self.end - self._round.position - 2, 0), self._round.n_drafts)

    def span(self, end: int, room: int, n_decoding: int, is_owners_step: bool) -> Span:
        generation, sequence, drafter = self.generation, self.branch.sequence, self._drafter
        position = len(self.branch.tokens)
        tokens = self.tokens[position:end]
        if end < self.end or not generation.limit:
            return Span(sequence, tokens, NO_LOGITS)
        is_decoding, drafts = len(tokens) == 1 and end > self.prompt_end, NO_DRAFTS
        room = min(room, self._last - end - 1)
        if drafter and is_decoding:
            drafter.note(self._n_right, self._round.n_drafts)
            if is_owners_step or generation.may_run_ahead:
                drafts = drafter.propose(room, n_decoding)
        if drafts.tokens or drafts.n_predicted:
            return Span(
                sequence,
                tokens + drafts.tokens,
                sampler=generation.sampler,
                samples=not generation.is_guided,
                is_tentative=True,
                n_predicted=drafts.n_predicted,
                n_imposed=drafts.n_imposed,
                n_draft_vocab=drafts.n_vocab,
            )

        if self._round.n_drafts:
            self._begin_round(position, 0)
        span = Span(sequence, tokens, sampler=generation.sampler, samples=True)
        if is_decoding and (not drafter or drafter.rests(n_decoding)):
            span.pack()
            last = position + min(room, UNREAD_TOKENS - 1)
            self.streak = Streak(span, self.tokens, last, generation.notability_test())
        return span

    def land(self, position: int, span: Span, result: SpanResult, context: Context) -> bool:
        generation, n_sampled = self.generation, result.n_sampled
        if self.streak and (position == self.streak.last or not n_sampled):
            self.end_streak()
        if span.is_tentative:
            self._land_drafts(position, span, result, context)
        elif n_sampled:
            self.tokens[position + len(span.tokens) :] = (result.sampled[0],)
            self.catch_up(self.tokens)
        else:
            self.branch.tokens[position:], self.position = span.tokens, position + len(span.tokens)

        if not span.samples:
            if self.position == self.end and not generation.limit:
                self.is_over = True
        elif self.end == self._last or (n_sampled and self.tokens[-1] in generation.end_tokens):
            self.is_over = True
        elif result.failed:
            generation.sampler.sample(context, result.first_row + n_sampled)
        elif not generation.may_run_ahead:
            self.awaited = self.end
        elif self._has_first_token and not generation.is_watched:
            return self.end - self.digested >= UNREAD_TOKENS
        return True

    def _land_drafts(self, position: int, span: Span, result: SpanResult, context: Context) -> None:
        drafts = list(result.drafts[0 : len(span.tokens) - 1 + span.n_predicted])
        evaluated, first = [span.tokens[0], *drafts], position + 1
        self._begin_round(position, len(drafts))
        if not self.generation.may_run_ahead:
            self._unchecked = (result.first_row, [] if span.samples else drafts)
        if not span.samples:
            self.branch.tokens[position:], self.position = evaluated, first + len(drafts)
            return
        sampled, end_tokens = list(result.sampled[0 : result.n_sampled]), self.generation.end_tokens
        if not end_tokens.isdisjoint(sampled):
            del sampled[1 + min(map(sampled.index, end_tokens.intersection(sampled))) :]
            context.keep(span.sequence, len(sampled))
        self.position = first + max(len(sampled) - 1, 0)
        self.branch.tokens[position:] = evaluated[: self.position - position]
        self.tokens[first:], self.end = sampled, first + len(sampled)

    def _begin_round(self, position: int, n_drafts: int) -> None:
        last = self._round
        if position != last.position:
            n_drafted, n_accepted = last.n_drafted + n_drafts, last.n_accepted + self._n_right
            self._round = _Round(position, n_drafts, n_drafted, n_accepted)

    def digest(self, context: Context) -> None:
        generation, was_over, end = self.generation, self.is_over, self.end
        try:
            with self._text_lock:
                self._accept_up_to(end)
                if self._unchecked and not self.is_cut_short:
                    end = self._check_drafts(context, *self._unchecked)
                if end != self.digested and generation.is_guided:
                    generation.prepare()
        except Exception as error:  # it ends this reply alone, unless a signal handler raised it
            if current_thread() is main_thread() and not isinstance(error, Error | ValueError):
                raise
            self.error, self.is_cut_short, was_over = error, True, True
        if self.start is not None:
            self._count(self.start)
        if was_over and not generation.limit and not self.is_cut_short:
            generation.finish_reason = "length"
        if was_over or generation.finish_reason:
            self.is_over = self.is_done = True
        self.digested, self._unchecked = end, None

    def read_unread(self) -> None:
        """Makes the text of the tokens that `digest` has left for later. Any thread may call it."""
        with self._text_lock:
            if self._has_first_token and not self.generation.takes_each_token:
                self._accept_up_to(len(self.tokens))

    def count_unread(self) -> None:
        """Brings a cancelled reply's timings up to date. Any thread may call it."""
        if self.start is not None:
            self.generation.sampled_tokens = len(self.tokens) - self.prompt_end
            self._count(self.start)

    def _accept_up_to(self, end: int) -> None:
        self.generation.accept_all(self.tokens[self.prompt_end + len(self.generation.tokens) : end])

    def _check_drafts(self, context: Context, first_row: int, drafts: list[int]) -> int:
        """Ends the owner's step: samples its rows if it has `drafts`, and keeps what is right."""
        generation = self.generation
        for row, draft in enumerate([*drafts, None] if drafts else [], first_row):
            generation.accept(token := generation.sampler.sample(context, row))
            if token != draft or generation.finish_reason:
                break
            generation.prepare()
        first, end = self._round.position + 1, self.prompt_end + len(generation.tokens)
        self.tokens[first:], self.end = generation.tokens[first - self.prompt_end :], end
        # If this is interrupted, the sequence says how many tokens it has.
        was_cut_short, self.is_cut_short = self.is_cut_short, True
        context.keep(self.branch.sequence, max(end - first, 1))
        del self.branch.tokens[max(end - 1, first) :]
        self.is_cut_short = was_cut_short
        return end

    def _count(self, start: int) -> None:
        generation = self.generation
        if not self._has_first_token:
            generation.cached_tokens = start
            generation.evaluated_tokens = max(min(self.position, self.prompt_end) - start, 0)
            generation.prompt_seconds = self.seconds
            self._has_first_token = bool(generation.tokens)
        else:
            generation.decode_seconds = self.seconds - generation.prompt_seconds
        if self.expert_uses:
            generation.expert_uses, generation.expert_hits = self.expert_uses, self.expert_hits
        if self._round.n_drafted:
            generation.drafted_tokens = self._round.n_drafted
            generation.accepted_tokens = self._round.n_accepted + self._n_right
