"""Steps of several spans, and tentative ones, in every tier."""

import random

import numpy as np
import pytest

from qwen3next_ggml import _native
from qwen3next_ggml._native import ALL_LOGITS, LAST_LOGITS, NO_LOGITS, Span

from ..engines import logits_of, open_model
from ..models import LIGHT, make_steady_model, random_tokens
from ..sessions import assert_close

# With every expert in use, no tie between them can excuse a row.
NARROW = LIGHT | {"width": 64}
MODELS = {
    "qwen3next": {"heads": 2, "kv_heads": 1, "key_heads": 1, "value_heads": 2},
    "qwen35": {"heads": 3, "kv_heads": 1, "key_heads": 2, "value_heads": 6, "state_width": 32},
}
MODELS["qwen35"] |= {"layers": 4, "dense_width": 64, "prediction_block": True}


@pytest.fixture(scope="module", params=MODELS)
def path(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("model") / "m.gguf"
    return make_steady_model(target, architecture=request.param, **NARROW | MODELS[request.param])


def assert_mixed_steps_are_right(model, n_steps=25):
    """Forks, parks and steps sequences at random, across a page's end."""
    rng, context = random.Random(0), _native.Context(model._native, model.n_threads)
    held, seen = [(context.open(), []) for _ in range(4)], []
    context.eval([Span(held[0][0], start := random_tokens(240), NO_LOGITS)])
    held[0][1].extend(start)
    for _ in range(n_steps):
        source, tokens = rng.choice(held)
        if rng.random() < 0.3:
            held[rng.randrange(1, 4)] = (context.fork(source, parked=rng.random() < 0.5), [*tokens])
        elif rng.random() < 0.3:
            context.park(source)
        members, spans = rng.sample(held, rng.randint(1, 4)), []
        for sequence, _ in members:
            new = random_tokens(rng.choice([1, 1, 2, 3, 8, 9, 33]), rng.getrandbits(32))
            tentative = len(new) <= 8 and rng.random() < 0.5
            logits = ALL_LOGITS if tentative else rng.choice([NO_LOGITS, LAST_LOGITS, ALL_LOGITS])
            spans.append(Span(sequence, new, logits, is_tentative=tentative))
        for (sequence, tokens), span, result in zip(
            members, spans, context.eval(spans), strict=True
        ):
            if n_rows := [0, 1, len(span.tokens)][span.logits]:
                rows = np.empty((n_rows, model.info.n_vocab), np.float32)
                context.read_logits(rows, result.first_row)
                seen.append((tokens + span.tokens, rows))
            n_kept = rng.randint(1, len(span.tokens)) if span.is_tentative else len(span.tokens)
            if span.is_tentative:
                context.keep(sequence, n_kept)
            tokens += span.tokens[:n_kept]
            assert context.length(sequence) == len(tokens)
    assert max(len(tokens) for tokens, _ in seen) > 256
    for tokens, rows in seen:
        assert_close(model, rows, logits_of(model, tokens)[-len(rows) :])
    del held, members, spans, span, sequence, source
    assert context.usage() == (0, 0)


def test_every_row_is_that_of_a_sequence_alone(path, device, kernels):
    with open_model(path, device, kernels) as model:
        assert_mixed_steps_are_right(model, 25 if kernels == "auto" else 12)


def test_a_short_span_deep_in_a_context(path, gpu):
    tokens = random_tokens(2308)
    with open_model(path, gpu, n_ctx=4096) as model, model.session() as session:
        session.eval(tokens[:2300])
        assert_close(
            model, session.eval(tokens[2300:], logits="all"), logits_of(model, tokens)[-8:]
        )


def test_a_fork_shares_its_pages(light_path, device):
    with open_model(light_path, device) as model, _native.Context(model._native, 1) as context:
        first = context.open()
        context.eval([Span(first, random_tokens(1100))])
        alone, second = context.usage().device_bytes, context.fork(first)
        assert context.usage().device_bytes == alone + model.info.state_bytes
        context.park(first)
        assert context.usage() == (alone, model.info.state_bytes)
        context.park(second)
        assert context.usage() == (0, alone + model.info.state_bytes)


def test_a_refused_step_changes_nothing(light_path):
    with open_model(light_path) as model, _native.Context(model._native, 1) as context:
        one, other = context.open(), context.open(("q8_0", "q8_0"))
        for spans in (
            [],
            [Span(one, [])],
            [Span(one, [1]), Span(one, [2])],
            [Span(one, [1]), Span(other, [2])],
            [Span(one, [1, 512])],
            [Span(one, [1] * 9, is_tentative=True)],
            [Span(one, [1], n_predicted=1)],
            [Span(one, [1], samples=True)],
        ):
            with pytest.raises(ValueError):
                context.eval(spans)
        with pytest.raises(ValueError, match="0 tentative tokens"):
            context.keep(one, 1)
        assert context.length(one) == 0
