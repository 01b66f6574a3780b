import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._engine.generation import Generation

from .models import random_tokens
from .sessions import assert_close, evaluated, fresh_logits, record_steps, user


@pytest.mark.parametrize("n_parallel", [1, 3, 16])
def test_each_sequence_gets_the_logits_it_gets_alone(device_model, monkeypatch, n_parallel):
    seen, sample = [], Generation.sample

    def watch(generation, context, row):
        rows = steps[-1][1]
        logits = np.empty((rows, device_model.info.n_vocab), np.float32)
        context.read_logits(logits)
        seen.append((generation.prompt + generation.tokens, logits[row]))
        generation.limit = 1 + len(generation.prompt) % 5  # so that they finish at different times
        return sample(generation, context, row)

    monkeypatch.setattr(Generation, "sample", watch)
    steps = record_steps(monkeypatch)
    prompts = [random_tokens(n, seed=n % 2) for n in (4, 21, 10, 3, 9, 32, 1, 14, 4)]
    replies = device_model.generate_batch(
        prompts, n_parallel=n_parallel, max_tokens=5, ignore_eos=True, seed=0
    )
    assert [len(reply.tokens) for reply in replies] == [1 + len(p) % 5 for p in prompts]
    assert max(sequences for _, sequences in steps) == min(n_parallel, 8)
    assert len(seen) == sum(len(reply.tokens) for reply in replies)
    alone = [fresh_logits(device_model, tokens) for tokens, _ in seen]
    assert_close(device_model, [logits for _, logits in seen], alone)


def test_replies_are_those_of_generate_in_the_prompts_order(model):
    prompts = ["zebra", [user("hi")], random_tokens(5), "apple"]
    options = {"seed": 3, "max_tokens": 20, "stop": "a"}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    together = model.generate_batch(iter(prompts), n_parallel=2, **options)
    assert [(r.text, r.tokens, r.finish_reason) for r in together] == [
        (r.text, r.tokens, r.finish_reason) for r in alone
    ]


def test_every_shared_prefix_is_evaluated_once(model, monkeypatch):
    rng = np.random.default_rng(0)
    parts = [random_tokens(6, seed) for seed in range(2)]
    prompts = [
        [token for choice in rng.integers(2, size=4) for token in parts[choice]] + [index]
        for index in range(12)
    ]
    prefixes = {tuple(prompt[:n]) for prompt in prompts for n in range(1, len(prompt) + 1)}
    steps = record_steps(monkeypatch)
    replies = model.generate_batch(prompts, max_tokens=1)
    assert evaluated(steps) == sum(r.timings.evaluated_tokens for r in replies) == len(prefixes)


def test_a_wrong_prompt_fails_before_any_work(model, monkeypatch):
    steps = record_steps(monkeypatch)
    assert model.generate_batch([]) == []
    for prompts, error in (
        ("abc", TypeError),
        (["a", ""], ValueError),
        (["a", [1] * 1024], qn.ContextFullError),
    ):
        with pytest.raises(error):
            model.generate_batch(prompts)
    assert steps == []


@pytest.mark.parametrize(("room", "width"), [(4, 2), (1, 1)])
def test_a_batch_narrows_until_it_fits(model, monkeypatch, caplog, room, width):
    def open_context(context, native, options):
        if options.n_slots > room:
            raise qn.DeviceError("too little memory")
        opener(context, native, options)

    prompts, options = ["a", "b", "c", "d"], {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    expected = [reply.tokens for reply in model.generate_batch(prompts, **options)]
    opener = _native.Context.__init__
    monkeypatch.setattr(_native.Context, "__init__", open_context)
    steps = record_steps(monkeypatch)
    assert [reply.tokens for reply in model.generate_batch(prompts, **options)] == expected
    assert max(sequences for _, sequences in steps) == width
    assert "too little memory" in caplog.text
