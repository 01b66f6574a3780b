"""Every tier of every op, held to the reference."""

from dataclasses import replace

import numpy as np
import pytest

from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.gguf.tensor_types import TYPES
from qwen3next_ggml.selftest import random_model
from qwen3next_ggml.selftest.device import (
    CASES,
    COMMON_TYPES,
    EXPERT_TYPES,
    LOW_BIT,
    Q4_K_M,
    ROUTED,
    Case,
    check_case,
    experts_in,
)
from qwen3next_ggml.selftest.random_model import SMALL, WIDE
from qwen3next_ggml.selftest.recording import Step

from ..engines import THREADS

OTHER_TYPES = (
    *("Q4_1", "Q5_0", "Q5_1", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "NVFP4", "F8_E4M3"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"),
)
SHORT = (Step(19), *[Step()] * 3, *[Step(n_seqs=2)] * 2)


def sized(name, types="Q8_0", steps=None, **sizes):
    case = Case(name, types, replace(SMALL, **sizes))
    return replace(case, steps=steps) if steps else case


def around(*boundaries):
    """In a slot for each boundary, prompts just below, at and just above it, and one more token."""
    lengths = [(slot, n) for slot, b in enumerate(boundaries) for n in (b - 1, b, b + 1, 1)]
    return [Step(n, slot) for slot, n in lengths]


def batches(*sizes):
    """Sequences of many lengths, in batches that start at different slots."""
    prompts = [Step(2 + 3 * slot, slot) for slot in range(4)]
    return [*prompts, *(Step(slot=size % 3, n_seqs=size) for size in sizes)]


def rotated(types, shift):
    """Another type for each matrix."""
    roles = ["attn_qkv", "attn_gate", "ssm_ba", "ssm_out", "attn_q", "attn_k", "attn_v"]
    roles += ["attn_output", *ROUTED, "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "*"]
    return {role: types[(shift + i) % len(types)] for i, role in enumerate(roles)}


AT_80B_WIDTHS = [
    *(Case(f"80B widths, {name}", name, WIDE) for name in COMMON_TYPES),
    *(Case(f"80B widths, {name} experts", experts_in(name), WIDE) for name in EXPERT_TYPES),
]
MIXES = [
    *(Case(f"mix {i}", rotated(COMMON_TYPES + EXPERT_TYPES, i)) for i in (0, 4, 8, 12)),
    *(sized(name, name, SHORT) for name in OTHER_TYPES),
    sized("beta and alpha differ", {"*": "Q8_0", "ssm_beta": "F16"}, architecture="qwen35"),
    sized("quantised router", {"*": "Q8_0", "ffn_gate_inp": "Q8_0"}),
    Case("Q8_0 keys", "F16", type_k="q8_0"),
    Case("Q8_0 values", "F16", type_v="q8_0"),
]
EXPERT_SHAPES = [
    sized("one expert", Q4_K_M, experts=1, experts_used=1),
    sized("all 7 experts", Q4_K_M, experts=7, experts_used=7),
    sized("1 of 33 experts", LOW_BIT, experts=33, experts_used=1),
    sized("17 of 131 experts", Q4_K_M, experts=131, experts_used=17),
    sized("40 of 600 experts", experts=600, experts_used=40, expert_width=32),
    sized("widths of 3 and 5 blocks", Q4_K_M, width=768, expert_width=768, shared_width=1280),
    sized("narrow shared expert", Q4_K_M, expert_width=512, vocab=1001),
    sized("widths of 32s", width=160, expert_width=96, shared_width=32, vocab=301),
    sized("4-bit widths of 32s", "Q4_0", width=288, expert_width=352, shared_width=224),
    sized("any widths", "F16", width=100, expert_width=37, shared_width=50, vocab=263),
    sized("dense, any widths", "F32", architecture="qwen35", width=72, dense_width=131),
]
HEAD_SHAPES = [
    sized("one head", heads=1, kv_heads=1, key_heads=1, value_heads=1),
    sized("groups of 3", heads=9, kv_heads=3, key_heads=3, value_heads=9),
    sized("no groups", heads=5, kv_heads=5, key_heads=5, value_heads=5),
    sized("large groups", heads=16, kv_heads=1, key_heads=1, value_heads=8),
    sized(
        "tiled heads", architecture="qwen35moe", heads=6, kv_heads=1, key_heads=3, value_heads=12
    ),
    sized("heads of 64 and 128", state_width=64, head_width=128, rope_width=32),
    sized("heads of 32 and 64", state_width=32, head_width=64, rope_width=64),
    sized("heads of 256", state_width=256, rope_width=256, conv_kernel=2),
    sized("heads of 96 and 80", "F32", state_width=96, head_width=80, rope_width=20, conv_kernel=3),
    sized("heads of 20 and 24", "F32", state_width=20, head_width=24, rope_width=6, conv_kernel=7),
    sized("delta layers only", attention_interval=3),
    sized("attention only", attention_interval=1),
]
LENGTHS = [
    Case("prompts near 2 to 32", Q4_K_M, steps=around(2, 4, 8, 12, 16, 24, 32)),
    Case("prompts near 48 to 128", Q4_K_M, steps=around(48, 64, 96, 128)),
    Case("prompts near 256", Q4_K_M, steps=around(256)),
    Case("prompts near 512", "F16", steps=[Step(511), Step(513, slot=1), Step(), Step(), Step()]),
]
DEPTHS = [
    Case("low-bit prompts", LOW_BIT, steps=around(4, 16, 64)),
    Case("batches", Q4_K_M, steps=batches(2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33)),
    Case("across a bucket", Q4_K_M, steps=[Step(254), *[Step()] * 4, Step(255), Step()]),
    Case("a batch across a bucket", "F16", steps=[Step(254, slot=1), *[Step(n_seqs=3)] * 4]),
    Case("deep", Q4_K_M, steps=[Step(1100), *[Step()] * 3, Step(9), *[Step(n_seqs=2)] * 2]),
    Case("deep Q8_0 cache", "F16", steps=[Step(520), *SHORT], type_k="q8_0", type_v="q8_0"),
]
# Beyond what fits in a GPU's shared memory, or in one dimension of its grid.
LARGE = [
    Case("80B widths, long prompt", Q4_K_M, WIDE, [Step(520), Step(n_seqs=16)]),
    sized("long rows", Q4_K_M, SHORT, width=5120),
    sized("long dense rows", Q4_K_M, SHORT, architecture="qwen35", dense_width=17408),
    sized("long expert rows", Q4_K_M, SHORT, experts=12, experts_used=10, expert_width=2048),
    sized("full vocabulary", Q4_K_M, SHORT, vocab=248_320),
    sized("long prompt, 512 experts", Q4_K_M, [Step(600)], layers=1, experts=512, experts_used=10),
    sized(
        "70,000 choices of expert",
        steps=[Step(4400)],
        **{"layers": 1, "key_heads": 1, "value_heads": 1, "vocab": 64},
        **{"experts": 20, "experts_used": 16, "expert_width": 64},
    ),
]

EVERYWHERE = [*CASES, *MIXES, *EXPERT_SHAPES, *HEAD_SHAPES, *LENGTHS, *DEPTHS]
CASES_BY_KERNELS = {
    "auto": [*EVERYWHERE, *AT_80B_WIDTHS, *LARGE],
    # Its products are ggml's, which do not depend on the widths.
    "portable": EVERYWHERE,
    # It differs from `portable` in the delta rule alone.
    "chunked": [CASES[0], Case("80B widths", "Q8_0", WIDE), *HEAD_SHAPES, *LENGTHS],
}


@pytest.fixture(autouse=True)
def quick_codebook_types(monkeypatch):
    """ggml takes seconds to get ready to quantise to IQ1 and IQ2, whose bits may be anything. So
    draw random blocks, and keep those whose values have the right size."""

    def encode(values, type_):
        block = TYPES[type_]
        if not block.name.startswith(("IQ1", "IQ2")):
            return quantize(values, type_)
        blocks = np.random.default_rng(0).integers(256, size=(8192, block.block_bytes), dtype="u1")
        sizes = np.abs(dequantize(blocks, type_)).mean(axis=1) / np.abs(values).mean()
        return blocks[(sizes > 0.5) & (sizes < 2)]

    monkeypatch.setattr(random_model, "quantize", encode)


def assert_right(case, **options):
    failures = [f for f in check_case(case, n_threads=THREADS, **options) if f.failed]
    if failures:
        pytest.fail("\n".join(map(str, failures)), pytrace=False)


@pytest.mark.parametrize(
    ("tiers", "case"),
    [
        pytest.param(tiers, case, id=f"{tiers}-{case.name}")
        for tiers, cases in CASES_BY_KERNELS.items()
        for case in cases
    ],
)
def test_ops_match_the_reference(device, tiers, case):
    assert_right(case, device=device, kernels=tiers)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.shapes is SMALL]
    + [*EXPERT_SHAPES[-5:], *HEAD_SHAPES[4:10], LENGTHS[0]],
    ids=lambda case: case.name,
)
def test_ops_match_the_reference_on_narrower_instruction_sets(narrower_isa, case):
    assert_right(case, device="cpu")


@pytest.mark.parametrize("types", [Q4_K_M, LOW_BIT], ids=["Q4_K_M", "low-bit"])
@pytest.mark.parametrize("placement", ["experts in RAM", "uploaded", "one layer", "two stages"])
def test_ops_match_the_reference_in_every_placement(monkeypatch, gpu, placement, types):
    monkeypatch.setenv("QWEN3NEXT_UPLOAD_TOKENS", "2" if placement == "uploaded" else "1000")
    options = {
        "experts in RAM": {"n_cpu_moe": 1},
        "uploaded": {"n_cpu_moe": 2},
        "one layer": {"n_gpu_layers": 1},
        "two stages": {"device": [gpu, gpu], "tensor_split": [1, 1]},
    }
    assert_right(Case(placement, types, whole_model=True), **{"device": gpu} | options[placement])


def test_a_cache_type_that_does_not_fit_the_heads_is_refused():
    with pytest.raises(ValueError, match=r"(?i)q8_0"):
        assert_right(replace(sized("", "F32", head_width=80), type_k="q8_0"), device="cpu")
