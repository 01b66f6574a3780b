import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qwen3next_ggml as qn

from .models import random_tokens
from .sessions import assert_close, assert_holds, evaluated, fresh_logits, record_steps


def test_all_logits_span_micro_batches(device_model):
    tokens = random_tokens(21)
    logits = device_model.session(32, 8).eval(np.array(tokens, np.uint16), logits="all")
    assert (logits.shape, logits.dtype) == ((21, device_model.info.n_vocab), np.float32)
    for length in (1, 8, 9, 21):
        assert_close(device_model, logits[length - 1], fresh_logits(device_model, tokens[:length]))


def test_results_are_the_callers_to_keep(model):
    session = model.session()
    first = session.eval([1])
    copy = first.copy()
    session.tokens.clear()
    session.eval([2])
    assert np.array_equal(first, copy)
    assert session.tokens == [1, 2]


def test_reset(device_model):
    session = device_model.session()
    session.eval(random_tokens(40))
    session.reset()
    assert_holds(device_model, session, [])


@pytest.mark.parametrize(
    ("tokens", "error", "words"),
    [
        ([], ValueError, "empty"),
        ([1] * 9 + [512], ValueError, "512 is out of range"),
        ([-1], ValueError, "-1 is out of range"),
        ([2**32 + 1], ValueError, "out of range"),
        ([1.0], TypeError, "integers"),
        (np.ones((1, 2), int), TypeError, "flat"),
        (3, TypeError, "sequence"),
        ("text", TypeError, "tokenize"),
        ([1] * 14, qn.ContextFullError, "17 tokens do not fit in 16"),
    ],
)
def test_refused_tokens_change_nothing(model, tokens, error, words):
    session = model.session(16, 4)
    session.eval([1, 2, 3])
    with pytest.raises(error, match=words):
        session.eval(tokens)
    assert_holds(model, session, [1, 2, 3])


def test_rewind_reaches_any_length_within_an_interval(device_model, monkeypatch):
    tokens = random_tokens(50)
    session = device_model.session(64, 8, checkpoint_interval=12)
    steps = record_steps(monkeypatch)
    for n in (50, 49, 37, 36, 35, 12, 1, 0):
        session.reset()
        session.eval(tokens)
        steps.clear()
        session.rewind(n)
        assert evaluated(steps) < 12
        assert_holds(device_model, session, tokens[:n])


def test_rewind_to_the_end_of_a_prompt_is_free(model, monkeypatch):
    session = model.session()
    session.eval(random_tokens(40))
    for token in range(5):
        session.eval([token])
    steps = record_steps(monkeypatch)
    session.rewind(40)
    assert (steps, session.checkpoints) == ([], [40])


def test_decoding_takes_checkpoints_and_stops_at_the_end_of_the_context(model):
    session = model.session(12, checkpoint_interval=5)
    for token in range(12):
        logits = session.eval([token])
    with pytest.raises(qn.ContextFullError):
        session.eval([1])
    assert (session.tokens, session.checkpoints) == (list(range(12)), [5, 10])
    assert_close(model, logits, fresh_logits(model, session.tokens))


def test_rewind_needs_no_checkpoints(model):
    session = model.session(checkpoint_bytes=0, checkpoint_interval=4)
    session.eval(tokens := random_tokens(20))
    session.rewind(15)
    assert session.checkpoints == []
    assert_holds(model, session, tokens[:15])


@pytest.mark.parametrize("n", [-1, 3])
def test_rewind_stays_within_the_tokens(model, n):
    session = model.session()
    session.eval([1, 2])
    with pytest.raises(ValueError, match="n must be"):
        session.rewind(n)


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16"), ("f16", "q8_0")], ids=str)
def test_a_quantised_cache_is_smaller_and_close(device_model, types):
    tokens = random_tokens(70)
    plain, small = device_model.session(), device_model.session(type_k=types[0], type_v=types[1])
    part_bytes = device_model._scheduler.context.part_bytes
    assert part_bytes(small._branch.sequence, "kv") < part_bytes(plain._branch.sequence, "kv")
    for piece in (tokens[:-1], tokens[-1:]):
        expected, logits = plain.eval(piece), small.eval(piece)
        # Q8_0 rounds to within 1/254 of a block's largest value, which is some three deviations.
        assert 0 < np.abs(logits - expected).mean() < 3 / 254 * expected.std()


def test_ctrl_c_lands_between_micro_batches(light_path):
    def interrupt(stage, done, total):
        if (stage, done, total) == ("prompt", 16, 100):
            signal.raise_signal(signal.SIGINT)

    tokens = random_tokens(100)
    with qn.Model(light_path, "cpu", n_threads=1, progress=interrupt) as model:
        session = model.session(128, 8)
        with pytest.raises(KeyboardInterrupt):
            session.eval(tokens)
        assert_holds(model, session, tokens[:16])


def test_progress_runs_from_nothing_to_all(light_path):
    seen = []
    with qn.Model(light_path, "cpu", progress=lambda *report: seen.append(report)) as model:
        seen.clear()
        model.session(32, 8).eval(random_tokens(20))
    assert seen == [("prompt", 0, 20), ("prompt", 8, 20), ("prompt", 20, 20)]


def test_threads_take_turns_on_one_session(model):
    session = model.session(128, 4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(session.eval, ([token] * 10 for token in range(8))))
    order = session.tokens[::10]
    assert sorted(order) == list(range(8))
    assert_holds(model, session, [token for token in order for _ in range(10)])


def test_sessions_work_side_by_side(device_model):
    def run(seed):
        session = device_model.session(32, 8)
        session.eval(random_tokens(16, seed))
        return [session.eval([token]) for token in range(8)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    assert_close(device_model, together, [run(seed) for seed in range(4)])


def test_closing_under_another_thread_ends_it_with_an_error(model):
    def run(stream):
        with pytest.raises(ValueError, match="closed"):
            list(stream)

    streams = [model.stream("a", ignore_eos=True) for _ in range(2)]
    for stream in streams:
        next(stream)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(run, streams)
        model.close()
        list(results)
