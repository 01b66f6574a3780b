"""Models that are too large for the GPU's free memory."""

import contextlib
import re

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native

from ..engines import Stepper, logits_of, open_model
from ..models import make_model, random_tokens

# These take nearly all of the GPU's memory, so nothing may run beside them.
pytestmark = pytest.mark.slow

MB = 10**6


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Four layers with 201 MB of experts each, and little else."""
    sizes = {"layers": 4, "width": 256, "experts": 128, "expert_width": 512}
    return make_model(tmp_path_factory.mktemp("model") / "m.gguf", **sizes)


def free_bytes(gpu):
    return next(d.free_bytes for d in qn.devices() if d.name in (gpu, f"{gpu}:0"))


@contextlib.contextmanager
def leaving_free(gpu, n_bytes, ballast_path):
    """Fills the GPU with another model's KV cache, in extents: pages would be millions."""
    with (
        open_model(ballast_path, gpu, "portable") as model,
        _native.Context(model._native, 1) as context,
    ):
        held = []
        # An extent is rounded up.
        while (excess := free_bytes(gpu) - n_bytes) > 8 * MB:
            held.append(context.open())
            context.reserve(held[-1], min(excess // 2, 2**31) // context.part_bytes(held[-1], "kv"))
        yield


def test_a_refused_load_names_the_bytes_and_leaks_nothing(path, model_path, gpu):
    with leaving_free(gpu, 500 * MB, model_path):
        before = free_bytes(gpu)
        with pytest.raises(qn.DeviceError) as refusal:
            open_model(path, gpu)
        assert re.search(r"8\d\d\.\d MB needed, \d+\.\d MB free.*n_cpu_moe", str(refusal.value))
        assert free_bytes(gpu) == before
        with open_model(path, gpu, n_cpu_moe=4) as model:
            assert np.isfinite(logits_of(model, random_tokens(3))).all()


def test_fitting_keeps_as_few_experts_in_ram_as_it_must(path, model_path, gpu):
    tokens = random_tokens(40)
    with open_model(path, gpu, n_cpu_moe="auto") as model:
        assert model.info.n_cpu_moe == 0
        expected = logits_of(model, tokens)
    # Fitting leaves 512 MB free, and room for one layer's experts to pass through.
    whole_layers = {"n_cpu_moe": "auto", "moe_cache_bytes": 0}
    with leaving_free(gpu, 1050 * MB, model_path), open_model(path, gpu, **whole_layers) as model:
        assert model.info.n_cpu_moe == 3
        errors = np.abs(logits_of(model, tokens) - expected).max(axis=1)
    assert np.median(errors) < 1e-2 * np.abs(expected).max()  # a near tie may flip an expert


def test_a_cache_fills_the_spare_memory_and_gives_way(path, model_path, cuda):
    tokens = random_tokens(40)
    with open_model(path, cuda) as model:
        expected = logits_of(model, tokens)
    with (
        leaving_free(cuda, 1050 * MB, model_path),
        open_model(path, cuda, n_cpu_moe="auto") as model,
    ):
        assert model.info.n_cpu_moe == 4 and model.info.moe_cache_bytes > 400 * MB
        stepper, before = Stepper(model), free_bytes(cuda)
        assert before < 600 * MB
        length = (before + 100 * MB) // model.info.kv_bytes_per_token
        stepper.context.reserve(stepper.sequences[0], length)
        errors = np.abs(logits_of(model, tokens, 1) - expected).max(axis=1)
    assert np.median(errors) < 1e-2 * np.abs(expected).max()
