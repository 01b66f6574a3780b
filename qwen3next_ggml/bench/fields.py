"""The fields of a result row."""

from typing import Any

from .stats import Ratio

Row = dict[str, Any]

OURS, PEER = "qwen3next-ggml", "llama.cpp"

_Types = dict[str, type[Any]]


def _of(kind: type[Any], names: str) -> _Types:
    return dict.fromkeys(names.split(), kind)


LLAMA_BENCH: _Types = {
    "build_commit": str,
    "build_number": int,
    **_of(str, "cpu_info gpu_info backends model_filename model_type"),
    **_of(int, "model_size model_n_params n_batch n_ubatch n_threads"),
    "cpu_mask": str,
    "cpu_strict": bool,
    "poll": int,
    **_of(str, "type_k type_v"),
    **_of(int, "n_gpu_layers n_cpu_moe"),
    "split_mode": str,
    "main_gpu": int,
    "no_kv_offload": bool,
    "flash_attn": int,
    **_of(str, "devices tensor_split tensor_buft_overrides load_mode lazy_mode"),
    "embeddings": bool,
    "no_op_offload": int,
    **_of(bool, "no_host repack"),
    **_of(int, "fit_target fit_min_ctx n_prompt n_gen n_depth"),
    "test_time": str,
    **_of(int, "avg_ns stddev_ns"),
    **_of(float, "avg_ts stddev_ts"),
}
"""llama-bench's fields, in its order. JSON has `samples_ns` and `samples_ts` too."""

EXTRA: _Types = {
    **_of(str, "engine kernels"),
    "synthetic": bool,
    **_of(int, "n_seqs n_ctx repetitions runs"),
    **_of(float, "runs_stddev_ts ttft_ms latency_p50_ms latency_p99_ms load_ms"),
    **_of(int, "peak_memory_bytes gpu_memory_bytes"),
    **_of(float, "gb_per_s bandwidth_gb_per_s bandwidth_share"),
    "searched": bool,
    **_of(float, "peer_ts peer_stddev_ts speedup speedup_low speedup_high"),
    "within_noise": bool,
    "peer_settings": str,
    "locality": str,
    "moe_cache_mib": int,
    **_of(float, "hit_rate lru_hit_rate"),
}

FIELDS = LLAMA_BENCH | EXTRA

FLAGS = {
    "n_depth": "-d",
    "n_threads": "-t",
    "devices": "-dev",
    "tensor_split": "-ts",
    "n_cpu_moe": "-ncmoe",
    "moe_cache_mib": "--moe-cache-mib",
    "moe_cache_cpu_share": "--moe-cache-cpu-share",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "type_k": "-ctk",
    "type_v": "-ctv",
    "flash_attn": "-fa",
    "load_mode": "-lm",
    "no_host": "--no-host",
    "repack": "--repack",
    "no_op_offload": "-nopo",
}
"""llama.cpp's flag for each setting."""

HEADINGS = {
    "model_type": "model",
    "model_filename": "file",
    "backends": "backend",
    "n_gpu_layers": "ngl",
    "n_threads": "threads",
    "split_mode": "sm",
    "no_kv_offload": "nkvo",
    "flash_attn": "fa",
    "load_mode": "lm",
    "use_mmap": "mmap",
    "embeddings": "embd",
    "no_op_offload": "nopo",
    "no_host": "noh",
    "repack": "rpk",
    "devices": "dev",
    "tensor_split": "ts",
    "tensor_buft_overrides": "ot",
    "fit_target": "fitt",
    "fit_min_ctx": "fitc",
    "n_seqs": "npl",
}
"""A field's heading in Markdown, where that is not its name."""


def size_text(size: float) -> str:
    return f"{size / 2**20:.2f} MiB" if size < 2**30 else f"{size / 2**30:.2f} GiB"


def params_text(count: float) -> str:
    return f"{count / 1e6:.2f} M" if count < 1e9 else f"{count / 1e9:.2f} B"


def ratio_fields(ratio: Ratio | None) -> Row:
    low, high = (ratio and ratio.interval) or (None, None)
    return {
        "speedup": ratio and ratio.value,
        "speedup_low": low,
        "speedup_high": high,
        "within_noise": ratio and ratio.within_noise,
    }


def ratio_of(row: Row) -> Ratio | None:
    """The speed-up that a row records."""
    if row.get("speedup") is None:
        return None
    interval = None if row.get("speedup_low") is None else (row["speedup_low"], row["speedup_high"])
    return Ratio(row["speedup"], interval, row["within_noise"])
