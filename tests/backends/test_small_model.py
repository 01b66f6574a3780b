"""A whole model on a GPU, small enough for a software driver, which compiles shaders slowly."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.device import Case, check_cases
from qwen3next_ggml.selftest.random_model import SMALL
from qwen3next_ggml.selftest.recording import Step
from qwen3next_ggml.selftest.weights import load_weights

from ..engine.test_accuracy import error
from ..engine.test_ops import assert_right
from ..engines import accuracy_bound, last_report, logits_of, open_model, peer_logits
from ..models import make_model, random_tokens
from ..sessions import assert_holds

HEADS = {"state_width": 32, "head_width": 64, "rope_width": 16}
WIDTHS = {"width": 64, "expert_width": 32, "shared_width": 32}
SHAPES = replace(
    SMALL, layers=3, attention_interval=3, experts=4, experts_used=2, **HEADS, **WIDTHS
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("small") / "m.gguf", SHAPES)


@pytest.fixture(params=["portable", "chunked"])
def stock(request):
    return request.param


def test_ops_and_batches_match_the_reference(gpu, stock):
    steps = (Step(70), Step(), Step(), Step(33, slot=1), Step(n_seqs=3), Step(n_seqs=3))
    assert_right(Case("small", "F32", SHAPES, steps, whole_model=True), device=gpu, kernels=stock)


def test_the_self_tests_cases_run_side_by_side(gpu: str) -> None:
    steps = [Step(70), Step(), Step(n_seqs=3)] * 2
    cases = [Case(step.kind, "F32", SHAPES, [step] * 3) for step in steps]
    results = list(check_cases(cases, device=gpu, kernels="portable", n_threads=len(cases)))
    assert [{f.kind for f in findings} for findings in results] == [{c.name} for c in cases]
    assert [str(f) for findings in results for f in findings if f.failed] == []


def test_no_op_runs_on_the_cpu(path, gpu, stock, caplog):
    with open_model(path, gpu, stock) as model, model.session() as session:
        for count in (70, 1):
            session.eval(random_tokens(count))
            assert "cpu" not in {node["device"] for node in last_report(model)["nodes"]}
    assert "so the CPU does" not in caplog.text


def test_checkpoints(path, gpu, stock):
    tokens = random_tokens(140)
    with (
        open_model(path, gpu, stock, checkpoint_bytes=1 << 26) as model,
        model.session() as session,
    ):
        session.eval(tokens[:70])
        session.eval(tokens[70:])
        session.rewind(103)
        assert_holds(model, session, tokens[:103])


def test_the_accuracy_bound(path, gpu, stock):
    tokens = random_tokens(70)
    expected = reference.next_token_logprobs(
        reference.Model(load_weights(path)).eval(tokens), tokens
    )
    with open_model(path, gpu, stock) as model:
        options = peer_options(model)
        ours = [error(logits_of(model, tokens, size), tokens, expected) for size in (1, None)]
    theirs = error(peer_logits(path, tokens, options), tokens, expected)
    print(f"\n{gpu}, {stock}: errors {ours[0]:.5f} and {ours[1]:.5f}, llama.cpp's {theirs:.5f}")
    assert max(ours) <= accuracy_bound(theirs, gpu)


def test_a_token_waits_only_for_the_results_it_needs(path: Path, gpu: str) -> None:
    """A fusion that does not fire, or memory reused too soon, adds a barrier to ggml's log."""
    if not gpu.startswith("vulkan"):
        pytest.skip("only Vulkan logs its barriers")
    code = "import sys, qwen3next_ggml as qn; qn.Model(*sys.argv[1:]).session(256).eval([1])"
    log = subprocess.run(
        [sys.executable, "-c", code, path, gpu],
        env=os.environ | {"GGML_VK_SYNC_LOGGER": "1"},
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    # The longest chain of kernels through each part, each of which reads the one before.
    delta, attention, experts, output = 8, 6, 7, 2
    chain = 2 * delta + attention + SHAPES.layers * experts + output
    assert 0 < log.splitlines().count("sync") < chain
