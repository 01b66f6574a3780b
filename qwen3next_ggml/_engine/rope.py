"""RoPE settings that replace those in a model's file."""

from collections.abc import Mapping
from typing import Any

from .._base import checks
from .._native import RopeOverrides

_KINDS = ("none", "default", "linear", "yarn")
_KEYS = ("rope_type", "type", "factor", "original_max_position_embeddings", "rope_theta")
# Model cards list these beside the others. They repeat the model's shape, which its file has.
_SHAPE_KEYS = ("mrope_interleaved", "mrope_section", "partial_rotary_factor")


def rope_overrides(settings: Mapping[str, Any] | None) -> RopeOverrides | None:
    """From a dict as in transformers' config.json. What it leaves out stays as the file has it."""
    if settings is None:
        return None
    if not isinstance(settings, Mapping):
        raise TypeError('rope_scaling must be a dict, such as {"rope_type": "yarn", "factor": 4}')
    given = {key: value for key, value in settings.items() if value is not None}
    if unknown := [key for key in given if key not in _KEYS + _SHAPE_KEYS]:
        raise ValueError(f"rope_scaling has {unknown[0]!r}, but takes only {', '.join(_KEYS)}")

    def positive(key: str) -> float:
        return checks.number(f"rope_scaling's {key}", given[key], 1e-6, 1e30) if key in given else 0

    kind, length = given.get("rope_type", given.get("type")), "original_max_position_embeddings"
    kind = "file" if kind is None else checks.choice("rope_scaling's rope_type", kind, _KINDS)
    return RopeOverrides(
        scaling="none" if kind == "default" else kind,
        factor=positive("factor"),
        original_context=checks.integer(length, given[length], 1) if length in given else 0,
        base=positive("rope_theta"),
    )
