"""The request behind a reply."""

from typing import NamedTuple

from .._native import LAST_LOGITS, NO_LOGITS, Context, Span, SpanResult
from .branch import Branch, Limits
from .drafts import NO_DRAFTS, Drafter, DraftSettings
from .generation import Generation
from .requests import Progress, Request


class _Round(NamedTuple):
    """A reply's last step."""

    position: int = 0
    n_drafts: int = 0
    n_drafted: int = 0  # in all its steps
    n_accepted: int = 0  # in those before


class Completion(Request):
    """Continues a prompt. Afterwards its branch holds the reply but for its last token.

    Only the owner can tell where a token breaks a grammar or completes a stop string. A reply that
    has either is held after each step, and has drafts only in the steps that its owner runs.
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
        self.generation = generation
        self.tokens = generation.prompt.copy()  # and then the reply's, as they are sampled
        self._last = self.end + generation.limit
        self._drafter = Drafter(drafts, self.tokens) if drafts else None
        self._round = _Round()
        self._digested = 0
        self._unchecked: tuple[int, list[int]] | None = None  # a first row of logits, and drafts
        self._has_first_token = False

    @property
    def is_held(self) -> bool:
        return not self.generation.may_run_ahead and self._digested != self.end

    @property
    def _n_right(self) -> int:
        """Of the last step's drafts."""
        return min(max(self.end - self._round.position - 2, 0), self._round.n_drafts)

    def span(self, end: int, room: int, n_decoding: int, is_owners_step: bool) -> Span:
        generation, sequence = self.generation, self.branch.sequence
        tokens = self.tokens[len(self.branch.tokens) : end]
        if end < self.end or not generation.limit:
            return Span(sequence, tokens, NO_LOGITS)
        drafts = NO_DRAFTS
        if self._drafter and len(tokens) == 1 and end > self.prompt_end:
            self._drafter.note(self._n_right, self._round.n_drafts)
            if is_owners_step or generation.may_run_ahead:
                drafts = self._drafter.propose(min(room, self._last - end - 1), n_decoding)
        guesses, n_predicted, n_imposed, n_vocab = drafts
        tentative = bool(guesses or n_predicted)
        samples = not (tentative and generation.is_guided)
        sampler = generation.sampler
        return Span(
            sequence,
            tokens + guesses,
            LAST_LOGITS,
            sampler,
            samples,
            tentative,
            n_predicted,
            n_imposed,
            n_vocab,
        )

    def land(self, position: int, span: Span, result: SpanResult, context: Context) -> None:
        evaluated, drafts, last = span.tokens, [], self._round
        if span.is_tentative:
            drafts = list(result.drafts[0 : len(evaluated) - 1 + span.n_predicted])
            evaluated = [evaluated[0], *drafts]
        if (drafts or last.n_drafts) and position != last.position:
            n_drafted, n_accepted = last.n_drafted + len(drafts), last.n_accepted + self._n_right
            self._round = _Round(position, len(drafts), n_drafted, n_accepted)
        if drafts and not self.generation.may_run_ahead:
            self._unchecked = (result.first_row, [] if span.samples else drafts)
        if not span.samples:
            self.branch.tokens[position:], self.position = evaluated, position + len(evaluated)
            if self.position == self.end and not self.generation.limit:
                self.is_over = True
            return

        sampled, end_tokens = list(result.sampled[0 : result.n_sampled]), self.generation.end_tokens
        has_ended = not end_tokens.isdisjoint(sampled)
        if has_ended and drafts:
            del sampled[1 + min(map(sampled.index, end_tokens.intersection(sampled))) :]
            context.keep(span.sequence, len(sampled))
        first = position + len(evaluated) - len(drafts)
        self.position = first + max(len(sampled) - 1, 0)
        self.branch.tokens[position:] = evaluated[: self.position - position]
        self.tokens[first:], self.end = sampled, first + len(sampled)
        if has_ended or self.end == self._last:
            self.is_over = True
        elif result.failed:
            self.generation.sampler.sample(context, result.first_row + result.n_sampled)

    def digest(self, context: Context) -> None:
        generation, was_over, end = self.generation, self.is_over, self.end
        try:
            for token in self.tokens[self.prompt_end + len(generation.tokens) : end]:
                if not generation.finish_reason:
                    generation.accept(token)
            if self._unchecked and not self.is_cut_short:
                end = self._check_drafts(context, *self._unchecked)
            if end != self._digested and generation.is_guided:
                generation.prepare()
        except Exception as error:  # it ends this reply alone
            self.error, self.is_cut_short, was_over = error, True, True
        if self.start is not None:
            self._count(self.start)
        if was_over and not generation.limit and not self.is_cut_short:
            generation.finish_reason = "length"
        if was_over or generation.finish_reason:
            self.is_over = self.is_done = True
        self._digested, self._unchecked = end, None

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
