"""The library, which loads at the first call, and what all its handles share."""

import atexit
import ctypes
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import cffi
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._base.printable import printable
from ..errors import DeviceError, Error, ModelFileError
from . import library

_T = TypeVar("_T")

_log = logging.getLogger("qwen3next_ggml")
ffi: Any = cffi.FFI()  # its stubs know neither C types nor NumPy buffers
_loading = threading.Lock()
_loaded: list[Any] = []  # libllama, then ours
_open_handles: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()


class OutOfMemoryError(DeviceError):
    """The call has changed nothing, and may succeed once something has been freed."""


class OutOfRamError(OutOfMemoryError):
    """Parking sequences cannot help."""


_OMP_PAUSE_SOFT = 1
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_ERRORS: dict[str, type[Exception]] = {
    "QN_INVALID_ARGUMENT": ValueError,
    "QN_MODEL_FILE_ERROR": ModelFileError,
    "QN_DEVICE_ERROR": DeviceError,
    "QN_OUT_OF_MEMORY": OutOfMemoryError,
    "QN_OUT_OF_RAM": OutOfRamError,
}


def lib() -> Any:
    if not _loaded:
        with _loading:
            if not _loaded:
                _loaded.extend(_load())
    return _loaded[-1]


def _load() -> list[Any]:
    ours, llama = library.find_library(), library.find_llama()
    headers = [(ours.parent / name).read_text(encoding="utf-8") for name in library.HEADERS]
    flags = 0
    if sys.platform == "win32":
        flags = 0x1100  # LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR
        for folder in library.dll_folders(llama):
            os.add_dll_directory(str(folder))
    try:
        libraries = [ffi.dlopen(str(path), flags) for path in (llama, ours)]
    except OSError as error:
        raise Error(f"The native library does not load: {error}") from None
    for header in headers:
        ffi.cdef(header.split("/* BEGIN DECLARATIONS */")[1].split("/* END DECLARATIONS */")[0])
    if sys.platform == "linux":
        _end_threads_before_forks(llama)
    return libraries


def _end_threads_before_forks(llama: Path) -> None:
    """A child inherits GNU OpenMP's pool without its threads, and would wait for them for ever."""
    if pause := getattr(ctypes.CDLL(str(llama)), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))


def text_of(string: Any) -> str:
    data: Any = ffi.string(string)
    return str(data, "utf-8", "backslashreplace")


def check(status: int) -> None:
    """Passes on what the last call logged, and raises if it failed.

    Messages may quote a file, whose bytes must not drive the terminal.
    """
    loaded = lib()
    reason = text_of(loaded.qn_last_error()).strip() if status else ""
    level = ffi.new("qn_log_level*")
    while line := loaded.qn_next_log(level):
        _log.log(_LOG_LEVELS[level[0]], "%s", printable(text_of(line).strip()))
    if status:
        name = str(ffi.string(ffi.cast("qn_status", status)))
        # A device's message may give a command on a line of its own, and quotes no file.
        lines = reason.split("\n") if name == "QN_DEVICE_ERROR" else [reason]
        raise _ERRORS.get(name, Error)("\n".join(map(printable, lines)))


def enum(prefix: str, name: str) -> int:
    try:
        return int(getattr(lib(), f"QN_{prefix}_{name.upper()}"))
    except AttributeError:
        raise ValueError(f"unknown {prefix.lower()} value {name!r}") from None


def c_string(text: str | bytes) -> Any:
    data = text.encode() if isinstance(text, str) else text
    if b"\0" in data:
        raise ValueError(f"{text!r} has a NUL character")
    return ffi.new("char[]", data)


def output(c_type: str, function: Any, *arguments: Any) -> Any:
    """Calls a function whose last parameter receives its result."""
    result = ffi.new(f"{c_type}*")
    check(function(*arguments, result))
    return result[0]


def record(kind: Callable[..., _T], struct: Any) -> _T:
    """Copies a struct into the dataclass with the same fields."""
    values = (getattr(struct, field.name) for field in fields(kind))  # type: ignore[arg-type]
    return kind(*(value if isinstance(value, int) else text_of(value) for value in values))


def float_buffer(array: NDArray[np.float32], *, writable: bool = True) -> tuple[Any, int]:
    if array.dtype != np.float32:
        raise TypeError(f"expected float32, not {array.dtype}")
    return ffi.from_buffer("float[]", array.data, require_writable=writable), array.size


def byte_buffer(array: NDArray[np.uint8]) -> tuple[Any, int]:
    return ffi.from_buffer(array.data), array.nbytes


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array for the library to fill."""
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfRamError(f"Too little memory: {error}") from None


class Handle:
    """Owns a pointer. A call under way holds a reference, so closing never frees it too soon."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._lib = lib()
        self._kind = kind
        result = ffi.new(f"qn_{kind}**")
        try:
            status = getattr(self._lib, f"qn_{kind}_open")(*arguments, result)
        finally:  # Ctrl-C is raised as the call returns, and must not leak what it opened.
            self._owned: Any = ffi.gc(result[0], getattr(self._lib, f"qn_{kind}_close"))
        self._process = os.getpid()
        _open_handles[id(self)] = self
        check(status)

    @property
    def _pointer(self) -> Any:
        if (pointer := self._owned) is None:
            raise ValueError(f"the {self._kind} is closed")
        return pointer

    @property
    def closed(self) -> bool:
        return self._owned is None

    def close(self) -> None:
        self._owned = None

    def __enter__(self: _T) -> _T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Closer:
    """Closes what is still open at exit, as Metal asserts that its buffers have been freed.

    A program's own exit handlers may use a model, and may have been registered before this one. So
    it waits until `atexit` has run them all, and lets go of it.
    """

    def __init__(self) -> None:
        self._exiting = False

    def __call__(self) -> None:
        self._exiting = True

    def __del__(self) -> None:
        for reference in _open_handles.valuerefs() if self._exiting else ():
            # A forked child has neither the threads nor the devices of what it inherited.
            if (handle := reference()) is not None and handle._process == os.getpid():
                Handle.close(handle)


atexit.register(_Closer())
