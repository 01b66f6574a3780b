"""The rules, and the order in which they apply.

A rule takes a model and returns a Fault or None. It sees the model as the rules before it have
repaired it, so each deals with one thing. What cannot be repaired is judged on the original, which
is what the engine would read.
"""

from dataclasses import dataclass

from ..files import ModelFiles
from ..findings import Finding
from . import completeness, ollama, precision, prediction, ssm_in, structure, vocabulary

_RULES = (structure.scattered_data, precision.narrow_vectors)
_QWEN_RULES = (
    precision.narrow_conv,
    precision.narrow_router,
    prediction.absent_prediction_block,
    ollama.kv_heads,
    ollama.rope_sections,
    ollama.dt_name,
    ssm_in.old_ssm_in,
    vocabulary.missing_pre_tokenizer,
    vocabulary.special_tokens,
)


@dataclass(frozen=True)
class Verdict:
    repaired: ModelFiles  # the model as a repair would write it
    fixed: tuple[Finding, ...]
    remaining: tuple[Finding, ...]


def apply_rules(original: ModelFiles, drop_extras: bool = False) -> Verdict:
    model = original
    fixed: list[Finding] = []
    remaining = list(completeness.incomplete(original))
    for rule in _RULES + _QWEN_RULES if model.is_qwen else _RULES:
        if fault := rule(model):
            fixed.append(fault.finding)
            model = fault.repair(model)
    counts = {len(model.tensors)}
    if model.is_qwen and (extras := ollama.extra_tensors(model)):
        counts.add(len(model.tensors) - len(extras.tensors))
        (fixed if drop_extras else remaining).append(extras.finding)
        model = extras.repair(model) if drop_extras else model
    if unfinished := structure.unfinished_repair(original, counts):
        fixed.append(unfinished.finding)
    return Verdict(structure.recount(model), tuple(fixed), tuple(remaining))
