"""A fast engine for Qwen3-Next and Qwen3.5 GGUF files.

The public interface is `__all__` of this package and of its modules `ops`, `gguf` and `torch`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ContextFullError, DeviceError, Error, ModelFileError, SessionFileError

if TYPE_CHECKING:
    from ._engine.events import (
        ContentText,
        Logprob,
        Piece,
        ReasoningText,
        TokenLogprobs,
        ToolCall,
    )
    from ._engine.placement import devices
    from ._engine.reply import Reply, Timings
    from ._engine.stream import Stream
    from ._native import Device, ModelInfo
    from ._text.replies import ParsedReply, parse_reply
    from .gguf.hub import download
    from .model import Model
    from .session import Session

__all__ = [
    "ContentText",
    "ContextFullError",
    "Device",
    "DeviceError",
    "Error",
    "Logprob",
    "Model",
    "ModelFileError",
    "ModelInfo",
    "ParsedReply",
    "Piece",
    "ReasoningText",
    "Reply",
    "Session",
    "SessionFileError",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "ToolCall",
    "devices",
    "download",
    "parse_reply",
]

# Imported on first use, so that commands which run no model start at once.
_HOMES = {
    "ContentText": "_engine.events",
    "Device": "_native",
    "Logprob": "_engine.events",
    "Model": "model",
    "ModelInfo": "_native",
    "ParsedReply": "_text.replies",
    "Piece": "_engine.events",
    "ReasoningText": "_engine.events",
    "Reply": "_engine.reply",
    "Session": "session",
    "Stream": "_engine.stream",
    "Timings": "_engine.reply",
    "TokenLogprobs": "_engine.events",
    "ToolCall": "_text.calls",
    "devices": "_engine.placement",
    "download": "gguf.hub",
    "parse_reply": "_text.replies",
}
_SUBMODULES = ("gguf", "ops")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("._base.version", __name__).version()
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
