"""What the tests of models and sessions share."""

import numpy as np

from qwen3next_ggml import _native
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.reference import log_softmax
from qwen3next_ggml.selftest.weights import load_weights

from .engines import accuracy_bound, peer_logits, row_bound
from .models import random_tokens


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def fresh_logits(model, tokens, **options):
    with model.session(len(tokens), **options) as session:
        return session.eval(tokens)


def assert_close(model, logits, expected):
    """Two runs differ by no more than the accuracy bound, and no row of them stands out."""
    ours, theirs = log_softmax(np.array([logits, expected], np.float64))
    errors, bound = np.abs(ours - theirs).mean(axis=-1), row_bound(model.info.devices)
    assert errors.max() <= bound, f"over {bound}; by row: {errors.round(4)}"
    bound = accuracy_bound(0, model.info.devices)
    if errors.mean() > bound:  # llama.cpp's share only raises the bound, and takes time to find
        bound = accuracy_bound(_peer_error(model), model.info.devices)
    assert errors.mean() <= bound, f"the mean is over {bound:.4f}; by row: {errors.round(4)}"


def _peer_error(model):
    tokens = random_tokens(64)
    exact = reference.Model(load_weights(model.path)).eval(tokens)
    theirs = peer_logits(model.path, tokens, peer_options(model))
    return np.abs(log_softmax(theirs) - log_softmax(exact)).mean()


def assert_holds(model, session, tokens, **options):
    """Checks the state by the logits of one more token, which stays in the session."""
    assert session.tokens == tokens
    assert_close(model, session.eval([7]), fresh_logits(model, [*tokens, 7], **options))


def assert_replies_match(model, prompts, replies):
    """Every row of logits that was sampled, by its `logprobs`, is that of a fresh sequence."""
    for prompt, reply in zip(prompts, replies, strict=True):
        with model.session() as session:
            rows = session.eval([*prompt, *reply.tokens[:-1]], logits="all")[len(prompt) - 1 :]
        for row, seen in zip(log_softmax(rows.astype(np.float64)), reply.logprobs, strict=True):
            errors = [abs(row[each.token] - each.logprob) for each in (seen, *seen.top)]
            assert np.mean(errors) <= row_bound(model.info.devices), errors


def record_steps(monkeypatch):
    """A list that grows by (tokens, sequences) with every step that any context takes."""
    steps, evaluate = [], _native.Context.eval

    def recording(context, spans, *results):
        done = evaluate(context, spans, *results)
        steps.append((sum(len(span.tokens) + span.n_predicted for span in spans), len(spans)))
        return done

    monkeypatch.setattr(_native.Context, "eval", recording)
    return steps


def evaluated(steps):
    return sum(tokens for tokens, _ in steps)
