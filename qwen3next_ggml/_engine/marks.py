"""Where a later prompt is likely to leave this one, and so where it gets checkpoints."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from .._native import TokenInfo

# Replaying fewer tokens than this costs about as much as a checkpoint saves.
WORTH_A_CHECKPOINT = 32

# A message this long gets a mark so far before its end, where edits tend to be.
LONG_MESSAGE, MESSAGE_TAIL = 600, 128
# Each mark ends a step, so only the first, the last and so many of the user's latest get one.
LONG_QUESTIONS = 3
TEXT_TAIL = 7  # of a long text to be continued, whose last word may yet be tokenised another way

# A chat this short is cheap to read again, so with its own state it holds six at most.
SHORT_CHAT, SHORT_CHAT_MARKS = 1000, 5

_HEADER_TOKENS = 24  # hold a message's role, and the tag that makes it a tool's result


class Landmarks(NamedTuple):
    """Positions in a prompt; 0 for those that it lacks."""

    reply: int = 0  # the reply's header; in a prompt without messages, its last token
    turn: int = 0  # the end of the user's last message: a template may rewrite all that follows
    system: int = 0  # the second message
    last_token: int = 0  # only evaluating a token yields logits, so a retry resumes here
    last_message: int = 0
    tails: tuple[int, ...] = ()  # near the ends of long messages

    def marks(self, fork: int, resumed: int) -> set[int]:
        """`fork` is where other prompts have left this one, and `resumed` where it started."""
        wanted = (self.reply, self.system, fork, self.turn, self.last_token, self.last_message)
        ranked = [mark for mark in dict.fromkeys((*wanted, *self.tails, resumed)) if mark]
        return set(ranked[:SHORT_CHAT_MARKS] if self.last_token < SHORT_CHAT else ranked)

    def follow(self, old: "Landmarks", common: int) -> bool:
        """Whether this prompt outdates an old one, with which it has `common` tokens.

        A new question rewrites a run of tool calls. But it may be a request for a title, after
        which the run goes on, so a long one is kept.
        """
        rewrites = 0 < old.turn <= common and self.turn > old.turn
        has_it_all = common >= max(old.reply, old.last_token - WORTH_A_CHECKPOINT)
        return has_it_all or (rewrites and old.last_token < SHORT_CHAT)


def find_landmarks(tokens: list[int], describe: Callable[[int], TokenInfo]) -> Landmarks:
    last_token = len(tokens) - 1
    starts = _message_starts(tokens, describe)
    is_open_and_long = len(tokens) - max(starts, default=0) >= LONG_MESSAGE
    tails = (last_token - TEXT_TAIL,) if is_open_and_long else ()
    if not starts:
        return Landmarks(reply=last_token, last_token=last_token, tails=tails)

    def is_users(start: int) -> bool:
        header = b"".join(describe(t).data for t in tokens[start + 1 : start + _HEADER_TOKENS])
        role, _, content = header.partition(b"\n")
        return role == b"user" and not content.lstrip().startswith(b"<tool_response>")

    messages = list(itertools.pairwise([0, *starts]))
    question = next((m for m in reversed(messages) if is_users(m[0])), messages[0])
    long = [(start, end) for start, end in messages if end - start >= LONG_MESSAGE]
    questions = [end for start, end in long if start and is_users(start)]
    others = [end for start, end in long if not start or (start, end) == long[-1]]
    return Landmarks(
        reply=starts[-1],
        turn=question[1],
        system=starts[0],
        last_token=last_token,
        last_message=messages[-1][0],
        tails=(*tails, *(end - MESSAGE_TAIL for end in [*questions[-LONG_QUESTIONS:], *others])),
    )


def _message_starts(tokens: list[int], describe: Callable[[int], TokenInfo]) -> list[int]:
    """Where each message but the first begins: at the control token after the end of a turn."""
    ends = {token for token in set(tokens) if describe(token).ends_generation}
    starts = []
    for after in [index for index, token in enumerate(tokens[:-1], 1) if token in ends]:
        nearby = range(after, min(after + 3, len(tokens)))
        starts.append(next((i for i in nearby if describe(tokens[i]).control), after))
    return starts
