"""What the tests of models and sessions share."""

import numpy as np

from qwen3next_ggml import _native
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.reference import log_softmax
from qwen3next_ggml.selftest.weights import load_weights

from .engines import accuracy_bound, peer_logits
from .models import random_tokens


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def fresh_logits(model, tokens, **options):
    with model.session(len(tokens), **options) as session:
        return session.eval(tokens)


def assert_close(model, logits, expected):
    """Two runs, of a row of logits or of several, differ by no more than the accuracy bound."""
    ours, theirs = log_softmax(np.array([logits, expected], np.float64))
    errors = np.abs(ours - theirs).mean(axis=-1)
    bound = accuracy_bound(0, model.info.devices)
    if errors.mean() > bound:  # llama.cpp's share only raises the bound, and takes time to find
        bound = accuracy_bound(_peer_error(model), model.info.devices)
    assert errors.mean() <= bound, f"{errors.mean():.4f} > {bound:.4f}; by row: {errors.round(4)}"


def _peer_error(model):
    tokens = random_tokens(64)
    exact = reference.Model(load_weights(model.path)).eval(tokens)
    theirs = peer_logits(model.path, tokens, peer_options(model))
    return np.abs(log_softmax(theirs) - log_softmax(exact)).mean()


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
