import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine.generation import Generation

from .engine.test_loader import narrow
from .models import random_tokens
from .sessions import assert_replies_match, evaluated, record_steps, user


@pytest.mark.parametrize("n_parallel", [1, 3, 16])
def test_each_sequence_gets_the_logits_it_gets_alone(device_model, monkeypatch, n_parallel):
    steps = record_steps(monkeypatch)
    prompts = [random_tokens(n, seed=n) for n in (4, 21, 10, 3, 9, 32, 1, 14, 5)]
    replies = device_model.generate_batch(
        prompts, n_parallel=n_parallel, max_tokens=12, stop=list("aeiou123"), seed=0, logprobs=8
    )
    assert len({len(reply.tokens) for reply in replies}) > 1
    assert max(sequences for _, sequences in steps) == min(n_parallel, 9)
    assert_replies_match(device_model, prompts, replies)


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


def test_an_error_names_its_prompt(model):
    with pytest.raises(qn.ContextFullError, match=r"^Prompt 1: The context is full") as raised:
        model.generate_batch(["a", [1] * 1024])
    assert (raised.value.index, raised.value.replies) == (1, [None, None])


@pytest.fixture
def poisoned(tmp_path):
    """Token 7 makes every later logit NaN."""
    path = narrow().scale("token_embd.weight", np.nan, 7).write(tmp_path / "m.gguf")
    with qn.Model(path, "cpu", n_threads=1) as opened:
        yield opened


def test_a_bad_prompt_costs_only_itself(poisoned):
    prompts, options = [[1, 2], [1, 7], "", [1, 3]], {"max_tokens": 3, "logit_bias": {7: -np.inf}}
    results = dict(poisoned.iter_batch(prompts, **options))
    assert [type(results[i]) for i in range(4)] == [
        qn.Reply,
        qn.ModelFileError,
        ValueError,
        qn.Reply,
    ]
    with pytest.raises(qn.ModelFileError, match=r"^Prompt 1: .*NaN") as raised:
        poisoned.generate_batch([[1, 2], [1, 7], [1, 3]], **options)
    assert [reply and len(reply.tokens) for reply in raised.value.replies] == [3, None, 3]


def test_results_come_as_they_finish(model, monkeypatch):
    steps = record_steps(monkeypatch)
    prompts = [random_tokens(4), random_tokens(1020, seed=1)]
    results = model.iter_batch(prompts, max_tokens=200, ignore_eos=True, seed=0)
    assert next(results)[0] == 1
    assert len(steps) < 20
    assert next(results)[0] == 0


def test_ctrl_c_keeps_the_finished_replies(model, monkeypatch):
    def interrupt(generation, token):
        if generation.prompt == [3]:
            raise KeyboardInterrupt
        accept(generation, token)

    accept = Generation.accept
    monkeypatch.setattr(Generation, "accept", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        model.generate_batch([[1], [3], [2]], n_parallel=1, max_tokens=2, ignore_eos=True)
    assert [reply and len(reply.tokens) for reply in raised.value.replies] == [2, None, 2]


def test_ctrl_c_while_prompts_are_checked_has_replies_too(model):
    class Interrupting(list):
        def __iter__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        model.generate_batch([[1], Interrupting([2])])
    assert raised.value.replies == [None, None]
