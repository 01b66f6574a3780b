"""Times an OpenAI-style server from the outside, with clients that stream at the same time."""

import itertools
import logging
import statistics
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np

from .client import Client, Exchange
from .fields import Row
from .stats import Sample
from .tables import number
from .writers import Layout, Writer

log = logging.getLogger(__name__)

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["server", "model", "api", "test_time"], str),
    **dict.fromkeys(["n_clients", "n_prompt", "n_gen", "n_long_prompt", "repetitions"], int),
    **dict.fromkeys(["prompt_tokens", "cached_tokens", "generated_tokens"], int),
    **dict.fromkeys(["avg_ts", "stddev_ts", "stream_ts", "ttft_p50_ms", "ttft_p99_ms"], float),
    **dict.fromkeys(["gap_p50_ms", "gap_p99_ms", "gap_max_ms", "long_prompt_ms"], float),
}
"""`avg_ts` is all generated tokens over a wave's time; `stream_ts` is one client's speed."""

_WARMUP_TOKENS = 16


@dataclass(frozen=True)
class Load:
    """A wave: each client sends one request, all at the same moment."""

    n_clients: int
    n_prompt: int
    n_gen: int
    n_long_prompt: int = 0  # of one more request, sent once every client has its first token


def run(client: Client, load: Load, repetitions: int, warmup: bool) -> Row:
    if warmup:
        _wave(client, Load(load.n_clients, load.n_prompt, min(load.n_gen, _WARMUP_TOKENS)))
    waves, long_prompts = [], []
    for repetition in range(repetitions):
        log.info("%d clients: wave %d of %d", load.n_clients, repetition + 1, repetitions)
        wave, long_prompt = _wave(client, load)
        waves.append(wave)
        long_prompts += [long_prompt.ended - long_prompt.began] if long_prompt else []
    exchanges = list(itertools.chain.from_iterable(waves))
    if short := sum(exchange.generated_tokens < load.n_gen for exchange in exchanges):
        log.warning("%d of %d replies ended before %d tokens.", short, len(exchanges), load.n_gen)
    throughput = Sample.of([_throughput(wave) for wave in waves])
    waits = [e.arrivals[0] - e.began for e in exchanges if e.arrivals]
    gaps = [b - a for e in exchanges for a, b in itertools.pairwise(e.arrivals)]
    speeds = [
        (e.generated_tokens - 1) / (e.ended - e.arrivals[0]) for e in exchanges if e.arrivals[1:]
    ]
    return {
        "server": client.server,
        "model": client.model,
        "api": client.api,
        "test_time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        **vars(load),
        "repetitions": repetitions,
        "prompt_tokens": sum(exchange.prompt_tokens for exchange in exchanges),
        "cached_tokens": sum(exchange.cached_tokens for exchange in exchanges),
        "generated_tokens": sum(exchange.generated_tokens for exchange in exchanges),
        "avg_ts": throughput.mean,
        "stddev_ts": throughput.deviation,
        "stream_ts": statistics.median(speeds) if speeds else None,
        "ttft_p50_ms": _milliseconds(waits, 50),
        "ttft_p99_ms": _milliseconds(waits, 99),
        "gap_p50_ms": _milliseconds(gaps, 50),
        "gap_p99_ms": _milliseconds(gaps, 99),
        "gap_max_ms": _milliseconds(gaps, 100),
        "long_prompt_ms": _milliseconds(long_prompts, 50),
    }


def _wave(client: Client, load: Load) -> tuple[list[Exchange], Exchange | None]:
    wave = [client.exchange(load.n_prompt, load.n_gen) for _ in range(load.n_clients)]
    long_prompt = client.exchange(load.n_long_prompt, 1) if load.n_long_prompt else None
    futures = [_start(exchange) for exchange in wave]
    if long_prompt:
        while not all(e.arrivals or f.done() for e, f in zip(wave, futures, strict=True)):
            time.sleep(0.001)
        long_prompt.run()
    for future in futures:
        future.result()
    if long_prompt and min(exchange.ended for exchange in wave) < long_prompt.ended:
        log.warning("A reply ended before the long prompt did, so its gaps miss some. Raise -n.")
    return wave, long_prompt


def _start(exchange: Exchange) -> Future[None]:
    """On a daemon thread, which a pool's are not: Ctrl-C must not wait for a silent server."""
    future: Future[None] = Future()

    def work() -> None:
        try:
            exchange.run()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=work, daemon=True).start()
    return future


def _throughput(wave: Sequence[Exchange]) -> float:
    seconds = max(e.ended for e in wave) - min(e.began for e in wave)
    return sum(exchange.generated_tokens for exchange in wave) / seconds


def _milliseconds(seconds: Sequence[float], percentile: float) -> float | None:
    return 1000 * float(np.percentile(seconds, percentile)) if seconds else None


class ServingTable(Writer):
    _layout: Layout | None = None

    def format(self, row: Row) -> str:
        header = ""
        if not self._layout:
            widest = {"n_prompt": 100_000, "n_gen": 1000, "avg_ts": 1e4, "stddev_ts": 100}
            self._layout = Layout([cells(row | widest)])
            header = self._layout.header()
        return header + self._layout.line(cells(row))


def cells(row: Row) -> dict[str, str]:
    spread = f" ± {row['stddev_ts']:.1f}" if row["repetitions"] > 1 else ""
    long_prompt = {"long prompt ms": number(row["long_prompt_ms"], 0)}
    return {
        "server": row["server"],
        "clients": str(row["n_clients"]),
        "test": f"pp{row['n_prompt']}+tg{row['n_gen']}",
        "t/s": f"{row['avg_ts']:.1f}{spread}",
        "t/s each": number(row["stream_ts"], 1),
        "first p50 ms": number(row["ttft_p50_ms"], 1),
        "first p99 ms": number(row["ttft_p99_ms"], 1),
        "gap p50 ms": number(row["gap_p50_ms"], 1),
        "gap p99 ms": number(row["gap_p99_ms"], 1),
        "gap max ms": number(row["gap_max_ms"], 1),
        **(long_prompt if row["n_long_prompt"] else {}),
    }
