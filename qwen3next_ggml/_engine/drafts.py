"""Guesses at a reply's next tokens, and how many of them are worth checking.

Nothing here reads a clock, so the same request takes the same steps.
"""

import functools
import random
import sys
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._base import checks
from .._base.choices import DRAFTS
from .._native import MAX_DRAFTS, ModelInfo
from ..errors import ModelFileError

MAX_SEQUENCES = 8  # with more, a step is bound by arithmetic, and drafts only add to that
MAX_ROWS = 32
SHORT_MATCH, LONG_MATCH = 3, 12  # tokens that the end of a text shares with an earlier place
WORTHWHILE = 1.05  # the least gain that is not noise
MEMORY = 0.9  # the weight that a round of drafts leaves to those before it
FIRST_PAUSE, LONGEST_PAUSE = 32, 256  # steps until a block that guessed badly gets another try
IMPOSED_DRAFTS = 3

# Most of a draft's time goes to the output matrix, and a vocabulary lists common tokens first. So
# the block reads only as many rows as all but RARE_TOKENS of the last RECENT_TOKENS lie in.
VOCAB_STEP, RECENT_TOKENS, RARE_TOKENS = 1 << 15, 256, 2


class Costs(NamedTuple):
    """As fractions of a lone token's step."""

    batching: float  # of a step's second row: a lone token has kernels of its own
    row: float  # of each row after the first
    prediction: float  # of a pass through the prediction block


@dataclass
class DraftSettings:
    from_block: bool
    from_context: bool
    most: int | None
    costs: Costs
    imposed_length: float | None = None  # for benchmarks: tokens a round, whatever the drafts are

    def impose(self, length: float) -> None:
        most = self.most or IMPOSED_DRAFTS
        name = f"--spec-synth-len, with --spec-draft-n-max {most},"
        self.imposed_length = checks.number(name, length, 1, most + 1)


class DraftChoice(NamedTuple):
    """What the user has asked for."""

    kind: str
    most: int | None

    @classmethod
    def checked(cls, kind: str, model: object, most: int | None) -> "DraftChoice":
        most = None if most is None else min(checks.integer("draft_max", most, 0), MAX_DRAFTS)
        choice = cls(checks.choice("draft", kind, DRAFTS), most)
        if model is not None and kind not in ("auto", "mtp"):
            raise ValueError(
                f"draft_model (-md) is given, but draft={kind!r} (--spec-type) would not use it"
            )
        return choice._replace(kind="none") if most == 0 else choice

    @property
    def wants_block(self) -> bool:
        return self.kind in ("auto", "mtp")

    def settings(self, info: ModelInfo, costs: Costs, path: Path) -> DraftSettings | None:
        if self.kind == "mtp" and not info.has_prediction_block:
            raise ModelFileError(
                f"{path.name} has no prediction block. Give its mtp-*.gguf as draft_model (-md), "
                'or use draft="ngram" (--spec-type ngram-simple).'
            )
        if self.kind == "none":
            return None
        from_context = self.kind != "mtp" and info.n_vocab <= sys.maxunicode  # see `_find_match`
        return DraftSettings(info.has_prediction_block, from_context, self.most, costs)


class Drafts(NamedTuple):
    tokens: list[int]  # from the context
    n_predicted: int = 0
    n_imposed: int = -1
    n_vocab: int = 0  # of the first tokens, which the block chooses from; or all


NO_DRAFTS = Drafts([])


class _Acceptance:
    """The chance that a draft is right if those before it were, from the last rounds."""

    def __init__(self, chance: float) -> None:
        self._right, self._checked = 2 * chance, 2.0

    @property
    def percent(self) -> int:
        return round(100 * self._right / self._checked)

    def note(self, n_right: int, n_drafts: int) -> None:
        self._right = MEMORY * self._right + n_right
        self._checked = MEMORY * self._checked + min(n_right + 1, n_drafts)


class Drafter:
    """One reply's. `tokens` is the live list of its prompt and reply."""

    def __init__(self, settings: DraftSettings, tokens: list[int]) -> None:
        self._settings = settings
        self._tokens = tokens
        self._most = settings.most or MAX_DRAFTS
        self._block = _Acceptance(0.7)
        self._matches = {SHORT_MATCH: _Acceptance(0.35), LONG_MATCH: _Acceptance(0.9)}
        self._source: _Acceptance | None = None  # of the last drafts
        self._unchecked: tuple[_Acceptance, int, int] | None = None  # a guess not worth its row
        self._pause, self._paused = FIRST_PAUSE, 0
        self._prompt = self._reply = ""
        self._luck = 0.0
        self._random = random.Random(0) if settings.imposed_length else None

    def rests(self, n_sequences: int) -> bool:
        """Whether a step that decodes so many has no use for `propose`."""
        return n_sequences > MAX_SEQUENCES and not self._random

    def propose(self, room: int, n_sequences: int) -> Drafts:
        """Up to `room` drafts, for a step that decodes so many sequences."""
        settings = self._settings
        self._source = self._unchecked = None
        if self._random:
            return self._impose(self._random, room)
        most = min(room, self._most, MAX_ROWS // n_sequences - 1)
        if self.rests(n_sequences) or most < 1:
            return NO_DRAFTS
        gain, drafts = WORTHWHILE, NO_DRAFTS
        if settings.from_block:
            gain, count = _best(settings.costs, self._block.percent, most, n_sequences, True)
            self._paused = 0 if count else self._paused + 1
            if self._paused > self._pause:
                count, self._paused, self._pause = 1, 0, min(2 * self._pause, LONGEST_PAUSE)
            self._source, drafts = self._block, self._predicted(count)
        if settings.from_context and (match := self._find_match()):
            start, acceptance = match
            found = _best(settings.costs, acceptance.percent, most, n_sequences, False)
            if found[0] > gain:
                self._source, drafts = acceptance, Drafts(self._following(start, found[1]))
            else:
                self._unchecked = (acceptance, len(self._tokens), self._tokens[start])
        return drafts

    def note(self, n_right: int, n_drafts: int) -> None:
        """What became of the last proposal, once its step's tokens are in the list."""
        if self._source and n_drafts:
            self._source.note(n_right, n_drafts)
        if self._unchecked:
            acceptance, position, guess = self._unchecked
            acceptance.note(self._tokens[position : position + 1] == [guess], 1)
        self._source = self._unchecked = None

    def _predicted(self, count: int) -> Drafts:
        if not count or len(self._tokens) < RECENT_TOKENS:
            return Drafts([], count)
        common = sorted(self._tokens[-RECENT_TOKENS:])[-1 - RARE_TOKENS]
        return Drafts([], count, n_vocab=(common // VOCAB_STEP + 1) * VOCAB_STEP)

    def _find_match(self) -> tuple[int, _Acceptance] | None:
        """Where the text goes on after the last earlier copy of its end.

        As characters, 100,000 tokens are searched in microseconds, with no index to build.
        """
        tokens = self._tokens
        self._prompt = self._prompt or _characters(tokens)
        first = max(len(self._prompt) - LONG_MATCH, 0)
        self._reply += _characters(tokens[first + len(self._reply) :])
        match = None
        for size, acceptance in self._matches.items():
            end = self._reply[-size:]
            if (at := self._reply.rfind(end, 0, -1)) >= 0:
                match = (first + at + len(end), acceptance)
            elif (at := self._prompt.rfind(end, 0, len(tokens) - 1)) >= 0:
                match = (at + len(end), acceptance)
            else:
                break
        return match

    def _following(self, start: int, count: int) -> list[int]:
        """A copy that overlaps the end repeats."""
        period = len(self._tokens) - start
        return [self._tokens[start + i % period] for i in range(count)]

    def _impose(self, generator: random.Random, room: int) -> Drafts:
        settings = self._settings
        most = settings.most or IMPOSED_DRAFTS
        chance, count = _chance_for(settings.imposed_length, most), min(most, room)
        # Steps of the golden ratio fill [0, 1) evenly, so even a short reply has the imposed mean.
        self._luck = (self._luck + (5**0.5 - 1) / 2) % 1
        n_right = sum(self._luck < chance**n for n in range(1, count + 1))
        if settings.from_block:
            return self._predicted(count)._replace(n_imposed=n_right)
        # Drafts that differ from each other choose as many experts as real ones do.
        match = self._find_match()
        start = match[0] if match else generator.randrange(len(self._tokens))
        return Drafts(self._following(start, count), 0, n_right)


def _characters(tokens: list[int]) -> str:
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(maxsize=4096)
def _best(
    costs: Costs, percent: int, most: int, n_sequences: int, predicts: bool
) -> tuple[float, int]:
    """The greatest speed-up if every sequence does the same, and the number of drafts for it."""

    def time(n_drafts: int) -> float:
        n_rows = n_sequences * (n_drafts + 1)
        drafting = predicts * n_drafts * costs.prediction * (1 + costs.row * (n_sequences - 1))
        return 1 + (n_rows > 1) * costs.batching + (n_rows - 1) * costs.row + drafting

    gains = ((_length(percent / 100, n) * time(0) / time(n), n) for n in range(1, most + 1))
    return max((WORTHWHILE, 0), *gains)


def _length(chance: float, n_drafts: int) -> float:
    """The tokens that a round yields on average."""
    return sum(chance**i for i in range(n_drafts + 1))


@functools.cache
def _chance_for(length: float, n_drafts: int) -> float:
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _length(middle, n_drafts) < length else (low, middle)
    return high
