"""Says which tokens may come next, for a grammar and a reasoning budget."""

import enum
import re
from collections import deque
from collections.abc import Iterable

from .._text.constraints import Grammar
from .._text.grammars import reason_of
from .._text.replies import END_THINK, THINK
from .._text.vocabulary import Mask, Vocabulary
from ..errors import Error

_THINK, _END_THINK = THINK.encode(), END_THINK.encode()
_LONGEST_TAG = 300


class _Phase(enum.Enum):
    START = enum.auto()  # the model may yet begin to reason
    REASONING = enum.auto()
    TEXT = enum.auto()  # anything, until a call begins
    GRAMMAR = enum.auto()
    FREE = enum.auto()


class Guide:
    """Reasoning is free, but for its budget, and it cannot end the reply if a grammar waits."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: Grammar | None,
        tool_names: Iterable[str],
        budget: int | None,
        *,
        in_reasoning: bool,
        may_reason: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._budget = budget
        self._forced: deque[int] = deque()
        self._recent = b""
        self._mask = vocabulary.mask()
        self._answer_phase = _Phase.FREE
        self._reasoning_mask = None
        if grammar:
            self._open_matcher(grammar)
            self._answer_phase = _Phase.TEXT if grammar.awaits_call else _Phase.GRAMMAR
            self._reasoning_mask = ~vocabulary.mask(vocabulary.end_tokens)
            bare = (re.escape(f"<function={name}>".encode()) for name in tool_names)
            self._opener = re.compile(b"|".join([b"<tool_call>", *bare]))
        self._phase = self._answer_phase
        if in_reasoning or may_reason:
            self._phase = _Phase.REASONING if in_reasoning else _Phase.START

    def _open_matcher(self, grammar: Grammar) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        tokenizer = self._vocabulary.for_llguidance
        self._matcher = LLMatcher(tokenizer, grammar.source, log_level=0, limits=limits)
        self._address = self._mask.ctypes.data
        self._matcher.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
        if error := self._matcher.get_error():
            raise ValueError(f"The constraint cannot be enforced: {reason_of(error)}")

    @property
    def is_done(self) -> bool:
        return self._phase is _Phase.FREE and not self._forced

    def mask(self) -> Mask | None:
        """For the next token; None allows all. It lasts until the next call."""
        if self._phase is _Phase.REASONING and self._budget == 0:
            self._budget = None
            self._forced.extend(self._vocabulary.tags(f"\n{END_THINK}\n\n"))
        if self._forced:
            return self._vocabulary.mask([self._forced[0]])
        if self._phase is _Phase.REASONING:
            return self._reasoning_mask
        if self._answer_phase is not _Phase.GRAMMAR and self._phase is not _Phase.GRAMMAR:
            return None
        self._matcher.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
        if self._matcher.is_error():
            raise Error(f"The constraint failed: {reason_of(self._matcher.get_error())}")
        if self._phase is _Phase.START and len(think := self._vocabulary.tags(THINK)) == 1:
            self._mask |= self._vocabulary.mask(think)
        return self._mask

    def accept(self, token: int, data: bytes) -> None:
        """Takes a token that does not end the reply, and its text."""
        if self._forced:
            self._forced.popleft()
        if self._phase is _Phase.GRAMMAR:
            self._matcher.consume_token(token)  # an error shows in the next mask
            return
        if self._phase is _Phase.REASONING and self._budget:
            self._budget -= 1
        if not self.read(data):
            self._phase = _Phase.GRAMMAR
            self._matcher.consume_tokens(self._vocabulary.spell(self._recent))

    def read(self, data: bytes) -> bool:
        """Takes text that no mask has shaped. Returns whether the grammar allows it."""
        text = self._recent + data
        if self._phase is _Phase.START:
            first = text.lstrip()
            if first.startswith(_THINK):
                self._phase, text = _Phase.REASONING, first
            elif self._answer_phase is _Phase.GRAMMAR or not _THINK.startswith(first):
                self._phase = self._answer_phase
        if self._phase is _Phase.REASONING and _END_THINK in text:
            self._phase, text = self._answer_phase, text.partition(_END_THINK)[2]
        if self._phase is _Phase.TEXT:
            for opener in self._opener.finditer(text):
                if self._consume(call := text[opener.start() :]):
                    self._phase = _Phase.GRAMMAR
                    return True
                if opener[0] == b"<tool_call>":
                    self._recent = call
                    return False
        self._recent = text if self._phase is _Phase.GRAMMAR else text[-_LONGEST_TAG:]
        return self._phase is not _Phase.GRAMMAR or self._consume(text)

    def _consume(self, text: bytes) -> bool:
        tokens = self._vocabulary.spell(text)
        fits = self._matcher.validate_tokens(tokens) == len(tokens)
        return fits and self._matcher.consume_tokens(tokens)
