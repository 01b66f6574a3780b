"""Fixtures and options that every test may use."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import qwen3next_ggml as qn

from .models import LIGHT, make_model


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        default=os.environ.get("QWEN3NEXT_TEST_DEVICES", ""),
        help="the devices to test, separated by spaces (default: $QWEN3NEXT_TEST_DEVICES, or all)",
    )
    parser.addoption("--slow", action="store_true", help="run the tests marked slow too")


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and the tests' subprocesses inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpu: runs on a device other than the CPU")
    config.addinivalue_line("markers", "slow: takes minutes or gigabytes, and needs --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each device; one that takes `gpu`, on all but the CPU."""
    for argument in {"device", "gpu"} & set(metafunc.fixturenames):
        names = metafunc.config.getoption("--devices").split() or [d.name for d in qn.devices()]
        cases = [pytest.param(name, marks=pytest.mark.gpu) for name in names if name != "cpu"]
        if not cases:
            absent = [pytest.mark.gpu, pytest.mark.skip(reason="no device but the CPU")]
            cases = [pytest.param("gpu", marks=absent)]
        if argument == "device" and "cpu" in names:
            cases.insert(0, "cpu")
        metafunc.parametrize(argument, cases, scope="session")
    if "narrower_isa" in metafunc.fixturenames:
        (widest,) = (device.tuned for device in qn.devices() if device.name == "cpu")
        family = ["amx", "avx512", "avx512bw", "avx2", "scalar"]
        others = {"neon": ["neon", "scalar"], "avxvnni": ["avxvnni", "avx2", "scalar"]}
        family = others.get(widest, family)
        narrower = family[family.index(widest) + 1 :]
        metafunc.parametrize("narrower_isa", narrower, indirect=True)


@pytest.fixture(scope="session", params=["auto", "portable", "chunked"])
def kernels(request):
    return request.param


@pytest.fixture
def cuda(gpu):
    (found,) = (device for device in qn.devices() if device.name == gpu)
    if not found.tuned or not gpu.startswith("cuda"):
        pytest.skip(f"{found.description} has no tuned CUDA kernels")
    return gpu


@pytest.fixture
def narrower_isa(request, monkeypatch):
    """Caps the CPU's kernels at each instruction set below the one that other tests use."""
    monkeypatch.setenv("QWEN3NEXT_ISA", request.param)


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """A random F32 Qwen3-Next with a layer of each kind, 512 tokens and a chat template."""
    return make_model(tmp_path_factory.mktemp("model") / "random.gguf")


def _reference_file(name):
    beside = Path(__file__).parents[2] / "shared" / "models"
    path = Path(os.environ.get("QWEN3NEXT_TEST_MODELS", beside)) / name
    if not path.exists():
        pytest.skip(f"{name} is absent: set QWEN3NEXT_TEST_MODELS to its folder")
    return path


@pytest.fixture(scope="session")
def tiny_path():
    """A trained 4-layer Qwen3-Next in BF16."""
    return _reference_file("tiny-bf16.gguf")


@pytest.fixture(scope="session")
def tiny_reference():
    """Its answers in transformers: tokens, rows, logits, logprobs, prompt and greedy."""
    with np.load(_reference_file("tiny-reference.npz")) as arrays:
        return dict(arrays)


@pytest.fixture(scope="session")
def agent_path():
    """A trained 8-layer dense Qwen3.5 in BF16, with a prediction block and Qwen3.5's template."""
    return _reference_file("agent-bf16.gguf")


@pytest.fixture(scope="session")
def agent_reference():
    """Its answers in float32: tokens, logprobs, draft_logprobs and draft_best."""
    with np.load(_reference_file("agent-reference.npz")) as arrays:
        return dict(arrays)


@pytest.fixture(scope="session")
def light_path(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "light.gguf", **LIGHT)


@pytest.fixture
def model(light_path):
    with qn.Model(light_path, "cpu", n_threads=1, n_ctx=1024) as opened:
        yield opened


@pytest.fixture
def device_model(light_path, device):
    with qn.Model(light_path, device, n_threads=1, n_ctx=1024) as opened:
        yield opened
