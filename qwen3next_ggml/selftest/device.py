"""Checks every op, and a whole model, on a device."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._base.cores import default_threads
from .._engine.placement import device_list, devices
from ..gguf.layout import Shapes
from ..model import Model
from .files import write_file
from .op_checks import Finding, check_ops
from .random_model import SMALL, WIDE, Types, random_tensors
from .recording import Step, record
from .weights import load_weights

COMMON_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "IQ4_NL", "MXFP4"),
    *("Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
)
EXPERT_TYPES = ("Q2_K", "Q3_K", "IQ3_XXS", "IQ3_S")
ROUTED = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

# As in published files, the matrices of one op differ in type.
Q4_K_M = {
    "*": "Q4_K",
    "attn_qkv": "Q5_K",
    "ssm_ba": "Q8_0",
    **dict.fromkeys(["attn_v", "ffn_down_exps", "ffn_down_shexp", "ffn_down", "output"], "Q6_K"),
}
LOW_BIT = {
    "*": "Q8_0",
    **dict(zip(ROUTED, ["IQ3_XXS", "IQ3_XXS", "IQ3_S"], strict=True)),
    **dict.fromkeys(["ssm_ba", "attn_k", "ffn_gate_shexp", "ffn_up_shexp"], "BF16"),
}

# A prompt longer than a chunk, decoding, a short prompt beside it, and then three sequences of
# different lengths at once, of which one is new.
STEPS = (Step(70), *[Step()] * 7, Step(5, slot=1), *[Step(n_seqs=3)] * 3)


@dataclass(frozen=True)
class Case:
    name: str
    types: Types
    shapes: Shapes = SMALL
    steps: Sequence[Step] = STEPS
    type_k: str = "f16"
    type_v: str = "f16"
    whole_model: bool = False


def experts_in(type_name: str) -> Types:
    return {"*": "Q8_0", **dict.fromkeys(ROUTED, type_name)}


CASES = (
    Case("whole model", "F32", replace(SMALL, layers=4, attention_interval=4), whole_model=True),
    *(Case(name, name) for name in COMMON_TYPES[1:]),
    *(Case(f"{name} experts", experts_in(name)) for name in EXPERT_TYPES),
    Case("80B widths, Q4_K_M", Q4_K_M, WIDE),
    Case("80B widths, low-bit", LOW_BIT, WIDE),
    Case("512 experts", Q4_K_M, replace(SMALL, experts=512, experts_used=10)),
    Case("qwen35moe", Q4_K_M, replace(SMALL, architecture="qwen35moe")),
    Case("qwen35", Q4_K_M, replace(SMALL, architecture="qwen35", value_heads=6)),
    Case("Q8_0 KV cache", "F16", type_k="q8_0", type_v="q8_0"),
)


def check_case(case: Case, **model_options: Any) -> list[Finding]:
    """Make the case's model, and check it under these options of `Model`."""
    # Windows cannot remove a file that an exception's traceback still has mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tensors = random_tensors(case.shapes, case.types)
        path = write_file(Path(folder, "selftest.gguf"), case.shapes.metadata(), tensors)
        with Model(path, n_ctx=512, n_ubatch=512, **model_options) as model:
            recording = record(model, case.steps, type_k=case.type_k, type_v=case.type_v)
        return check_ops(load_weights(path), recording, case.whole_model)


def check_cases(cases: Sequence[Case], **model_options: Any) -> Iterator[list[Finding]]:
    """The findings of each case, in order."""

    def check(case: Case) -> list[Finding]:
        return check_case(case, **model_options)

    if not _on_vulkan(model_options):
        yield from map(check, cases)
        return
    # Vulkan compiles a shader on the thread that first needs it, which takes far longer than the
    # case itself. Each weight type has shaders of its own, and threads share the others.
    with ThreadPoolExecutor(model_options.get("n_threads") or default_threads()) as pool:
        yield from pool.map(check, cases)


def _on_vulkan(model_options: dict[str, Any]) -> bool:
    names = device_list(model_options.get("device", "auto"), model_options.get("rpc") or ())
    if names == ["auto"]:
        names = [found.name for found in devices() if found.name != "cpu"]
    return bool(names) and all(name.startswith("vulkan") for name in names)
