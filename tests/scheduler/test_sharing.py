"""Callers that share steps do each other no harm."""

import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._engine import budgets
from qwen3next_ggml._engine.generation import Generation

from ..models import random_tokens
from ..sessions import assert_holds, assert_replies_match, record_steps
from ..state.test_sequence import ctrl_c_at_line

SAMPLED = {"seed": 0, "ignore_eos": True}


@pytest.fixture
def slow_steps(monkeypatch):
    """As long as a GPU's, so that other threads get their turn during each."""
    evaluate = _native.Context.eval

    def slow(*arguments):
        time.sleep(0.001)
        return evaluate(*arguments)

    monkeypatch.setattr(_native.Context, "eval", slow)


@pytest.mark.parametrize("options", [{}, {"stop": "never this", "logprobs": 2}], ids=str)
def test_threads_share_steps(open_tiny, slow_steps, monkeypatch, options):
    model, options = open_tiny(draft="none"), SAMPLED | options | {"max_tokens": 100}
    alone = [model.session().generate([seed], **options).tokens for seed in range(6)]
    steps, barrier = record_steps(monkeypatch), threading.Barrier(6)

    def generate(seed):
        barrier.wait()
        return model.generate([seed], **options).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(generate, range(6))) == alone
    assert len(steps) < 300


def test_a_stream_that_nobody_reads_never_advances(open_tiny):
    model = open_tiny(n_parallel=1, draft="none")
    stream = model.stream([1], max_tokens=50, **SAMPLED)
    next(stream)
    count = len(stream.reply.tokens)
    model.generate([2], max_tokens=20, **SAMPLED)
    assert len(stream.reply.tokens) == count
    list(stream)
    assert stream.reply.tokens == model.session().generate([1], max_tokens=50, **SAMPLED).tokens


def test_a_long_prompt_is_read_while_others_decode(open_tiny):
    model = open_tiny(draft="none")
    service, decoding = model.scheduler, model.prepare([1], max_tokens=500, **SAMPLED)
    service.submit(decoding)
    while not decoding.tokens:
        service.step()
    service.submit(reading := model.prepare(random_tokens(2000), max_tokens=1))
    while not reading.finish_reason:
        service.step()
    assert len(decoding.tokens) >= 2000 // 128


def test_short_prompts_do_not_starve_a_long_one(open_tiny):
    model = open_tiny(n_ubatch=32)
    service = model.scheduler
    service.submit(long := model.prepare(random_tokens(320), max_tokens=1))
    for seed in range(1, 60):
        service.submit(model.prepare(random_tokens(40, seed), max_tokens=1))
        service.step()  # only takes note of it
        service.step()
    assert long.finish_reason


def test_a_narrow_batch_runs_beside_other_requests(open_tiny):
    model = open_tiny(n_ctx=1 << 20)

    def generate():
        with pytest.raises(ValueError, match="closed"):
            model.generate([1], **SAMPLED)

    with ThreadPoolExecutor(2) as pool:
        endless = pool.submit(generate)
        try:
            while not model._scheduler.queue.running:
                time.sleep(0.001)
            batch = pool.submit(model.generate_batch, [[2]], n_parallel=1, max_tokens=2, **SAMPLED)
            assert len(batch.result(timeout=30)[0].tokens) == 2
        finally:
            model.close()
        endless.result()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_finalizer_or_signal_handler_may_break_into_a_step(
    open_tiny, monkeypatch, tmp_path, when
):
    model, tokens, evaluate = open_tiny(), random_tokens(20), _native.Context.eval
    session, forgotten = model.session(), model.session()
    forgotten.eval([1])

    def handle():
        forgotten.close()
        session.save(tmp_path / "a")
        with pytest.raises(qn.Error, match="signal handler"):
            model.generate([1])

    def broken_into(*arguments):
        monkeypatch.undo()
        if when == "before":
            handle()
        evaluate(*arguments)
        if when == "after":
            handle()

    monkeypatch.setattr(_native.Context, "eval", broken_into)
    session.eval(tokens)
    assert_holds(model, session, tokens)
    session.load(tmp_path / "a")
    assert_holds(model, session, tokens if when == "after" else [])


def test_a_callback_may_close_its_session(open_tiny):
    model = open_tiny(
        progress=lambda stage, done, _: (stage, done) == ("prompt", 8) and own.close()
    )
    own = model.session(n_ubatch=8)
    with pytest.raises(ValueError, match="the session is closed"):
        own.eval(random_tokens(50))


def test_requests_wait_or_are_set_aside_when_memory_is_short(open_tiny, device, kernels):
    info = open_tiny().info
    longest = info.state_bytes * 2 + (1024 if kernels == "auto" else 2048) * info.kv_bytes_per_token
    model = open_tiny(device, pool_bytes=longest, kernels=kernels)
    prompts = [random_tokens(n, seed=n) for n in (250, 245, 500, 20, 240, 252)]
    session = model.session()
    session.eval(held := random_tokens(300))
    replies = model.generate_batch(prompts, max_tokens=30, logprobs=4, **SAMPLED)
    assert [len(reply.tokens) for reply in replies] == [30] * 6
    assert_replies_match(model, prompts, replies)
    assert_holds(model, session, held)


def test_a_full_device_costs_no_conversation_that_is_in_ram(open_tiny):
    info = open_tiny().info
    model = open_tiny(pool_bytes=3 * info.state_bytes + 768 * info.kv_bytes_per_token)
    model.generate(idle := random_tokens(100), max_tokens=1)
    prompts = [random_tokens(250, seed) for seed in range(1, 6)]
    model.generate_batch(prompts, max_tokens=20, **SAMPLED)
    assert model.generate(idle, max_tokens=1).timings.evaluated_tokens == 1


def test_checkpoints_give_way_when_ram_is_full(open_tiny, monkeypatch):
    def refuse(*arguments):
        raise _native.OutOfMemoryError("too little memory")

    info, tokens = open_tiny().info, random_tokens(300)
    model = open_tiny(pool_bytes=16 * info.state_bytes + 256 * info.kv_bytes_per_token)
    session = model.session(checkpoint_interval=15)
    model._scheduler.cache._spare_device_bytes = 1 << 30
    monkeypatch.setattr(_native.Context, "park", refuse)
    session.eval(tokens[:250])
    session.eval(tokens[250:])
    assert session.tokens == tokens


@pytest.fixture
def short_of_ram(open_tiny, monkeypatch):
    """A model that finds no RAM free, and the bytes that its sequences get nonetheless."""
    monkeypatch.setattr(budgets, "available_ram", lambda: 0)
    model = open_tiny(n_ctx=64, n_parallel=64)
    return model, 2 * model._scheduler.cache.budget


def test_sessions_are_refused_the_ram_that_is_not_there(short_of_ram):
    (model, room), sessions = short_of_ram, []
    with pytest.raises(qn.DeviceError, match="memory"):
        for token in range(200):
            sessions.append(model.session())
            sessions[-1].eval([token])
    assert room / 2 < sum(model._scheduler.context.usage()) <= room
    sessions.pop(1).close()
    sessions[-1].eval([1])
    assert [sessions[0].tokens, sessions[-1].tokens] == [[0], [1]]


def test_a_batch_stays_within_the_ram_that_there_is(short_of_ram, monkeypatch):
    (model, room), step, used = short_of_ram, _native.Context.eval, []

    def measured(context, *arguments):
        used.append(sum(context.usage()))
        return step(context, *arguments)

    monkeypatch.setattr(_native.Context, "eval", measured)
    prompts = [random_tokens(12, seed) for seed in range(64)]
    replies = model.generate_batch(prompts, max_tokens=5, logprobs=4, **SAMPLED)
    assert room / 2 < max(used) <= room
    assert_replies_match(model, prompts, replies)


def test_streams_that_nobody_reads_give_way_when_ram_is_full(short_of_ram):
    (model, _), prompts = short_of_ram, [random_tokens(12, seed) for seed in range(40)]
    streams = [model.stream(prompt, max_tokens=9, logprobs=4, **SAMPLED) for prompt in prompts]
    for stream in streams * 3:
        next(stream.events(), None)
    for stream in streams:
        list(stream)
    replies = [stream.reply for stream in streams]
    assert [len(reply.tokens) for reply in replies] == [9] * 40
    assert_replies_match(model, prompts, replies)


@pytest.fixture
def room_for_two(open_tiny, monkeypatch):
    """Opens a model whose RAM holds two sequences of 4,096 tokens, and not three of 3,000."""
    monkeypatch.setattr(budgets, "available_ram", lambda: 0)
    return lambda **options: open_tiny(draft="none", n_ubatch=512, **options)


def test_a_refused_request_leaves_every_session_able_to_go_on(room_for_two):
    model, texts = room_for_two(), [random_tokens(3000, 1), random_tokens(4000, 2)]
    sessions = [model.session() for _ in texts]
    for session, text in zip(sessions, texts, strict=True):
        session.eval(text)
    with pytest.raises(qn.DeviceError):
        model.generate(random_tokens(4000, 3), max_tokens=1)
    for session, text in zip(sessions, texts, strict=True):
        session.eval([1])
        assert session.tokens == [*text, 1]


def test_sessions_checkpoints_give_way_to_a_prompt(room_for_two):
    model = room_for_two()
    sessions = [model.session(checkpoint_interval=8) for _ in range(6)]
    for seed, session in enumerate(sessions):
        session.eval(random_tokens(250, seed))
    before = len(sessions[0].checkpoints)
    assert len(model.generate(random_tokens(4000, 9), max_tokens=2, **SAMPLED).tokens) == 2
    assert 0 < len(sessions[0].checkpoints) < before


def test_threads_that_take_each_others_ram_both_finish(room_for_two, slow_steps):
    model = room_for_two(progress=lambda *_: time.sleep(0.003))
    (session := model.session()).eval(random_tokens(3000))
    prompts = [random_tokens(4000, seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(model.generate, p, max_tokens=9, **SAMPLED) for p in prompts]
        try:
            assert [len(future.result(timeout=60).tokens) for future in futures] == [9, 9]
            assert len(session.tokens) == 3000
        finally:
            model.close()


def test_a_signal_handlers_exception_is_no_prompts_error(open_tiny, monkeypatch):
    def ring(*arguments):
        monkeypatch.undo()
        raise TimeoutError

    model = open_tiny()
    monkeypatch.setattr(Generation, "accept", ring)
    with pytest.raises(TimeoutError):
        list(model.iter_batch([[1], [2]], max_tokens=5, **SAMPLED))


def test_a_request_that_can_never_fit_fails_alone(open_tiny):
    info = open_tiny().info
    model = open_tiny(pool_bytes=3 * info.state_bytes + 512 * info.kv_bytes_per_token)
    results = dict(model.iter_batch([[1], random_tokens(900), [2]], max_tokens=5, **SAMPLED))
    assert isinstance(results.pop(1), qn.DeviceError)
    assert [len(reply.tokens) for reply in results.values()] == [5, 5]


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}], ids=str)
def test_ctrl_c_in_a_shared_step_harms_no_other_caller(open_tiny, options):
    model, rng = open_tiny(), random.Random(0)
    options = SAMPLED | options | {"max_tokens": 40}
    expected, done = model.session().generate([1, 2, 3], **options).tokens, threading.Event()

    def bystander():
        replies = []
        while not done.is_set():
            replies.append(model.generate([1, 2, 3], **options).tokens)
        return replies

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(bystander) for _ in range(2)]
        try:
            for seed in range(120):
                with ctrl_c_at_line(rng.randrange(2500)):
                    model.generate(random_tokens(12, seed), **options)
        finally:
            done.set()
        replies = [reply for other in others for reply in other.result(timeout=60)]
    assert replies and all(reply == expected for reply in replies)
    model._scheduler.settle()
    assert not model._scheduler.queue.running


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fork_during_anothers_step_leaves_both_processes_working(open_tiny):
    model = open_tiny(n_threads=2)
    session, done, options = model.session(), threading.Event(), SAMPLED | {"max_tokens": 200}
    expected = model.generate([1], **options).tokens

    def check():
        assert model.generate([1], **options).tokens == expected
        assert_holds(model, session, session.tokens)

    def keep_busy():
        while not done.is_set():
            assert session.generate([1], **options).tokens == expected

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            done.set()
        busy.result()
