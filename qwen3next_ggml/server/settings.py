"""What the person who starts a server decides, and the limits that hold for every request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

HOST = "127.0.0.1"
PORT = 9931

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_SCHEMA_BYTES = 256 << 10  # of one schema, grammar or tool
MAX_TOOLS = 1024
MAX_CHOICES = 64  # prompts times n
MAX_STOPS = 64
MAX_STOP_LENGTH = 256


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]  # of the model; answers carry the first
    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    max_queue: int = 256
    ping_seconds: float | None = 5
    prefill: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)  # for requests that leave them out
