"""The reference itself, against transformers and llama.cpp."""

import numpy as np
import pytest

from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import peer_logits
from ..models import Draft, make_model, random_tokens
from .peer_block import peer_draft_logits


def test_matches_transformers(tiny_path, tiny_reference):
    tokens = tiny_reference["tokens"]
    logits = reference.Model(load_weights(tiny_path)).eval(tokens)
    # transformers computed in float32.
    np.testing.assert_allclose(logits[tiny_reference["rows"]], tiny_reference["logits"], atol=2e-4)
    logprobs = reference.next_token_logprobs(logits, tokens)
    assert np.abs(logprobs - tiny_reference["logprobs"]).mean() < 1e-5


def test_prediction_block_matches_the_trained_model(agent_path, agent_reference):
    tokens = agent_reference["tokens"][:200]
    logits = reference.draft_logits(load_weights(agent_path), tokens)
    errors = reference.next_token_logprobs(logits, tokens) - agent_reference["draft_logprobs"][:199]
    assert np.abs(errors).mean() < 1e-5 and np.abs(errors).max() < 2e-4
    assert logits[:199].argmax(1).tolist() == agent_reference["draft_best"][:199].tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matches_llama_cpp(tmp_path, architecture):
    path = make_model(tmp_path / "m.gguf", architecture=architecture, value_heads=6)
    tokens = random_tokens(20)
    expected = reference.Model(load_weights(path)).eval(tokens)
    # llama.cpp keeps its KV cache in F16.
    np.testing.assert_allclose(peer_logits(path, tokens), expected, atol=5e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_prediction_block_matches_llama_cpp(tmp_path, architecture):
    draft = Draft.random(architecture=architecture, prediction_block=True)
    whole, tokens = draft.write(tmp_path / "m.gguf"), random_tokens(20)
    separate = draft.split_off_prediction_block().write(tmp_path / "mtp.gguf")
    weights = load_weights(draft.write(tmp_path / "trunk.gguf"), separate)
    hidden = reference.Model(weights).hidden(tokens)
    previous = np.vstack([0 * hidden[:1], hidden[:-1]])
    expected = reference.draft_logits(weights, tokens)
    for path in (whole, separate):
        np.testing.assert_allclose(peer_draft_logits(path, tokens, previous), expected, atol=5e-3)


def test_continues_a_sequence(model_path):
    weights, tokens = load_weights(model_path), random_tokens(12)
    model = reference.Model(weights)
    pieces = [model.eval(piece) for piece in np.split(tokens, [1, 3, 8])]
    np.testing.assert_allclose(np.vstack(pieces), reference.Model(weights).eval(tokens), atol=1e-10)
