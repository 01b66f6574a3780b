import ctypes
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest

from qwen3next_ggml import gguf
from qwen3next_ggml.bench import synthetic
from qwen3next_ggml.bench.synthetic import MIXES, SHAPES, SYNTHETIC_KEY, synthetic_model
from qwen3next_ggml.bench.synthetic.headers import plan_headers
from qwen3next_ggml.gguf.reader import read_model
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import open_native, peer_logits
from ..models import make_model, random_tokens
from ..selftest.peer_block import peer_draft_logits

NARROW = {
    "width": 256,
    "heads": 2,
    "kv_heads": 1,
    "head_width": 128,
    "key_heads": 2,
    "value_heads": 4,
    "state_width": 64,
    "experts": 16,
    "experts_used": 4,
    "expert_width": 256,
    "shared_width": 256,
    "dense_width": 512,
}


@pytest.fixture
def narrow(monkeypatch, tmp_path):
    """The real depths and architectures at a fraction of the size, cached in tmp_path."""
    small = {name: replace(shapes, vocab=24_576, **NARROW) for name, shapes in SHAPES.items()}
    monkeypatch.setattr(synthetic, "SHAPES", small)
    monkeypatch.setenv("QWEN3NEXT_CACHE", str(tmp_path))
    return small


def types(tensors):
    return {tensor.name: tensor.type for tensor in tensors}


def test_the_whole_model_has_the_real_ones_size_and_traffic():
    headers = plan_headers("whole", SHAPES["80b"], MIXES["q4_k_m"])
    sizes = {tensor.name: tensor.size for header in headers for tensor in header.tensors}
    assert sum(sizes.values()) / 2**30 == pytest.approx(45, abs=0.2)
    del sizes["token_embd.weight"]
    read = sum(size * (10 / 512 if "_exps" in name else 1) for name, size in sizes.items())
    assert read / 1e9 == pytest.approx(2.41, abs=0.005)


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_has_the_weights_that_its_name_says(name):
    sizes = {tensor: math.prod(shape) for tensor, shape in SHAPES[name].tensors().items()}
    if name in ("0.8b", "2b", "4b"):  # The real ones' output is their embedding.
        del sizes["output.weight"]
    assert sum(sizes.values()) / 1e9 == pytest.approx(float(name[:-1]), rel=0.07)


@pytest.mark.parametrize(("name", "layers"), [("80b", 4), ("35b", 8), ("27b", 8)])
def test_the_mix_is_what_llama_cpp_chooses(name, layers, narrow, tmp_path):
    shapes = replace(narrow[name], layers=layers, vocab=512, experts=4)
    source, target = make_model(tmp_path / "f32.gguf", shapes), tmp_path / "quantised.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0
    (header,) = plan_headers("slice", shapes, MIXES["q4_k_m"])
    assert types(header.tensors) == types(read_model(target).tensors.values())


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize(
    "options", [(4, "80b", "q4_k_m"), (10, "35b", "low-bit"), (4, "0.8b", "low-bit")]
)
def test_llama_cpp_runs_it_close_to_the_reference(options):
    path = synthetic_model(*options)
    assert gguf.check(path, deep=True) == []
    assert read_model(path).header.get(SYNTHETIC_KEY) is True
    tokens = random_tokens(24)
    exact = reference.Model(load_weights(path)).eval(tokens)
    assert 1.5 < exact.std() < 2.5
    assert np.abs(peer_logits(path, tokens) - exact).mean() < 0.1 * exact.std()


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize(("layers", "shapes"), [(4, "80b"), (10, "35b"), (8, "27b")])
def test_llama_cpp_runs_its_prediction_block(layers, shapes):
    path, tokens = synthetic_model(layers, shapes, prediction_block=True), random_tokens(8)
    assert gguf.check(path) == []
    with open_native(path, load_draft=True) as model:
        assert model.info.has_prediction_block and model.info.n_layer == layers
    block = reference.PredictionBlock(load_weights(path).prediction)
    previous = np.random.default_rng(0).normal(size=(8, NARROW["width"]))
    exact = block.weights.head(block.hidden(tokens, previous))
    assert 1.5 < exact.std() < 2.5
    assert np.abs(peer_draft_logits(path, tokens, previous) - exact).mean() < 0.1 * exact.std()


@pytest.mark.usefixtures("narrow")
def test_every_expert_of_every_layer_gets_traffic(monkeypatch):
    loads, experts = [], reference.experts

    def count(x, logits, shared_gate, weights):
        loads.append(np.bincount(np.argsort(logits)[:, -4:].ravel(), minlength=16))
        return experts(x, logits, shared_gate, weights)

    monkeypatch.setattr(reference, "experts", count)
    logits = reference.Model(load_weights(synthetic_model(48))).eval(random_tokens(96))
    assert len(loads) == 48 and np.min(loads) > 0 and np.max(loads) < 96 * 0.6
    # No direction is common to all tokens.
    assert logits.mean(axis=0).std() < 0.3 * logits.std()


@pytest.mark.usefixtures("narrow")
def test_it_is_made_once_even_by_two_callers_and_again_if_damaged():
    def make():
        steps = []
        return synthetic_model(progress=lambda *step: steps.append(step)), steps

    with ThreadPoolExecutor(2) as threads:
        (path, steps), (other, other_steps) = threads.map(lambda _: make(), range(2))
    assert path == other and bool(steps) != bool(other_steps)
    done, total = (steps or other_steps)[-1]
    assert done == total
    content = path.read_bytes()
    path.write_bytes(content[:-64])
    assert make()[0].read_bytes() == content


@pytest.mark.usefixtures("narrow")
def test_an_interruption_or_a_full_disk_leaves_no_model(tmp_path, monkeypatch):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        synthetic_model(12, progress=interrupt)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="QWEN3NEXT_CACHE"):
        synthetic_model(12)
    assert not any(path.is_dir() for path in tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"layers": 0}, {"shapes": "7b"}, {"mix": "q9"}])
def test_wrong_options_are_named(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        synthetic_model(cache=tmp_path, **options)
