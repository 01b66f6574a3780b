"""Turns runs into result rows."""

import contextlib
import functools
import logging
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from .. import _native
from .._base.isolated import Isolated
from .._base.version import version
from .._peer import engine as _peer
from ..errors import Error
from .cases import Case, Loaded, Run
from .fields import FIELDS, FLAGS, OURS, PEER, Row, ratio_fields
from .stats import Sample, Speed, speed_up

log = logging.getLogger(__name__)

# llama-bench's defaults for settings that are not ours to vary. Its scripts join rows on them.
_FIXED = {
    "build_number": 0,
    "cpu_mask": "0x0",
    "cpu_strict": False,
    "poll": 50,
    "split_mode": "layer",
    "main_gpu": 0,
    "no_kv_offload": False,
    "tensor_buft_overrides": "none",
    "lazy_mode": "auto",
    "embeddings": False,
    "fit_target": 0,
    "fit_min_ctx": 0,
}


def our_row(case: Case, runs: Sequence[Run], searched: bool = False) -> Row:
    loaded = _loaded(runs)
    row = _row(case, runs, loaded, runs[0].step_bytes)
    row.update(
        engine=OURS,
        build_commit=_our_commit(),
        kernels=case.kernels,
        n_cpu_moe=loaded.n_cpu_moe,
        moe_cache_mib=loaded.moe_cache_mib,
        hit_rate=_mean([run.hit_rate for run in runs]),
        lru_hit_rate=runs[0].lru_hit_rate,
        repack=False,
        searched=searched,
    )
    return row


def paired_rows(
    case: Case, runs: Sequence[Run], rival: Case, rival_runs: Sequence[Run], searched: bool
) -> tuple[Row, Row]:
    """llama.cpp's row, and ours with the speed-up over it."""
    loaded = _loaded(runs)
    theirs = _row(rival, rival_runs, loaded, runs[0].step_bytes)
    theirs.update(rival_runs[0].fields, engine=PEER, searched=True)
    ratio = speed_up(speed_of_runs(case, runs), speed_of_runs(rival, rival_runs))
    ours = our_row(case, runs, searched)
    ours.update(
        peer_ts=theirs["avg_ts"],
        peer_stddev_ts=theirs["stddev_ts"],
        peer_settings=_flags(rival, loaded),
        **ratio_fields(ratio),
    )
    return theirs, ours


def _row(case: Case, runs: Sequence[Run], loaded: Loaded, step_bytes: int | None) -> Row:
    samples = [sample for run in runs for sample in run.samples]
    times, speed = Sample.of(samples), speed_of_runs(case, runs)
    steps = [step for run in runs for step in run.steps]
    row: Row = dict.fromkeys(FIELDS) | _FIXED | loaded.fields | description(case.model)
    row.update({name: value for name, value in asdict(case).items() if name in FIELDS})
    row.update(
        model_filename=case.model,
        synthetic=loaded.synthetic,
        kernels=None,
        devices="/".join(loaded.ggml_devices) if loaded.uses_gpu else "none",
        tensor_split="/".join(f"{share:.2f}" for share in case.tensor_split or [0]),
        locality=case.locality or None,
        moe_cache_mib=max(case.moe_cache_mib, 0),
        n_batch=case.batch,
        n_ctx=case.n_ctx or None,
        flash_attn=_peer.FLASH_ATTENTION[case.flash_attn],
        no_op_offload=int(case.no_op_offload),
        test_time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        avg_ns=round(times.mean),
        stddev_ns=round(times.deviation),
        avg_ts=speed.repetitions.mean,
        stddev_ts=speed.repetitions.deviation,
        repetitions=len(samples),
        runs=len(runs),
        runs_stddev_ts=speed.runs.deviation,
        ttft_ms=_milliseconds([first for run in runs for first in run.first_tokens], 50),
        latency_p50_ms=_milliseconds(steps, 50),
        latency_p99_ms=_milliseconds(steps, 99),
        load_ms=_milliseconds([run.load_time for run in runs if run.load_time], 50),
        peak_memory_bytes=max(run.peak_bytes or 0 for run in runs) or None,
        gpu_memory_bytes=max(run.gpu_bytes or 0 for run in runs) or None,
        samples_ns=samples,
        samples_ts=[round(case.tokens * 1e9 / sample, 3) for sample in samples],
    )
    if any(name.startswith("rpc:") for name in loaded.devices):
        row["backends"] = "RPC" if row["backends"] == "CPU" else f"{row['backends']},RPC"
    if step_bytes and not case.n_prompt and case.n_seqs == 1:
        row["gb_per_s"] = step_bytes * speed.repetitions.mean / 1e9
        if len(set(loaded.devices)) == 1 and not loaded.hybrid:
            limit = measured_bandwidth(loaded.devices[0], case.n_threads)
            row.update(bandwidth_gb_per_s=limit, bandwidth_share=limit and row["gb_per_s"] / limit)
    return row


def _loaded(runs: Sequence[Run]) -> Loaded:
    assert runs[0].loaded
    return runs[0].loaded


def speed_of_runs(case: Case, runs: Sequence[Run]) -> Speed:
    return Speed.of([[case.tokens * 1e9 / sample for sample in run.samples] for run in runs])


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _milliseconds(times: Sequence[int], percentile: float) -> float | None:
    return float(np.percentile(times, percentile)) / 1e6 if times else None


def _flags(case: Case, loaded: Loaded) -> str:
    """The peer's settings that matter on these devices, as llama-bench's flags."""
    settings = ["flash_attn", *(["n_batch", "n_ubatch"] if case.n_prompt else [])]
    if loaded.hybrid or (loaded.uses_gpu and case.n_cpu_moe):
        settings += ["n_cpu_moe", "load_mode", "no_op_offload", "no_host", "repack"]
    elif not loaded.uses_gpu:
        settings.append("repack")
    if case.moe_cache_mib > 0:
        settings += ["moe_cache_mib", "moe_cache_cpu_share"]
    values = asdict(case) | {"n_batch": case.batch}
    return " ".join(
        f"{FLAGS[name]} {int(values[name]) if isinstance(values[name], bool) else values[name]}"
        for name in settings
    )


class _Survey:
    """Looks that would disturb the timed process: they allocate, or may abort."""

    def describe(self, model: str) -> dict[str, str | int]:
        return _peer.PeerModel(model, header_only=True).describe()

    def build(self) -> dict[str, str]:
        return _peer.build()

    def bandwidth(self, device: str, n_threads: int) -> float:
        return _native.bandwidth(device, n_threads)


@functools.cache
def description(model: str) -> Row:
    """The machine and the model in llama.cpp's own words, on which its scripts join rows."""
    with Isolated(_Survey) as survey:
        fields: Row = survey.call("build")
        with contextlib.suppress(Error):
            fields |= survey.call("describe", model)
    return fields


@functools.cache
def measured_bandwidth(device: str, n_threads: int) -> float | None:
    """In GB/s, or none if the device has no room for the test or serves only one process."""
    if device.startswith("rpc:"):
        return None
    log.info("measuring the bandwidth of %s", device)
    with contextlib.suppress(Error), Isolated(_Survey, name=OURS) as survey:
        return float(survey.call("bandwidth", device, n_threads)) / 1e9
    return None


@functools.cache
def _our_commit() -> str:
    """The checkout's commit, or else the release."""
    root = Path(__file__).parents[2]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "rev-parse", "--short=7", "HEAD"]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return version()
