"""The C interface, a thin class for each handle. Its contract is in qwen3next.h.

The library loads at the first call, and calls release the GIL.
"""

from .binding import allocate
from .context import Context
from .delta_rule import DeltaRule, DeltaShape, delta_rule_cpu
from .device import Device, bandwidth, devices
from .model import ContextOptions, Model, ModelInfo, RopeOverrides, TokenInfo
from .sampler import Sampler

__all__ = [
    "Context",
    "ContextOptions",
    "DeltaRule",
    "DeltaShape",
    "Device",
    "Model",
    "ModelInfo",
    "RopeOverrides",
    "Sampler",
    "TokenInfo",
    "allocate",
    "bandwidth",
    "delta_rule_cpu",
    "devices",
]
