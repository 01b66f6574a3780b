"""Writes a synthetic model's files, each from a thread of its own."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

from ...gguf.header import Header, Tensor
from ...gguf.storage import Progress
from .weights import RandomWeights


def write_files(
    paths: Sequence[Path],
    headers: Sequence[Header[Tensor]],
    weights: RandomWeights,
    progress: Progress | None,
) -> None:
    total = sum(tensor.size for header in headers for tensor in header.tensors)
    written = [0] * len(paths)
    stop = threading.Event()

    def write_file(shard: int) -> None:
        def write_data(index: int) -> None:
            for chunk in weights.chunks(headers[shard].tensors[index]):
                if stop.is_set():
                    raise CancelledError
                written[shard] += file.write(chunk)

        with paths[shard].open("wb") as file:
            headers[shard].write(file, write_data)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        try:
            pending = {threads.submit(write_file, shard) for shard in range(len(paths))}
            while pending:
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for job in done:
                    job.result()
                if progress:
                    progress(sum(written), total)
        finally:
            stop.set()
