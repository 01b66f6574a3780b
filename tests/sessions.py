"""What the tests of models and sessions share."""

import numpy as np

from qwen3next_ggml import _native
from qwen3next_ggml.selftest.reference import log_softmax


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def fresh_logits(model, tokens, **options):
    with model.session(len(tokens), **options) as session:
        return session.eval(tokens)


def assert_close(model, logits, expected):
    """The floor of the accuracy bound, which is all of it for float32 weights."""
    bound = 0.001 if model.info.devices == "cpu" else 0.003
    ours, theirs = log_softmax(np.array([logits, expected], np.float64))
    assert np.abs(ours - theirs).mean() <= bound


def assert_holds(model, session, tokens, **options):
    """Checks the state by the logits of one more token, which stays in the session."""
    assert session.tokens == tokens
    assert_close(model, session.eval([7]), fresh_logits(model, [*tokens, 7], **options))


def record_steps(monkeypatch):
    """A list that grows by (tokens, sequences) with every step that any context takes."""
    steps, evaluate, repeat = [], _native.Context.eval, _native.Context.repeat

    def recording(context, tokens, **options):
        steps.append((len(tokens), options.get("n_seqs", 1)))
        evaluate(context, tokens, **options)

    def repeating(context, token, out):
        steps.append((1, 1))
        repeat(context, token, out)

    monkeypatch.setattr(_native.Context, "eval", recording)
    monkeypatch.setattr(_native.Context, "repeat", repeating)
    return steps


def evaluated(steps):
    return sum(tokens for tokens, _ in steps)
