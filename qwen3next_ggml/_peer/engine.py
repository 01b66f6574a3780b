"""llama.cpp, driven as its own tools drive it. It may abort, so use it through `Isolated`."""

import collections
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import DeviceError, Error, ModelFileError

FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: dedicated and integrated
_LOG_ERROR = 4

_errors: collections.deque[str] = collections.deque(maxlen=3)


@functools.cache
def _llama() -> Any:
    llama = importlib.import_module("llama_cpp.llama_cpp")
    llama.llama_log_set(_keep_errors, None)
    llama.llama_backend_init()
    return llama


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _user: object) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


def _failure(kind: type[Error], what: str) -> Error:
    error = kind("\n".join([f"llama.cpp {what}", *_errors]))
    _errors.clear()
    return error


@functools.cache
def _function(library: str, name: str, result: Any, *parameters: Any) -> Any:
    """A public function of ggml or llama.cpp that llama-cpp-python does not bind."""
    llama = _llama()
    # Outside Windows libllama finds it in the ggml that it runs on, which LD_LIBRARY_PATH may pick.
    holder = library if sys.platform == "win32" else "llama"
    function = llama.load_shared_library(holder, llama._base_path)[name]
    function.restype, function.argtypes = result, parameters
    return function


def _text(name: str, handle: int) -> str:
    return str(_function("ggml-base", name, c_char_p, c_void_p)(handle).decode())


def _registered(kind: str) -> list[int]:
    count = _function("ggml", f"ggml_backend_{kind}_count", c_size_t)()
    get = _function("ggml", f"ggml_backend_{kind}_get", c_void_p, c_size_t)
    return [get(index) for index in range(count)]


def _back_end_function(back_end: str, name: str, result: Any, *parameters: Any) -> Any:
    registry = _function("ggml", "ggml_backend_reg_by_name", c_void_p, c_char_p)(back_end.encode())
    if not registry:
        raise DeviceError(f"llama.cpp was built without its {back_end} back end")
    find = _function("ggml-base", "ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(result, *parameters)(find(registry, name.encode()))


def _find_devices(name: str) -> list[int]:
    if name.startswith("rpc:"):
        add = _back_end_function("RPC", "ggml_backend_rpc_add_server", c_void_p, c_char_p)
        server = add(name.removeprefix("rpc:").encode())
        if not server:
            raise DeviceError(f"llama.cpp cannot reach {name}")
        count = _function("ggml-base", "ggml_backend_reg_dev_count", c_size_t, c_void_p)(server)
        get = _function("ggml-base", "ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        return [get(server, index) for index in range(count)]
    device = _function("ggml", "ggml_backend_dev_by_name", c_void_p, c_char_p)(name.encode())
    if not device:
        raise DeviceError(f"llama.cpp has no device {name}")
    return [device]


def _is_gpu(device: int) -> bool:
    return _function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)(device) in _GPU_TYPES


def free_gpu_bytes() -> int:
    """The free memory of all this machine's GPUs."""
    query = _function("ggml-base", "ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
    free, total, result = c_size_t(), c_size_t(), 0
    for device in filter(_is_gpu, _registered("dev")):
        query(device, ctypes.byref(free), ctypes.byref(total))
        result += free.value
    return result


def build() -> dict[str, str]:
    """llama-bench's fields that describe the build and the machine."""
    devices = [
        (_is_gpu(device), _text("ggml_backend_dev_description", device))
        for device in _registered("dev")
    ]
    back_ends = [_text("ggml_backend_reg_name", registry) for registry in _registered("reg")]
    return {
        "build_commit": _function("ggml-base", "ggml_commit", c_char_p)().decode()[:7],
        "cpu_info": ", ".join(name for gpu, name in devices if not gpu),
        "gpu_info": ", ".join(name for gpu, name in devices if gpu),
        "backends": ",".join(name for name in back_ends if name not in ("CPU", "RPC")) or "CPU",
    }


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class PeerModel:
    """A model in llama.cpp. `devices` are ggml's names or `rpc:HOST:PORT`; none means the CPU."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        devices: Sequence[str] = (),
        *,
        tensor_split: Sequence[float] = (),
        n_gpu_layers: int = -1,
        n_cpu_moe: int = 0,
        load_mode: str = "auto",
        no_host: bool = False,
        repack: bool = True,
        header_only: bool = False,
    ):
        llama = _llama()
        names = [name for name in dict.fromkeys(devices) if name != "CPU"]
        self._devices = [device for name in names for device in _find_devices(name)]
        host = _function("ggml-base", "ggml_backend_cpu_buffer_type", c_void_p)()
        experts = [
            (rb"blk\.%d\.ffn_(up|down|gate|gate_up)_exps" % layer, host)
            for layer in range(n_cpu_moe)
        ]
        # The model keeps pointers to these. A zeroed last element ends a list.
        self._arrays = (
            (c_void_p * (len(self._devices) + 1))(*self._devices),
            (_BufferOverride * (len(experts) + 1))(*(_BufferOverride(*pair) for pair in experts)),
            (ctypes.c_float * llama.llama_max_devices())(*tensor_split),
        )
        params = llama.llama_model_default_params()
        params.devices = ctypes.addressof(self._arrays[0])
        params.tensor_buft_overrides = ctypes.addressof(self._arrays[1]) if experts else None
        params.tensor_split = self._arrays[2]
        params.n_gpu_layers = n_gpu_layers
        params.load_mode = LOAD_MODES["none" if header_only else load_mode]
        params.no_host, params.use_extra_bufts, params.no_alloc = no_host, repack, header_only
        self.handle = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise _failure(ModelFileError, f"cannot load {path}")
        self.n_vocab: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))

    def describe(self) -> dict[str, str | int]:
        """llama-bench's fields that describe the model."""
        llama, text = _llama(), ctypes.create_string_buffer(128)
        llama.llama_model_desc(self.handle, text, len(text))
        return {
            "model_type": text.value.decode(errors="replace"),
            "model_size": llama.llama_model_size(self.handle),
            "model_n_params": llama.llama_model_n_params(self.handle),
        }

    def close(self) -> None:
        _llama().llama_model_free(self.handle)
        self.handle = None


class PeerContext:
    """`n_seqs` sequences of up to `n_ctx` tokens each."""

    def __init__(
        self,
        model: PeerModel,
        *,
        n_ctx: int,
        n_threads: int,
        n_seqs: int = 1,
        n_batch: int = 2048,
        n_ubatch: int = 512,
        type_k: str = "f16",
        type_v: str = "f16",
        flash_attn: str = "auto",
        no_op_offload: bool = False,
        moe_cache_bytes: int = 0,
        moe_cache_cpu_share: float = 0,
    ):
        llama = self._llama = _llama()
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = n_ctx * n_seqs, n_seqs
        params.n_batch, params.n_ubatch = n_batch, n_ubatch
        params.n_threads = params.n_threads_batch = n_threads
        params.type_k = getattr(llama, f"GGML_TYPE_{type_k.upper()}")
        params.type_v = getattr(llama, f"GGML_TYPE_{type_v.upper()}")
        params.flash_attn_type = FLASH_ATTENTION[flash_attn]
        params.op_offload = not no_op_offload
        params.moe_cache_size, params.moe_cache_cpu_share = moe_cache_bytes, moe_cache_cpu_share
        self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise _failure(DeviceError, "cannot make a context")
        self._memory = llama.llama_get_memory(self._handle)
        self._n_vocab, self._n_seqs, self._rows = model.n_vocab, n_seqs, 0
        self._pool = self._attach_threads(n_threads)

        capacity = max(n_batch, n_seqs)
        self._batch = llama.llama_batch_init(capacity, 0, 1)
        self._tokens, self._positions, self._outputs = (
            np.ctypeslib.as_array(getattr(self._batch, field), (capacity,))
            for field in ("token", "pos", "logits")
        )
        for index in range(capacity):
            self._batch.n_seq_id[index], self._batch.seq_id[index][0] = 1, 0

    def _attach_threads(self, n_threads: int) -> Any:
        # Without a pool of its own, a build without OpenMP starts its threads anew for each token.
        params = (ctypes.c_uint64 * 256)()  # more than sizeof(ggml_threadpool_params)
        init = _function("ggml-base", "ggml_threadpool_params_init", None, c_void_p, c_int)
        init(params, n_threads)
        pool = _back_end_function("CPU", "ggml_threadpool_new", c_void_p, c_void_p)(params)
        attach = _function("llama", "llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
        attach(self._handle, pool, None)
        return pool

    def decode(self, tokens: ArrayLike, all_logits: bool = False) -> None:
        """Start on up to `n_batch` further tokens of the first sequence."""
        count = np.size(tokens)
        self._tokens[:count] = tokens
        self._positions[:count] = self._length() + np.arange(count)
        self._outputs[:count] = all_logits
        self._outputs[count - 1] = True
        for index in range(self._n_seqs):
            self._batch.seq_id[index][0] = 0
        self._submit(count, rows=count if all_logits else 1)

    def generate(self, steps: Iterable[ArrayLike], stepped: Callable[[], object]) -> None:
        """Advance every sequence by one token a step, and report when the logits are there."""
        count = self._n_seqs
        self._outputs[:count] = True
        for index in range(count):
            self._batch.seq_id[index][0] = index
        for tokens in steps:
            self._tokens[:count] = tokens
            self._positions[:count] = self._length()
            self._submit(count, rows=count)
            self.wait()
            stepped()

    def wait(self) -> None:
        self._llama.llama_synchronize(self._handle)

    def logits(self) -> NDArray[np.float32]:
        """The last call's logits, [rows, vocabulary]."""
        first = self._llama.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(first, (self._rows, self._n_vocab)).copy()

    def clear(self) -> None:
        self._llama.llama_memory_clear(self._memory, False)

    def snapshot(self) -> NDArray[np.uint8]:
        """The first sequence's state."""
        state = np.empty(self._llama.llama_state_seq_get_size(self._handle, 0), np.uint8)
        self._llama.llama_state_seq_get_data(self._handle, _pointer(state), state.size, 0)
        return state

    def restore(self, state: NDArray[np.uint8]) -> None:
        """Put every sequence in the state of a snapshot."""
        write = self._llama.llama_state_seq_set_data
        for sequence in range(self._n_seqs):
            if not write(self._handle, _pointer(state), state.size, sequence):
                raise _failure(DeviceError, "cannot restore a state")

    def close(self) -> None:
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._handle)
        _back_end_function("CPU", "ggml_threadpool_free", None, c_void_p)(self._pool)

    def _length(self) -> int:
        return int(self._llama.llama_memory_seq_pos_max(self._memory, 0)) + 1

    def _submit(self, count: int, rows: int) -> None:
        self._batch.n_tokens, self._rows = count, rows
        if status := self._llama.llama_decode(self._handle, self._batch):
            raise _failure(DeviceError, f"failed to decode (status {status})")


def _pointer(array: NDArray[np.uint8]) -> Any:
    return array.ctypes.data_as(POINTER(ctypes.c_uint8))
