"""Every op, type and layout of our graphs, held against what each back end accepts.

The graphs are built on the CPU, which stands in for each back end. Run with -s to see the list.
"""

import pytest

from qwen3next_ggml import _native
from qwen3next_ggml._native import ALL_LOGITS, LAST_LOGITS
from qwen3next_ggml.selftest.device import COMMON_TYPES, EXPERT_TYPES, LOW_BIT, Q4_K_M

from ..engine.test_ops import rotated
from ..engines import Stepper, open_model
from ..models import make_model
from .accepted import RULES, VIEWS, accepts
from .test_lowerings import AVOIDABLE

ODD = {"width": 100, "expert_width": 37, "shared_width": 50, "experts": 5, "vocab": 263}
MODELS = {
    "Q4_K_M": {"types": Q4_K_M},
    "low-bit": {"types": LOW_BIT},
    "other types": {"types": rotated(COMMON_TYPES + EXPERT_TYPES, 0)},
    "qwen35moe": {"types": "Q8_0", "architecture": "qwen35moe", "value_heads": 6},
    "qwen35": {"types": "Q8_0", "architecture": "qwen35"},
    "narrow heads": {"state_width": 32, "head_width": 64, "key_heads": 1, "value_heads": 3, **ODD},
    "odd heads": {"state_width": 20, "head_width": 24, "rope_width": 6, "conv_kernel": 6, **ODD},
}
# tokens, sequences, logits
STEPS = [([66], LAST_LOGITS), ([3], ALL_LOGITS), ([1], LAST_LOGITS), ([1, 1, 1], ALL_LOGITS)]
STEPS += [([1, 3, 40], LAST_LOGITS)]

pytestmark = pytest.mark.parametrize("back_end", [name for name in RULES if name != "cuda"])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accepted")
    return {name: make_model(folder / f"{name}.gguf", **sizes) for name, sizes in MODELS.items()}


@pytest.fixture(autouse=True)
def stand_in(back_end, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_LOWER_AS", back_end)


def model_nodes(path, kernels, **caches):
    with open_model(path, "cpu", kernels) as model:
        stepper = Stepper(model, **caches)
        for lengths, logits in STEPS:
            yield from stepper.step(*lengths, logits=logits)["nodes"]
        yield from stepper.step(3, 2, tentative=True)["nodes"]
        yield from stepper.commit()["nodes"]


def describe(node):
    def layout(t):
        return "" if t["contiguous"] else " rows" if t["contiguous_rows"] else " strided"

    sources = ", ".join(t["type"] + layout(t) for t in node["sources"])
    return f"{node['op']}({sources}) -> {node['type']}{layout(node)}"


def assert_accepted(back_end, nodes):
    nodes = [node for node in nodes if node["op"] not in VIEWS]
    assert nodes
    print("", *sorted(set(map(describe, nodes))), sep="\n")
    refused = {describe(node): node for node in nodes if not accepts(back_end, node)}
    assert not refused


@pytest.mark.parametrize("stock", ["portable", "chunked"])
@pytest.mark.parametrize("name", MODELS)
def test_models(back_end, paths, name, stock, monkeypatch):
    if name == "odd heads" and back_end in ("metal", "hip"):
        # These two say themselves that they have no attention for such heads.
        monkeypatch.setenv("QWEN3NEXT_AVOID_OPS", "FLASH_ATTN_EXT")
    assert_accepted(back_end, model_nodes(paths[name], stock))


def test_a_quantised_cache(back_end, paths):
    nodes = model_nodes(paths["Q4_K_M"], "portable", type_k="q8_0", type_v="q8_0")
    assert_accepted(back_end, nodes)


@pytest.mark.parametrize("name", ["qwen35moe", "narrow heads"])
def test_the_other_lowerings(back_end, paths, name, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_AVOID_OPS", ",".join(AVOIDABLE))
    assert_accepted(back_end, model_nodes(paths[name], "portable", type_v="q8_0"))


@pytest.mark.parametrize(
    ("n_seqs", "n_tokens", "widths", "backward"),
    [
        (3, 5, (32, 32), False),
        (3, 1, (20, 7), False),
        (2, 70, (20, 7), False),
        (1, 70, (20, 7), True),
    ],
)
def test_the_delta_rule_alone(back_end, n_seqs, n_tokens, widths, backward):
    with _native.DeltaRule("cpu", "portable", 1) as rule:
        rule.prepare(_native.DeltaShape(n_seqs, n_tokens, 3, 3, *widths, 0.5), backward)
        assert_accepted(back_end, rule.report()["nodes"])


def test_the_rules_refuse_what_the_cpu_alone_runs(back_end, paths, monkeypatch):
    monkeypatch.delenv("QWEN3NEXT_LOWER_AS")
    nodes = model_nodes(paths["odd heads"], "portable")
    assert "GATED_DELTA_NET" in {node["op"] for node in nodes if not accepts(back_end, node)}
