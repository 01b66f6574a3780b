"""Other libraries' arrays, seen without a copy: through NumPy in RAM, and through PyTorch on CUDA.

Both kinds of view slice and compute alike. NumPy has no bfloat16, so there it is held as uint16.
"""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._native import allocate
from ..errors import DeviceError

Array = Any

_DLPACK_RAM = (1, 3)  # pageable and page-locked
_DLPACK_CUDA = 2
_CUDA_ALIGNMENT = 256  # what its allocator gives, and kernels may assume


def device_of(name: str, array: object) -> str:
    if isinstance(array, np.ndarray):
        return "cpu"
    if not hasattr(array, "__dlpack_device__") or not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise ValueError(f"{name} must be a NumPy array or a DLPack tensor, not {kind}")
    with contextlib.suppress(ValueError, BufferError):  # a device that DLPack has no code for
        code, index = array.__dlpack_device__()
        if code in _DLPACK_RAM:
            return "cpu"
        if code == _DLPACK_CUDA:
            return f"cuda:{index}"
    where = getattr(array, "device", "another device")
    raise ValueError(f"{name} must be on the CPU or on CUDA, not on {where}")


def _is_torch(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _as_torch(name: str, array: Array) -> Array:
    torch = importlib.import_module("torch")
    try:
        tensor = array.detach() if _is_torch(array) else torch.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read through DLPack: {error}") from None
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} must be dense, not {tensor.layout}")
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        raise _wrong_type(name, tensor.dtype)
    return tensor.resolve_neg()


def _wrong_type(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} must be float32 or bfloat16, not {dtype}")


def _in_library_of(model: Array, array: Array) -> Array:
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(array)
    library = sys.modules.get(type(model).__module__.partition(".")[0])
    return library.from_dlpack(array) if library and hasattr(library, "from_dlpack") else array


class Ram:
    device = "cpu"

    def view(self, name: str, array: Array) -> Array:
        if not _is_torch(array) and not isinstance(array, np.ndarray):
            array = self._import(name, array)
        if _is_torch(array):
            torch, tensor = sys.modules["torch"], _as_torch(name, array)
            return (tensor.view(torch.uint16) if tensor.itemsize == 2 else tensor).numpy()
        if array.dtype == np.float32:
            return np.asarray(array)
        if array.dtype.name == "bfloat16":
            return np.asarray(array).view(np.uint16)
        raise _wrong_type(name, array.dtype)

    @staticmethod
    def _import(name: str, array: Array) -> Array:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:  # as for bfloat16
            with contextlib.suppress(ImportError):
                return _as_torch(name, array)
            if hasattr(array, "__array__"):
                return np.asarray(array)
            raise ValueError(f"{name} cannot be read without PyTorch: {error}") from None

    def export(self, view: Array, model: Array) -> Array:
        """A result, as the kind of array that `model` is."""
        narrow = view.itemsize == 2
        if isinstance(model, np.ndarray):
            return view.view(model.dtype) if narrow else view
        if narrow and "torch" not in sys.modules:
            view = self.dense(view)
        elif narrow or _is_torch(model):
            torch = sys.modules["torch"]
            view = torch.from_numpy(view).view(torch.bfloat16) if narrow else torch.from_numpy(view)
        return view if _is_torch(model) else _in_library_of(model, view)

    def empty(self, shape: Sequence[int], like: Array = None) -> Array:
        """Of the type of `like`, else float32."""
        return allocate(tuple(shape), np.float32 if like is None else like.dtype)

    def dense(self, view: Array) -> Array:
        """Contiguous float32, copied only if it is not."""
        if view.itemsize == 2:
            view = np.left_shift(view, 16, dtype=np.uint32).view(np.float32)
        return np.require(view, requirements=("C", "A"))

    def convert(self, dense: Array, like: Array) -> Array:
        if like.itemsize == 4:
            return dense
        bits = dense.view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(dense), 0x7FC0, nearest_even).astype(np.uint16)

    def address(self, dense: Array) -> int:
        return int(dense.ctypes.data)

    def settled(self) -> contextlib.AbstractContextManager[Any]:
        """Within it the arrays are complete, and native code may use them."""
        return contextlib.nullcontext()


class Cuda:
    """As `Ram`. Allocations and conversions are PyTorch's, on its current stream."""

    def __init__(self, device: str) -> None:
        self.device = device
        try:
            self._torch = importlib.import_module("torch")
        except ImportError:
            raise DeviceError(
                "Arrays on CUDA need PyTorch: pip install 'qwen3next-ggml[torch]'"
            ) from None

    def view(self, name: str, array: Array) -> Array:
        return _as_torch(name, array)

    def export(self, view: Array, model: Array) -> Array:
        return view if _is_torch(model) else _in_library_of(model, view)

    def empty(self, shape: Sequence[int], like: Array = None) -> Array:
        dtype = self._torch.float32 if like is None else like.dtype
        return self._torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def dense(self, view: Array) -> Array:
        view = view.float().contiguous()
        return view.clone() if view.data_ptr() % _CUDA_ALIGNMENT else view

    def convert(self, dense: Array, like: Array) -> Array:
        return dense.to(like.dtype)

    def address(self, dense: Array) -> int:
        return int(dense.data_ptr())

    def settled(self) -> Any:
        # ggml keeps its stream private, so the host waits: here for PyTorch, then for ggml.
        self._torch.cuda.current_stream(self.device).synchronize()
        return self._torch.cuda.device(self.device)  # puts back the device that ggml changes
