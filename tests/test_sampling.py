import math

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine import sampling
from qwen3next_ggml.selftest.reference import log_softmax

from .models import Draft, random_tokens
from .sessions import fresh_logits

PROMPT = random_tokens(3)
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def tokens_of(model, count=12, prompt=PROMPT, **options):
    return model.generate(prompt, max_tokens=count, ignore_eos=True, **options).tokens


def test_seeds(device_model):
    tokens_of(device_model)  # so that every run below evaluates the same steps
    for seed in (0, 1, 2**32 - 1):
        assert tokens_of(device_model, seed=seed) == tokens_of(device_model, seed=seed)
    assert tokens_of(device_model, seed=1) != tokens_of(device_model, seed=2)
    assert tokens_of(device_model, **OFF) != tokens_of(device_model, **OFF)


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_each_filter_keeps_just_its_tokens(device_model, name):
    probabilities = np.exp(log_softmax(fresh_logits(device_model, PROMPT).astype(np.float64)))
    best = np.argsort(-probabilities)[:4]
    p = probabilities[best]
    three = {"top_k": 3, "top_p": p[:3].sum() - p[2] / 2, "min_p": p[2:].mean() / p[0]}
    options = OFF | {name: three[name], "temperature": 10}
    drawn = {tokens_of(device_model, 1, seed=seed, **options)[0] for seed in range(40)}
    assert drawn == set(best[:3])


@pytest.mark.parametrize("name", ["repeat_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_see_the_prompt_and_the_reply(device_model, name):
    prompt = list(range(0, 500, 2))
    options = {"temperature": 0, "prompt": prompt, name: 100}
    reply = tokens_of(device_model, 30, repeat_last_n=-1, **options)
    assert len(set(prompt + reply)) == len(prompt + reply)
    assert set(prompt) & set(tokens_of(device_model, 30, repeat_last_n=0, **options))


@pytest.mark.parametrize(
    "options", [OFF, {"top_k": 0}, {"top_k": 0, "min_p": 0, "presence_penalty": 1.5}, {}], ids=str
)
def test_a_seed_gives_one_text_whoever_finds_the_candidates(device_model, options):
    """Asking for log-probabilities makes a GPU find more candidates, and changes nothing else."""
    tokens_of(device_model)
    alone = tokens_of(device_model, seed=5, **options)
    assert tokens_of(device_model, seed=5, logprobs=256, **options) == alone
    others = [PROMPT, random_tokens(3, seed=1)]
    batch = device_model.generate_batch(others, max_tokens=4, ignore_eos=True, seed=5, **options)
    assert batch[0].tokens == alone[:4]


def test_logit_bias_is_added_to_the_logits(device_model):
    logits = fresh_logits(device_model, PROMPT)
    best, second, low = (int(token) for token in np.argsort(-logits)[[0, 1, 400]])
    gap = float(logits[best] - logits[low])
    for bias, want in [
        ({best: -math.inf}, second),
        ({low: gap - 0.1}, best),
        ({str(low): gap + 0.1}, low),
    ]:
        assert tokens_of(device_model, 1, temperature=0, logit_bias=bias) == [want]


@pytest.mark.parametrize("count", [0, 5])
def test_logprobs_are_the_models_own(device_model, count):
    options = OFF | {"temperature": 5, "logit_bias": {7: 3}, "seed": 1, "ignore_eos": True}
    stream = device_model.stream(PROMPT, max_tokens=4, logprobs=count, **options)
    events = [event for event in stream.events() if isinstance(event, qn.TokenLogprobs)]
    assert events == stream.reply.logprobs
    assert [event.token for event in events] == stream.reply.tokens
    for index, event in enumerate(events):
        want = log_softmax(fresh_logits(device_model, PROMPT + stream.reply.tokens[:index]))
        assert [top.logprob for top in event.top] == pytest.approx(
            -np.sort(-want)[:count], abs=0.01
        )
        for entry in (event, *event.top):
            assert entry.logprob == pytest.approx(want[entry.token], abs=0.01)
            assert entry.data.decode(errors="replace") == device_model.detokenize([entry.token])
    assert device_model.generate(PROMPT, max_tokens=1).logprobs is None


def test_one_nan_logit_raises(tmp_path, device):
    path = Draft.random().scale("output.weight", math.nan, 300).write(tmp_path / "m.gguf")
    with qn.Model(path, device, n_ctx=64) as model:
        for options in ({}, {"temperature": 0}, OFF, {"grammar": 'root ::= "a"'}):
            with pytest.raises(qn.ModelFileError, match="NaN"):
                tokens_of(model, **options)


def test_the_file_sets_the_defaults_and_the_caller_overrides_them(tmp_path):
    path = Draft.random().set("general.sampling.top_k", 1).write(tmp_path / "m.gguf")
    with qn.Model(path, "cpu") as model:
        greedy = tokens_of(model, temperature=0)
        assert tokens_of(model, seed=1, top_k=None) == greedy != tokens_of(model, seed=1, top_k=40)


def test_a_files_nonsense_is_ignored_with_a_warning(caplog):
    keys = {"temp": "0.600000", "top_p": "7", "top_k": "many", "penalty_last_n": "128"}
    found = sampling.defaults(lambda key: keys.get(key.removeprefix("general.sampling.")))
    assert [found[name] for name in ("temperature", "top_p", "top_k", "repeat_last_n")] == [
        0.6,
        0.95,
        40,
        128,
    ]
    assert len(caplog.messages) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": 2.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repeat_penalty": 0},
        {"presence_penalty": 1e300},
        {"seed": 2**32},
        {"logit_bias": {512: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
        {"logprobs": 257},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(model, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        model.stream("a", **options)
