"""A reply that nobody watches is recorded late, and comes to the same as a stream."""

import random
import sys
import threading
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._engine.completion import UNREAD_TOKENS
from qwen3next_ggml._engine.drafts import MAX_SEQUENCES, Costs
from qwen3next_ggml._engine.events import Piece

from ..models import Draft, random_tokens
from ..sessions import assert_holds, evaluated, record_steps
from ..state.test_sequence import ctrl_c_at_line

LENGTH = 2 * UNREAD_TOKENS + 20
OPTIONS = {"seed": 0, "ignore_eos": True, "max_tokens": LENGTH}


def streamed(source, prompt, **options):
    stream = source.stream(prompt, **options)
    list(stream)
    return stream.reply


def untimed(reply):
    return replace(reply, timings=replace(reply.timings, prompt_seconds=0, decode_seconds=0))


@pytest.mark.parametrize("limit", [2, UNREAD_TOKENS + 1, UNREAD_TOKENS + 2, LENGTH])
def test_a_reply_ends_at_its_limit(open_tiny, limit):
    model = open_tiny(draft="none")
    session, options = model.session(), OPTIONS | {"max_tokens": limit}
    reply = session.generate([1], **options)
    assert len(reply.tokens) == limit
    assert untimed(reply) == untimed(streamed(model.session(), [1], **options))
    assert_holds(model, session, [1, *reply.tokens[:-1]])


def test_a_stop_string_ends_a_streak_at_once(open_tiny, monkeypatch):
    model = open_tiny(draft="none")
    text, steps = model.generate([1], **OPTIONS).text, record_steps(monkeypatch)
    for start in range(3, len(text) - 3, 7):
        session, options = model.session(), OPTIONS | {"stop": (stop := text[start : start + 3])}
        steps.clear()
        reply = session.generate([1], **options)
        assert (reply.text, len(steps)) == (text[: text.index(stop)], len(reply.tokens))
        assert session.tokens == [1, *reply.tokens[:-1]]
        assert untimed(reply) == untimed(streamed(model.session(), [1], **options))


@pytest.mark.parametrize("stop", [None, "never this"])
def test_an_end_token_ends_a_streak_at_once(tmp_path, stop):
    draft, options = Draft.random(), {"seed": 0, "max_tokens": 40, "stop": stop}
    with qn.Model(draft.write(tmp_path / "a.gguf"), "cpu", draft="none") as model:
        tokens = model.generate([1], **options).tokens
    end = next(i for i in range(10, len(tokens)) if tokens[i] not in tokens[:i])
    draft.set("tokenizer.ggml.eos_token_id", tokens[end])
    with qn.Model(draft.write(tmp_path / "b.gguf"), "cpu", draft="none") as model:
        reply = (session := model.session()).generate([1], **options)
        assert (reply.tokens, reply.finish_reason) == (tokens[: end + 1], "stop")
        assert_holds(model, session, [1, *tokens[:end]])


def test_a_streak_ends_at_a_checkpoint(open_tiny):
    model = open_tiny(draft="none")
    session = model.session(checkpoint_interval=50)
    tokens = [1, *session.generate([1], **OPTIONS).tokens]
    assert session.checkpoints == [50, 100]
    session.rewind(100)
    assert_holds(model, session, tokens[:100])


def test_drafts_begin_as_soon_as_few_replies_are_left(open_tiny):
    model = open_tiny(draft="mtp")
    model._drafts.costs = Costs(0, 0.02, 0)  # as if it were large
    service, stays = model.scheduler, model.prepare([0], **OPTIONS | {"max_tokens": 20})
    service.submit(stays)
    for token in range(MAX_SEQUENCES):
        service.submit(model.prepare([token + 1], **OPTIONS | {"max_tokens": 10}))
    while len(stays.tokens) < 10:
        service.step()
    assert stays.drafted_tokens == 0
    while not stays.finish_reason:
        service.step()
    assert stays.drafted_tokens > 0


def test_a_streak_may_be_set_aside(open_tiny, monkeypatch):
    def refuse(*arguments):
        raise _native.OutOfMemoryError("too little memory")

    roomy, prompts = open_tiny(draft="none"), [random_tokens(240, seed) for seed in range(3)]
    expected = [roomy.generate(prompt, **OPTIONS).tokens for prompt in prompts]
    pool_bytes = 3 * roomy.info.state_bytes + 1024 * roomy.info.kv_bytes_per_token
    model = open_tiny(pool_bytes=pool_bytes, draft="none", checkpoint_bytes=0)
    monkeypatch.setattr(_native.Context, "park", refuse)
    steps = record_steps(monkeypatch)
    assert [reply.tokens for reply in model.generate_batch(prompts, **OPTIONS)] == expected
    assert evaluated(steps) > 3 * (240 + LENGTH)


def test_after_ctrl_c_a_session_holds_its_tokens(open_tiny):
    model, rng = open_tiny(draft="none"), random.Random(0)
    expected, lengths = [1, *model.generate([1], **OPTIONS).tokens], set()
    for _ in range(150):
        session = model.session()
        with ctrl_c_at_line(rng.randrange(9000)):
            session.generate([1], **OPTIONS)
        lengths.add(length := len(session.tokens))
        assert_holds(model, session, expected[:length])
    assert max(lengths) > UNREAD_TOKENS


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_signal_handler_may_save_a_session_within_a_streak(
    open_tiny, monkeypatch, tmp_path, when
):
    model, evaluate, steps = open_tiny(draft="none"), _native.Context.eval, []
    session = model.session()

    def broken_into(*arguments):
        steps.append(arguments)
        if (len(steps), when) == (11, "before"):
            session.save(tmp_path / "a")
        evaluate(*arguments)
        if (len(steps), when) == (10, "after"):
            session.save(tmp_path / "a")

    with monkeypatch.context() as patch:
        patch.setattr(_native.Context, "eval", broken_into)
        tokens = session.generate([1], **OPTIONS).tokens
    assert tokens == model.generate([1], **OPTIONS).tokens
    session.load(tmp_path / "a")
    assert_holds(model, session, [1, *tokens[:9]])


def test_a_signal_handler_sees_a_sessions_tokens_between_steps(open_tiny, monkeypatch):
    session, step, lengths = open_tiny(draft="none").session(), _native.Context.eval, []

    def broken_into(*arguments):
        lengths.append(len(session.tokens))
        return step(*arguments)

    monkeypatch.setattr(_native.Context, "eval", broken_into)
    session.generate([1], **OPTIONS)
    assert lengths == list(range(LENGTH))


def test_another_threads_request_joins_a_streak_at_its_next_step(open_tiny, monkeypatch):
    model, step, sizes = open_tiny(draft="none"), _native.Context.eval, []
    other = threading.Thread(target=lambda: model.generate([2], max_tokens=1))

    def counted(context, spans, results):
        sizes.append(len(spans))
        if len(sizes) == 10:
            other.start()
            while not model._scheduler._turns.is_wanted:
                time.sleep(0.001)
        return step(context, spans, results)

    monkeypatch.setattr(_native.Context, "eval", counted)
    model.generate([1], **OPTIONS)
    other.join()
    assert sizes[:12] == [1] * 10 + [2, 1]


def test_a_streak_reads_again_what_an_interrupted_step_has_lost(open_tiny, monkeypatch):
    def lose(context, spans, results):
        context.resize(spans[0].sequence, 0)
        raise KeyboardInterrupt

    model = open_tiny(draft="none")
    model.scheduler.submit(generation := model.prepare([1], **OPTIONS))
    while len(generation.tokens) < 10:
        model.scheduler.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_native.Context, "eval", lose)
        model.scheduler.step()
    steps = record_steps(monkeypatch)
    while len(generation.tokens) < 11:
        model.scheduler.step()
    assert evaluated(steps) == 11


def test_a_service_counts_every_token_of_a_cancelled_reply(open_tiny, monkeypatch):
    model, steps = open_tiny(draft="none"), record_steps(monkeypatch)
    generation = model.prepare([1], **OPTIONS)
    generation.is_watched = False
    model.scheduler.submit(generation)
    while len(steps) < 10:
        model.scheduler.step()
    assert len(generation.tokens) == 1
    model.scheduler.cancel(generation)
    timings = generation.reply().timings
    assert (timings.generated_tokens, timings.decode_seconds > 0) == (10, True)


@pytest.mark.parametrize("draft", ["none", "mtp"])
@pytest.mark.parametrize("extra", [{}, {"stop": "never this"}, {"logprobs": 1}])
def test_a_service_reads_every_token_that_a_step_has_left(open_tiny, monkeypatch, draft, extra):
    model, options, steps = open_tiny(draft=draft), OPTIONS | extra, record_steps(monkeypatch)
    service, generation = model.scheduler, model.prepare([1], **options)
    generation.is_watched = False
    service.submit(generation)
    while not service.is_idle:
        service.step()
        service.read(generation)
        assert len(generation.tokens) == len(steps) + generation.accepted_tokens
    expected = streamed(model.session(), [1], **options)
    assert untimed(generation.reply()) == untimed(expected)


@pytest.mark.parametrize("draft", ["none", "mtp"])
def test_another_thread_may_read_a_services_replies_at_any_time(open_tiny, draft):
    model = open_tiny(draft=draft)
    text = model.generate([1], **OPTIONS).text
    cases = [OPTIONS | {"stop": text[start : start + 4]} for start in (20, 60, 90)] + [OPTIONS]
    service, generations = model.scheduler, [model.prepare([1], **case) for case in cases]

    def read():
        while not service.is_idle:
            for generation in generations:
                service.read(generation)

    for generation in generations:
        generation.is_watched = False
        service.submit(generation)
    interval, reader = sys.getswitchinterval(), threading.Thread(target=read)
    sys.setswitchinterval(1e-6)
    reader.start()
    try:
        while not service.is_idle:
            service.step(looks_up=lambda: False)
    finally:
        sys.setswitchinterval(interval)
        for generation in generations:
            service.cancel(generation)
    reader.join()
    for generation, case in zip(generations, cases, strict=True):
        reply, expected = generation.reply(), model.generate([1], **case)
        assert (reply.text, reply.tokens) == (expected.text, expected.tokens)
        assert "".join(e.text for e in generation.events if isinstance(e, Piece)) == expected.text


PHRASES = [
    "<think>",
    "</think>",
    "</thi",
    ">",
    "x",
    "\n",
    " a",
    "天",
    "<|im_start|>",
    "<tool_call>",
]
STOPS = ["</think>x!", ">>", "a\n", "天天", "\ufffd", "x\ufffd", "k>"]


@pytest.fixture(scope="module")
def writer(light_path):
    with qn.Model(light_path, "cpu", n_threads=1, n_ctx=1024) as model:
        yield model


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.sampled_from(["", "<think>"]),
    st.lists(st.sampled_from(PHRASES) | st.sampled_from([0xE5, 0xA4]), min_size=1, max_size=20),
    st.lists(st.sampled_from(STOPS), max_size=2),
    st.integers(2, 60),
)
def test_text_in_bulk_is_the_text_of_each_token(writer, opening, phrases, stops, size):
    parts = [[p] if isinstance(p, int) else writer.tokenize(p) for p in [opening, *phrases]]
    tokens = [token for part in parts for token in part]
    watched, unwatched = (writer.prepare([1], max_tokens=len(tokens), stop=stops) for _ in range(2))
    unwatched.is_watched = False
    watched.accept_all(tokens)
    for start in range(0, len(tokens), size):
        unwatched.accept_all(tokens[start : start + size])
    assert unwatched.reply() == watched.reply()
