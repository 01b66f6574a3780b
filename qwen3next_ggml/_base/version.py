"""This package's version, which only pyproject.toml states."""

import contextlib
import importlib.metadata
import re
from pathlib import Path

_NAME = "qwen3next-ggml"


def version() -> str:
    """That of the source tree that this file lies in, or else of the installed package."""
    with contextlib.suppress(OSError):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
        if found := re.search(rf'^name = "{_NAME}"\nversion = "(.+)"', project, re.MULTILINE):
            return found[1]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(_NAME)
    return "unknown"
