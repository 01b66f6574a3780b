"""Which devices there are, and which of them a model goes on."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

from .. import _native
from .._base.containers import available_ram
from .._native import Device

_log = logging.getLogger("qwen3next_ggml")


def devices() -> list[Device]:
    """The devices that this build can use, with the memory that each has free now."""
    found = _native.devices()
    if any(_kind(device.name) == "cuda" and not device.tuned for device in found):
        _warn_of_missing_cuda_kernels()
    # ggml gives the CPU's total as free.
    free_ram = available_ram()
    return [replace(d, free_bytes=free_ram) if d.name == "cpu" else d for d in found]


def device_list(device: str | Sequence[str], rpc: str | Sequence[str] = ()) -> list[str]:
    """The devices in layer order, as the library spells them. Servers come first."""
    local = _names("device", device)
    if not local:
        raise ValueError("device names no device")
    if local != ["cpu"]:
        known = devices()
        spellings = {found.ggml_name.lower(): found.name for found in known} | {"none": "cpu"}
        local = [spellings.get(name.lower(), name.lower()) for name in local]
        if rpc and local == ["auto"]:
            gpus = [found.name for found in known if found.name != "cpu"]
            local = [name for name in gpus if _kind(name) == _kind(gpus[0])]
    return [f"rpc:{server}" for server in _names("rpc", rpc)] + local


def default_ubatch(names: Sequence[str], experts_in_ram: bool) -> int:
    """The micro-batch at which these devices read a prompt fastest.

    An expert sees one token in fifty, so a GPU needs thousands to be busy, and more again to hide
    the experts' journey from RAM.
    """
    if "auto" in names:
        names = [device.name for device in devices()]
    if not any(_kind(name) in ("cuda", "hip") for name in names):
        return 512
    return 4096 if experts_in_ram else 2048


def _kind(name: str) -> str:
    return name.partition(":")[0]


def _names(argument: str, value: str | Sequence[str]) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{argument} must be a string or a list of strings, not {value!r}")
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


@functools.cache
def _warn_of_missing_cuda_kernels() -> None:
    _log.warning(
        "ggml has CUDA, but qwen3next-ggml was built without its own CUDA kernels and will be "
        "slower. pip's cache of llama-cpp-python ignores CMAKE_ARGS, so in the project's folder "
        "run:\n"
        "  pip cache remove 'llama_cpp_python*'\n"
        '  CMAKE_ARGS="-DGGML_CUDA=ON" pip install --force-reinstall .'
    )
