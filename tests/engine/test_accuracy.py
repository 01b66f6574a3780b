"""The accuracy bound.

A run's error is the mean absolute difference between its log-probability of each next token and
the reference's. Ours may be 1.5 times llama.cpp's on the same file and device, plus a little.
"""

import ctypes
import functools
import os

import numpy as np
import pytest

from qwen3next_ggml.bench.synthetic import synthetic_model
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.device import Q4_K_M
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import THREADS, accuracy_bound, logits_of, open_model, peer_logits
from ..models import make_model, random_tokens

FILE_TYPES = {"F32": "ALL_F32", "BF16": None, "Q8_0": "MOSTLY_Q8_0", "Q4_K_M": "MOSTLY_Q4_K_M"}


def error(logits, tokens, expected):
    return np.abs(reference.next_token_logprobs(logits, tokens) - expected).mean()


@pytest.fixture(scope="session")
def tiny_version(tiny_path, tmp_path_factory):
    """The reference model, converted by llama.cpp's quantiser."""

    @functools.cache
    def convert(name):
        import llama_cpp

        if FILE_TYPES[name] is None:
            return tiny_path
        path = tmp_path_factory.mktemp("tiny") / f"tiny-{name}.gguf"
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype, params.nthread = (
            getattr(llama_cpp, f"LLAMA_FTYPE_{FILE_TYPES[name]}"),
            THREADS,
        )
        paths = map(os.fsencode, (tiny_path, path))
        assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)) == 0
        return path

    return convert


@pytest.fixture(scope="session")
def assert_within_bound(tiny_version, tiny_reference):
    tokens, expected = tiny_reference["tokens"].tolist(), tiny_reference["logprobs"]
    peer_errors = {}

    def check(file_type, device, kernels, sizes):
        path = tiny_version(file_type)
        with open_model(path, device, kernels) as model:
            options = peer_options(model)
            errors = {
                size: error(logits_of(model, tokens, size), tokens, expected) for size in sizes
            }
        if (path, device) not in peer_errors:
            peer_errors[path, device] = error(peer_logits(path, tokens, options), tokens, expected)
        assert np.max(list(errors.values())) <= accuracy_bound(peer_errors[path, device], device), (
            errors
        )

    return check


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_reference_model(assert_within_bound, device, kernels, file_type):
    assert_within_bound(file_type, device, kernels, sizes=(1, 63, 64, 65, None))


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_reference_model_on_narrower_instruction_sets(assert_within_bound, narrower_isa, file_type):
    assert_within_bound(file_type, "cpu", "auto", sizes=(1, None))


def test_greedy_reply_is_the_references(tiny_path, tiny_reference, device, kernels):
    with open_model(tiny_path, device, kernels) as model, model.session() as session:
        reply = [int(session.eval(tiny_reference["prompt"]).argmax())]
        while len(reply) < len(tiny_reference["greedy"]):
            reply.append(int(session.eval(reply[-1:]).argmax()))
    assert reply == tiny_reference["greedy"].tolist()


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen35"])
def test_qwen35_matches_llama_cpp(tmp_path, device, architecture):
    sizes = {"layers": 4, "attention_interval": 4, "key_heads": 2, "value_heads": 6}
    path = make_model(tmp_path / "m.gguf", architecture=architecture, **sizes)
    tokens = random_tokens(80)
    expected = reference.next_token_logprobs(peer_logits(path, tokens), tokens)
    with open_model(path, device) as model:
        for size in (1, None):
            differences = reference.next_token_logprobs(logits_of(model, tokens, size), tokens)
            assert np.median(np.abs(differences - expected)) < accuracy_bound(0.002, device)


@pytest.mark.parametrize("n_ubatch", [1, 2, 63, 64, 65])
def test_micro_batches_do_not_change_the_logits(model_path, device, n_ubatch):
    tokens = random_tokens(129)
    expected = reference.Model(load_weights(model_path)).eval(tokens)
    with open_model(model_path, device, n_ubatch=n_ubatch) as model:
        every = logits_of(model, tokens)
        with model.session() as session:
            # With only the last logits wanted, the last layer runs on one row.
            last = [session.eval(piece) for piece in (tokens[:64], tokens[64:])]
    limit = 0.002 if device == "cpu" else 0.02
    assert np.median(np.abs(every - expected).mean(axis=1)) < limit
    assert np.abs(np.array(last) - expected[[63, 128]]).mean() < limit


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["q4_k_m", "low-bit", "2-bit"])
def test_synthetic_slice(device, mix, cache):
    """The code that the benchmarks time. Run with -s to see the errors."""
    path, tokens = synthetic_model(mix=mix), random_tokens(512)
    with open_model(path, device) as model:
        runs = {size: logits_of(model, tokens, size) for size in (None, 1)}
        options, key = peer_options(model), f"reference/{model._native.fingerprint():x}"
    # The reference takes a minute, so pytest's cache keeps its answers.
    if (expected := cache.get(key, None)) is None:
        logits = reference.Model(load_weights(path)).eval(tokens)
        cache.set(key, expected := reference.next_token_logprobs(logits, tokens).tolist())
    for size, logits in runs.items():
        ours = error(logits, tokens, expected)
        theirs = error(peer_logits(path, tokens, options, size), tokens, expected)
        phase = "decode" if size else "prefill"
        print(f"\n{mix}, {device}, {phase}: error {ours:.4f}, llama.cpp's {theirs:.4f}")
        assert ours <= accuracy_bound(theirs, device)


@pytest.mark.slow
def test_logits_stay_finite_after_100000_tokens(tmp_path, device):
    path = make_model(tmp_path / "m.gguf", types=Q4_K_M, heads=1, kv_heads=1)
    with open_model(path, device, n_ctx=100_016) as model, model.session() as session:
        # Repeated tokens give identical keys, the hardest input of the chunked delta rule.
        for tokens in (random_tokens(50_000), [7] * 50_000, *[[7]] * 16):
            assert np.isfinite(session.eval(tokens)).all()
