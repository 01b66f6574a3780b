"""A fast engine for Qwen3-Next and Qwen3.5 GGUF files."""

from .errors import ContextFullError, DeviceError, Error, ModelFileError, SessionFileError

__all__ = ["ContextFullError", "DeviceError", "Error", "ModelFileError", "SessionFileError"]
