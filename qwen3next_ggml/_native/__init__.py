"""The C interface, a thin class for each handle. Its contract is in qwen3next.h.

The library loads at the first call, and calls release the GIL.
"""

from .binding import OutOfMemoryError, OutOfRamError, allocate
from .context import (
    ALL_LOGITS,
    LAST_LOGITS,
    MAX_DRAFTS,
    NO_LOGITS,
    UNLIMITED,
    Context,
    KvTypes,
    Sequence,
    Span,
    SpanResult,
)
from .delta_rule import DeltaRule, DeltaShape, delta_rule_cpu
from .device import Device, bandwidth, devices
from .model import ContextOptions, Model, ModelInfo, RopeOverrides, TokenInfo
from .sampler import Sampler

__all__ = [
    "ALL_LOGITS",
    "LAST_LOGITS",
    "MAX_DRAFTS",
    "NO_LOGITS",
    "UNLIMITED",
    "Context",
    "ContextOptions",
    "DeltaRule",
    "DeltaShape",
    "Device",
    "KvTypes",
    "Model",
    "ModelInfo",
    "OutOfMemoryError",
    "OutOfRamError",
    "RopeOverrides",
    "Sampler",
    "Sequence",
    "Span",
    "SpanResult",
    "TokenInfo",
    "allocate",
    "bandwidth",
    "delta_rule_cpu",
    "devices",
]
