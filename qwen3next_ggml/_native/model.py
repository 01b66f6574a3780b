"""A file's weights and vocabulary."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..errors import Error
from .binding import Handle, c_string, check, enum, ffi, output, record, text_of


@dataclass(frozen=True)
class ContextOptions:
    """What fitting leaves room for."""

    n_ctx: int
    n_ubatch: int
    n_threads: int
    type_k: str = "f16"
    type_v: str = "f16"

    def _struct(self) -> dict[str, int]:
        types = {"type_k": enum("KV", self.type_k), "type_v": enum("KV", self.type_v)}
        return asdict(self) | types


@dataclass(frozen=True)
class RopeOverrides:
    """Settings that replace the file's. The defaults keep them."""

    scaling: str = "file"
    factor: float = 0
    original_context: int = 0
    base: float = 0

    def _struct(self) -> dict[str, float]:
        return asdict(self) | {"scaling": enum("ROPE", self.scaling)}


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model's sizes, and where it was placed."""

    architecture: str
    devices: str
    n_vocab: int
    n_layer: int
    n_embd: int
    n_ctx_train: int
    n_ctx_fit: int
    n_gpu_layers: int
    n_cpu_moe: int
    has_prediction_block: bool
    has_tokenizer: bool
    bos_token: int
    eos_token: int
    add_bos: bool
    n_params: int
    weight_bytes: int
    expert_bytes: int
    moe_cache_bytes: int
    weight_bytes_per_token: int
    expert_bytes_per_token: int
    draft_bytes: int
    kv_bytes_per_token: int
    state_bytes: int


class TokenInfo(NamedTuple):
    data: bytes
    control: bool
    ends_generation: bool


class Model(Handle):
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
        moe_cache_bytes: int = -1,
        rope: RopeOverrides | None = None,
        load_draft: bool = False,
        draft_path: str | os.PathLike[str] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        raised: list[BaseException] = []

        # Installed even without `progress`: Python handles Ctrl-C only while it has control.
        def report(done: int, total: int, _user: Any) -> bool:
            if progress:
                progress(done, total)
            return True

        options = {
            "devices": c_string(devices),
            "kernels": enum("KERNELS", kernels),
            "tensor_split": ffi.new("float[]", list(tensor_split)) if tensor_split else ffi.NULL,
            "n_tensor_split": len(tensor_split),
            "n_gpu_layers": n_gpu_layers,
            "n_cpu_moe": n_cpu_moe,
            "moe_cache_bytes": moe_cache_bytes,
            "context": context._struct(),
            "rope": rope._struct() if rope else {},
            "load_draft": load_draft,
            "draft_path": ffi.NULL if draft_path is None else c_string(os.fsencode(draft_path)),
            "progress": ffi.callback(
                "bool(uint64_t, uint64_t, void*)",
                report,
                error=False,
                onerror=lambda _type, error, _traceback: raised.append(error),
            ),
        }
        try:
            struct = ffi.new("qn_model_options*", options)
            super().__init__("model", c_string(os.fsencode(path)), struct)
        except Error:
            if not raised:
                raise
        if raised:
            self.close()
            raise raised.pop()
        info = ffi.new("qn_model_info*")
        self._lib.qn_model_describe(self._pointer, info)
        self.info = record(ModelInfo, info)

    def metadata(self, key: str) -> str | None:
        pointer = self._pointer
        value = self._lib.qn_model_metadata(pointer, c_string(key))
        return text_of(value) if value else None

    def fingerprint(self) -> int:
        """Of the settings in effect and of the trunk, with or without a prediction block."""
        return int(self._fingerprints().model)

    def fingerprint_v1(self) -> int:
        """What version 1 of the session file holds."""
        return int(self._fingerprints().version_1)

    def draft_fingerprint(self) -> int:
        """Of the prediction block; 0 if none is loaded."""
        return int(self._fingerprints().draft)

    def _fingerprints(self) -> Any:
        return output("qn_fingerprints", self._lib.qn_model_fingerprints, self._pointer)

    def tokenize(self, text: bytes, parse_special: bool) -> list[int]:
        capacity = len(text) + 1
        while True:
            tokens = ffi.new("int32_t[]", capacity)
            arguments = (text, len(text), parse_special, tokens, capacity)
            count = output("size_t", self._lib.qn_tokenize, self._pointer, *arguments)
            if count <= capacity:
                return list(tokens[0:count])
            capacity = count

    def token(self, token: int) -> TokenInfo:
        pointer = self._pointer
        info: Any = ffi.new("qn_token_info*")
        if status := self._lib.qn_token_describe(pointer, token, info):
            check(status)
        data: Any = ffi.unpack(info.bytes, info.length) if info.length else b""
        return TokenInfo(data, info.control, info.ends_generation)

    def added_tokens(self) -> list[int]:
        """The control and user-defined tokens."""
        return self._tokens_where(lambda info: info.control or info.user_defined)

    def end_tokens(self) -> list[int]:
        return self._tokens_where(lambda info: info.ends_generation)

    def _tokens_where(self, holds: Callable[[Any], bool]) -> list[int]:
        pointer, describe = self._pointer, self._lib.qn_token_describe
        info: Any = ffi.new("qn_token_info*")
        tokens = range(self.info.n_vocab)
        return [token for token in tokens if not describe(pointer, token, info) and holds(info)]
