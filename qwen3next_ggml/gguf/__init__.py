"""Check, repair and describe GGUF files. Pure Python: nothing here loads a native library."""

from .diagnosis import check
from .findings import Finding
from .rewrite import Repair, repair
from .summary import Info, info

__all__ = ["Finding", "Info", "Repair", "check", "info", "repair"]
