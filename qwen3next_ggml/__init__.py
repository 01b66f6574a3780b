"""A fast engine for Qwen3-Next and Qwen3.5 GGUF files."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ContextFullError, DeviceError, Error, ModelFileError, SessionFileError

if TYPE_CHECKING:
    from ._native import Device, ModelInfo
    from .generation import Stream
    from .hub import download
    from .model import Model
    from .placement import devices
    from .reply import Reply, Timings
    from .session import Session

__all__ = [
    "ContextFullError",
    "Device",
    "DeviceError",
    "Error",
    "Model",
    "ModelFileError",
    "ModelInfo",
    "Reply",
    "Session",
    "SessionFileError",
    "Stream",
    "Timings",
    "devices",
    "download",
]

# Imported on first use, so that commands which run no model start at once.
_HOMES = {
    "Device": "_native",
    "Model": "model",
    "ModelInfo": "_native",
    "Reply": "reply",
    "Session": "session",
    "Stream": "generation",
    "Timings": "reply",
    "devices": "placement",
    "download": "hub",
}
_SUBMODULES = ("gguf", "ops")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
