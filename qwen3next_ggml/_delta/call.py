"""The arguments of one call, checked."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base import checks
from .._base.choices import KERNELS
from .._base.cores import default_threads
from .._engine.placement import device_list
from .._native import DeltaShape
from .arrays import Array, Cuda, Ram, device_of

INPUTS = ("q", "k", "v", "g", "beta")
_OPTIONAL = ("initial_state", "d_state")

_default_threads = functools.cache(default_threads)  # finding it takes longer than a small call


class Call:
    def __init__(
        self,
        given: Mapping[str, Array],
        scale: float | None,
        normalize: bool,
        cu_seqlens: Array,
        device: str,
        kernels: str,
        n_threads: int | None,
    ) -> None:
        given = {name: x for name, x in given.items() if x is not None or name not in _OPTIONAL}
        home = _common_device(given)
        self.space = Ram() if home == "cpu" else Cuda(home)
        self.arrays = {name: self.space.view(name, x) for name, x in given.items()}
        self.normalize = bool(normalize)
        self.device = _choose_device(device, home)
        self.kernels = checks.choice("kernels", kernels, KERNELS)
        self.n_threads = (
            _default_threads() if n_threads is None else checks.integer("n_threads", n_threads, 1)
        )

        batch, length, key_heads, key_dim = self._sizes("q", "[B, T, Hk, Dk]")
        _, _, value_heads, value_dim = self._sizes("v", "[B, T, Hv, Dv]")
        if value_heads % key_heads:
            raise ValueError(f"v has {value_heads} heads, no multiple of the {key_heads} of q")
        self.offsets = None if cu_seqlens is None else _offsets(cu_seqlens, batch, length)
        if self.offsets:
            lengths = [end - start for start, end in itertools.pairwise(self.offsets)]
            n_seqs, longest = len(lengths), max(lengths)
        else:
            n_seqs, longest = batch, length
        scale = key_dim**-0.5 if scale is None else checks.number("scale", scale)
        self.shape = DeltaShape(n_seqs, longest, key_heads, value_heads, key_dim, value_dim, scale)
        self.state_shape = (n_seqs, value_heads, key_dim, value_dim)

        self._expect(["k"], "[B, T, Hk, Dk]", (batch, length, key_heads, key_dim))
        self._expect(["v", "d_out"], "[B, T, Hv, Dv]", (batch, length, value_heads, value_dim))
        self._expect(["g", "beta"], "[B, T, Hv]", (batch, length, value_heads))
        self._expect(_OPTIONAL, "[sequences, Hv, Dk, Dv]", self.state_shape)

    @property
    def runs_on_cpu_kernels(self) -> bool:
        has_tokens = self.shape.n_seqs > 0 and self.shape.n_tokens > 0
        return self.device == "cpu" and self.kernels == "auto" and has_tokens

    def _sizes(self, name: str, layout: str) -> Sequence[int]:
        shape = tuple(self.arrays[name].shape)
        if len(shape) != 4 or 0 in shape[2:] or max(shape) > checks.INT32_MAX:
            raise ValueError(f"{name} must have the shape {layout}, not {shape}")
        return shape

    def _expect(self, names: Sequence[str], layout: str, expected: Sequence[int]) -> None:
        for name in names:
            if name in self.arrays and (shape := tuple(self.arrays[name].shape)) != expected:
                raise ValueError(f"{name} must have the shape {layout} = {expected}, not {shape}")


def _common_device(arrays: Mapping[str, Array]) -> str:
    devices = {name: device_of(name, array) for name, array in arrays.items()}
    for name, device in devices.items():
        if device != devices["q"]:
            raise ValueError(f"{name} is on {device}, but q is on {devices['q']}")
    return devices["q"]


def _choose_device(device: Any, home: str) -> str:
    """Arrays in RAM may be sent to any device; those on a GPU are used there."""
    if device is None or device == "auto":
        return home
    names = device_list(str(device) if hasattr(device, "type") else device)  # or a torch.device
    if len(names) != 1:
        raise ValueError(f"device must name one device, not {device!r}")
    if home == "cpu":
        return names[0]
    if names[0] not in (home, "cuda"):
        raise ValueError(f"device is {device}, but the arrays are on {home}")
    return home


def _offsets(cu_seqlens: Array, batch: int, length: int) -> list[int]:
    if hasattr(cu_seqlens, "tolist"):
        cu_seqlens = cu_seqlens.tolist()
    elif hasattr(cu_seqlens, "__dlpack__") and device_of("cu_seqlens", cu_seqlens) == "cpu":
        cu_seqlens = np.from_dlpack(cu_seqlens).tolist()
    if not isinstance(cu_seqlens, Sequence) or not all(
        isinstance(offset, int | np.integer) for offset in cu_seqlens
    ):
        raise ValueError("cu_seqlens must be a one-dimensional array of integers")
    offsets = [int(offset) for offset in cu_seqlens]
    if batch != 1:
        raise ValueError(f"cu_seqlens needs the sequences packed in a batch of 1, not {batch}")
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != length or offsets != sorted(offsets):
        raise ValueError(f"cu_seqlens must rise from 0 to the number of tokens, {length}")
    return offsets
