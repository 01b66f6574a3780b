"""The C interface, a thin class for each handle. Its contract is in qwen3next.h.

The library loads at the first call, and calls release the GIL.
"""

import ctypes
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cffi
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _library
from ._printable import printable
from .errors import ContextFullError, DeviceError, Error, ModelFileError

_T = TypeVar("_T")

_log = logging.getLogger(__package__)
_ffi: Any = cffi.FFI()  # its stubs know neither C types nor NumPy buffers
_loading = threading.Lock()
_loaded: list[Any] = []  # libllama, then ours

_OMP_PAUSE_SOFT = 1
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_ERRORS: dict[str, type[Exception]] = {
    "QN_INVALID_ARGUMENT": ValueError,
    "QN_MODEL_FILE_ERROR": ModelFileError,
    "QN_DEVICE_ERROR": DeviceError,
    "QN_CONTEXT_FULL": ContextFullError,
}


def _lib() -> Any:
    if not _loaded:
        with _loading:
            if not _loaded:
                _loaded.extend(_load())
    return _loaded[-1]


def _load() -> list[Any]:
    ours, llama = _library.find_library(), _library.find_llama()
    header = (ours.parent / _library.HEADER).read_text(encoding="utf-8")
    declarations = header.split("/* BEGIN DECLARATIONS */")[1].split("/* END DECLARATIONS */")[0]
    flags = 0
    if sys.platform == "win32":
        flags = 0x1100  # LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR
        for folder in _library.dll_folders(llama):
            os.add_dll_directory(str(folder))
    try:
        libraries = [_ffi.dlopen(str(path), flags) for path in (llama, ours)]
    except OSError as error:
        raise Error(f"The native library does not load: {error}") from None
    _ffi.cdef(declarations)
    if sys.platform == "linux":
        _end_threads_before_forks(llama)
    return libraries


def _end_threads_before_forks(llama: Path) -> None:
    """A child inherits GNU OpenMP's pool without its threads, and would wait for them for ever."""
    if pause := getattr(ctypes.CDLL(str(llama)), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))


def _text(string: Any) -> str:
    data: Any = _ffi.string(string)
    return str(data, "utf-8", "backslashreplace")


def _check(status: int) -> None:
    """Passes on what the last call logged, and raises if it failed.

    Messages may quote a file, whose bytes must not drive the terminal.
    """
    lib = _lib()
    reason = _text(lib.qn_last_error()).strip() if status else ""
    level = _ffi.new("qn_log_level*")
    while line := lib.qn_next_log(level):
        _log.log(_LOG_LEVELS[level[0]], "%s", printable(_text(line).strip()))
    if status:
        name = str(_ffi.string(_ffi.cast("qn_status", status)))
        # A device's message may give a command on a line of its own, and quotes no file.
        lines = reason.split("\n") if name == "QN_DEVICE_ERROR" else [reason]
        raise _ERRORS.get(name, Error)("\n".join(map(printable, lines)))


def _enum(prefix: str, name: str) -> int:
    try:
        return int(getattr(_lib(), f"QN_{prefix}_{name.upper()}"))
    except AttributeError:
        raise ValueError(f"unknown {prefix.lower()} value {name!r}") from None


def _c_string(text: str | bytes) -> Any:
    data = text.encode() if isinstance(text, str) else text
    if b"\0" in data:
        raise ValueError(f"{text!r} has a NUL character")
    return _ffi.new("char[]", data)


def _out(c_type: str, function: Any, *arguments: Any) -> Any:
    """Calls a function whose last parameter receives its result."""
    result = _ffi.new(f"{c_type}*")
    _check(function(*arguments, result))
    return result[0]


def _record(kind: Callable[..., _T], struct: Any) -> _T:
    """Copies a struct into the dataclass with the same fields."""
    values = (getattr(struct, field.name) for field in fields(kind))  # type: ignore[arg-type]
    return kind(*(value if isinstance(value, int) else _text(value) for value in values))


def _floats(array: NDArray[np.float32], *, writable: bool = True) -> tuple[Any, int]:
    if array.dtype != np.float32:
        raise TypeError(f"expected float32, not {array.dtype}")
    return _ffi.from_buffer("float[]", array.data, require_writable=writable), array.size


def _bytes(array: NDArray[np.uint8]) -> tuple[Any, int]:
    return _ffi.from_buffer(array.data), array.nbytes


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array for the library to fill."""
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise DeviceError(f"Too little memory: {error}") from None


class _Handle:
    """Owns a pointer. A call under way holds a reference, so closing never frees it too soon."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._lib = _lib()
        self._kind = kind
        result = _ffi.new(f"qn_{kind}**")
        try:
            status = getattr(self._lib, f"qn_{kind}_open")(*arguments, result)
        finally:  # Ctrl-C is raised as the call returns, and must not leak what it opened.
            self._owned: Any = _ffi.gc(result[0], getattr(self._lib, f"qn_{kind}_close"))
        _check(status)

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
    lib = _lib()
    return [
        _record(Device, _out("qn_device_info", lib.qn_device_describe, index))
        for index in range(lib.qn_device_count())
    ]


def bandwidth(device: str, n_threads: int) -> float:
    """Measures how many bytes a second the device reads from its memory."""
    return float(_out("double", _lib().qn_device_bandwidth, _c_string(device), n_threads))


@dataclass(frozen=True)
class ContextOptions:
    n_ctx: int
    n_ubatch: int
    n_threads: int
    n_slots: int = 1
    type_k: str = "f16"
    type_v: str = "f16"

    def _struct(self) -> dict[str, int]:
        types = {"type_k": _enum("KV", self.type_k), "type_v": _enum("KV", self.type_v)}
        return asdict(self) | types


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model's sizes, and where it was placed."""

    architecture: str
    devices: str
    n_vocab: int
    n_layer: int
    n_embd: int
    n_ctx_train: int
    n_gpu_layers: int
    n_cpu_moe: int
    has_tokenizer: bool
    bos_token: int
    eos_token: int
    add_bos: bool
    n_params: int
    weight_bytes: int
    weight_bytes_per_token: int
    state_bytes: int


class TokenInfo(NamedTuple):
    data: bytes
    control: bool
    ends_generation: bool


class Model(_Handle):
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        devices: str,
        kernels: str,
        context: ContextOptions,
        tensor_split: Sequence[float] = (),
        n_gpu_layers: int = -1,
        n_cpu_moe: int = 0,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        raised: list[BaseException] = []

        # Installed even without `progress`: Python handles Ctrl-C only while it has control.
        def report(done: int, total: int, _user: Any) -> bool:
            if progress:
                progress(done, total)
            return True

        options = {
            "devices": _c_string(devices),
            "kernels": _enum("KERNELS", kernels),
            "tensor_split": _ffi.new("float[]", list(tensor_split)) if tensor_split else _ffi.NULL,
            "n_tensor_split": len(tensor_split),
            "n_gpu_layers": n_gpu_layers,
            "n_cpu_moe": n_cpu_moe,
            "context": context._struct(),
            "progress": _ffi.callback(
                "bool(uint64_t, uint64_t, void*)",
                report,
                error=False,
                onerror=lambda _type, error, _traceback: raised.append(error),
            ),
        }
        try:
            struct = _ffi.new("qn_model_options*", options)
            super().__init__("model", _c_string(os.fsencode(path)), struct)
        except Error:
            if not raised:
                raise
        if raised:
            self.close()
            raise raised.pop()
        info = _ffi.new("qn_model_info*")
        self._lib.qn_model_describe(self._pointer, info)
        self.info = _record(ModelInfo, info)
        self._fingerprint: int | None = None

    def metadata(self, key: str) -> str | None:
        pointer = self._pointer
        value = self._lib.qn_model_metadata(pointer, _c_string(key))
        return _text(value) if value else None

    def fingerprint(self) -> int:
        if self._fingerprint is None:
            self._fingerprint = int(_out("uint64_t", self._lib.qn_model_fingerprint, self._pointer))
        return self._fingerprint

    def tokenize(self, text: bytes, parse_special: bool) -> list[int]:
        capacity = len(text) + 1
        while True:
            tokens = _ffi.new("int32_t[]", capacity)
            arguments = (text, len(text), parse_special, tokens, capacity)
            count = _out("size_t", self._lib.qn_tokenize, self._pointer, *arguments)
            if count <= capacity:
                return list(tokens[0:count])
            capacity = count

    def token(self, token: int) -> TokenInfo:
        pointer = self._pointer
        info: Any = _ffi.new("qn_token_info*")
        if status := self._lib.qn_token_describe(pointer, token, info):
            _check(status)
        data: Any = _ffi.unpack(info.bytes, info.length) if info.length else b""
        return TokenInfo(data, info.control, info.ends_generation)

    def control_tokens(self) -> list[int]:
        pointer, describe = self._pointer, self._lib.qn_token_describe
        info: Any = _ffi.new("qn_token_info*")
        tokens = range(self.info.n_vocab)
        return [token for token in tokens if not describe(pointer, token, info) and info.control]


class Context(_Handle):
    def __init__(self, model: Model, options: ContextOptions) -> None:
        struct = _ffi.new("qn_context_options*", options._struct())
        super().__init__("context", model._pointer, struct)
        self.options = options
        self.info = model.info
        self.kv_bytes_per_token: int = self._lib.qn_kv_bytes_per_token(self._pointer)
        self._modes = {mode: _enum("LOGITS", mode) for mode in ("none", "last", "all")}
        self._step: Any = _ffi.new("qn_step*")
        self._floats = _ffi.typeof("float[]")

    def eval(
        self,
        tokens: list[int],
        *,
        slot: int = 0,
        n_seqs: int = 1,
        logits: str = "last",
        n_candidates: int = 0,
    ) -> None:
        """One step: `tokens` for `slot`, or one each for the `n_seqs` slots that start there."""
        step = self._step
        step.tokens = self._tokens = _ffi.new("int32_t[]", tokens)
        step.n_tokens = len(tokens) // n_seqs
        step.first_slot = slot
        step.n_seqs = n_seqs
        step.logits = self._modes[logits]
        step.n_candidates = n_candidates
        _check(self._lib.qn_eval(self._pointer, step))

    def repeat(self, token: int, out: NDArray[np.float32] | None) -> None:
        """The last step, which had one token, with another. The next `eval` passes its log on."""
        self._tokens[0] = token
        pointer = self._pointer
        status = self._lib.qn_eval(pointer, self._step)
        if not status and out is not None:
            status = self._lib.qn_logits(pointer, _ffi.from_buffer(self._floats, out), len(out))
        if status:
            _check(status)

    def read_logits(self, out: NDArray[np.float32]) -> None:
        _check(self._lib.qn_logits(self._pointer, *_floats(out)))

    def fetch_logits(self) -> None:
        """Bring the last step's logits to RAM, where samplers read them."""
        _check(self._lib.qn_logits_row(self._pointer, 0, _ffi.new("const float**")))

    def length(self, slot: int = 0) -> int:
        return int(self._lib.qn_slot_length(self._pointer, slot))

    def reset(self, slot: int = 0) -> None:
        _check(self._lib.qn_slot_reset(self._pointer, slot))

    def copy(self, source: int, target: int) -> None:
        _check(self._lib.qn_slot_copy(self._pointer, source, target))

    def read_state(self, slot: int, out: NDArray[np.uint8]) -> None:
        _check(self._lib.qn_state_read(self._pointer, slot, *_bytes(out)))

    def write_state(self, slot: int, length: int, data: NDArray[np.uint8]) -> None:
        _check(self._lib.qn_state_write(self._pointer, slot, length, *_bytes(data)))

    def read_kv(self, slot: int, first: int, count: int, out: NDArray[np.uint8]) -> None:
        _check(self._lib.qn_kv_read(self._pointer, slot, first, count, *_bytes(out)))

    def write_kv(self, slot: int, first: int, count: int, data: NDArray[np.uint8]) -> None:
        _check(self._lib.qn_kv_write(self._pointer, slot, first, count, *_bytes(data)))

    def inspect(self, mode: str) -> None:
        """`mode` is off, profile or trace."""
        _check(self._lib.qn_inspect(self._pointer, _enum("INSPECT", mode)))

    def report(self) -> dict[str, Any]:
        return dict(json.loads(_text(_out("const char*", self._lib.qn_report, self._pointer))))

    def trace(self) -> dict[str, NDArray[np.float32]]:
        """Every traced result of the last step, by name."""
        results = {}
        for name, shape in self.report()["traced"].items():
            results[name] = out = allocate(tuple(shape), np.float32)
            _check(self._lib.qn_trace_read(self._pointer, _c_string(name), *_floats(out)))
        return results


class Sampler(_Handle):
    def __init__(self, **options: float) -> None:
        """`options` are the fields of qn_sampler_options."""
        _lib()
        super().__init__("sampler", _ffi.new("qn_sampler_options*", options))
        self.n_candidates: int = self._lib.qn_sampler_candidates(self._pointer)
        self._token: Sequence[int] = _ffi.new("int32_t[1]")

    def accept(self, tokens: list[int]) -> None:
        _check(self._lib.qn_sampler_accept(self._pointer, tokens, len(tokens)))

    def sample(self, context: Context, row: int = 0) -> int:
        if status := self._lib.qn_sample(self._pointer, context._pointer, row, self._token):
            _check(status)
        return self._token[0]


@dataclass(frozen=True)
class DeltaShape:
    n_seqs: int
    n_tokens: int
    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int
    scale: float

    def _struct(self) -> Any:
        return _ffi.new("qn_delta_shape*", vars(self))


def _delta_arrays(arrays: Mapping[str, NDArray[Any]]) -> Any:
    members: dict[str, Any] = {}
    for name, array in arrays.items():
        data = _ffi.cast("void*", array.ctypes.data)
        strides = (stride // array.itemsize for stride in array.strides[:3])
        members[name] = data if name.endswith("state") else (data, array.itemsize == 2, *strides)
    return _ffi.new("qn_delta_arrays*", members)


def delta_rule_cpu(
    shape: DeltaShape,
    offsets: list[int] | None,
    normalize: bool,
    n_threads: int,
    operands: Mapping[str, NDArray[Any]],
    gradients: Mapping[str, NDArray[Any]] | None = None,
) -> None:
    """The arrays are named as in qn_delta_arrays. Those of 16-bit elements hold bfloat16."""
    run = _lib().qn_delta_rule_cpu
    structs = _delta_arrays(operands), _delta_arrays(gradients) if gradients else _ffi.NULL
    _check(run(shape._struct(), offsets or _ffi.NULL, normalize, n_threads, *structs))


class DeltaRule(_Handle):
    """The delta rule as a graph. Its operands are q, k, v, g, beta, state, out, and d_q etc."""

    def __init__(self, device: str, kernels: str, n_threads: int) -> None:
        super().__init__("delta_rule", _c_string(device), _enum("KERNELS", kernels), n_threads)

    def prepare(
        self, shape: DeltaShape, backward: bool = False, addresses: Mapping[str, int] = {}
    ) -> None:
        table = _ffi.new("void*[]", _enum("DELTA", "operands"))
        for operand, address in addresses.items():
            table[_enum("DELTA", operand)] = _ffi.cast("void*", address)
        _check(self._lib.qn_delta_rule_prepare(self._pointer, shape._struct(), backward, table))

    def write(self, operand: str, data: NDArray[np.float32]) -> None:
        floats = _floats(np.ascontiguousarray(data), writable=False)
        _check(self._lib.qn_delta_rule_write(self._pointer, _enum("DELTA", operand), *floats))

    def read(self, operand: str, out: NDArray[np.float32]) -> None:
        _check(self._lib.qn_delta_rule_read(self._pointer, _enum("DELTA", operand), *_floats(out)))

    def run(self, repeats: int = 1) -> None:
        _check(self._lib.qn_delta_rule_run(self._pointer, repeats))

    def report(self) -> dict[str, Any]:
        text = _out("const char*", self._lib.qn_delta_rule_report, self._pointer)
        return dict(json.loads(_text(text)))
