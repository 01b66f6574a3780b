"""The processors that the library can use."""

from dataclasses import dataclass

from .binding import c_string, lib, output, record


@dataclass(frozen=True)
class Device:
    """A processor that can run a model."""

    name: str
    ggml_name: str
    description: str
    tuned: str
    free_bytes: int
    total_bytes: int


def devices() -> list[Device]:
    loaded = lib()
    return [
        record(Device, output("qn_device_info", loaded.qn_device_describe, index))
        for index in range(loaded.qn_device_count())
    ]


def bandwidth(device: str, n_threads: int) -> float:
    """Measures how many bytes a second the device reads from its memory."""
    return float(output("double", lib().qn_device_bandwidth, c_string(device), n_threads))
