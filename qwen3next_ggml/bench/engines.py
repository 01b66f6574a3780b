"""Our engine and llama.cpp's library, each timed in a child process."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._base.isolated import CrashError, Isolated
from .._peer import engine as _peer
from ..errors import Error
from .cases import Case, Effort, Run
from .timing import Timer

log = logging.getLogger(__name__)


class LibraryEngine:
    """Keeps one model loaded, for as long as the cases allow."""

    def __init__(self, name: str, timer: Callable[[Case, Path], object], snapshots: Path):
        self.name, self._timer, self._snapshots = name, timer, snapshots
        self._process: Isolated | None = None
        self._load: object = None

    def measure(self, cases: Sequence[Case], effort: Effort) -> Iterator[tuple[Case, Run | Error]]:
        loads = [self._load, *(case.load for case in cases)]
        for case in sorted(cases, key=lambda case: loads.index(case.load)):
            try:
                result = self.call("measure", case, effort)
            except Error as error:
                result = error
            yield case, result

    def call(self, method: str, case: Case, effort: Effort) -> Any:
        if self._process is None or self._load != case.load:
            self.release()
            log.info("%s: loading %s", self.name, Path(case.model).name)
            self._process = Isolated(self._timer, case, self._snapshots, name=self.name)
            self._load = case.load
        log.info("%s: %s", self.name, case)
        try:
            return self._process.call(method, case, effort)
        except CrashError:
            self.release()
            raise

    def can_set(self, setting: str) -> bool:
        return True

    def release(self) -> None:
        if self._process:
            self._process.close()
        self._process = self._load = None


@contextlib.contextmanager
def library_engine(name: str, timer: Callable[[Case, Path], object]) -> Iterator[LibraryEngine]:
    with tempfile.TemporaryDirectory(prefix="qwen3next-bench-") as snapshots:
        engine = LibraryEngine(name, timer, Path(snapshots))
        try:
            yield engine
        finally:
            engine.release()


class PeerTimer(Timer[_peer.PeerContext]):
    """llama.cpp. A case's devices have ggml's names here."""

    def load(self, case: Case) -> None:
        self._model = _peer.PeerModel(
            case.model,
            case.devices,
            tensor_split=case.tensor_split,
            n_gpu_layers=case.n_gpu_layers,
            n_cpu_moe=case.n_cpu_moe,
            load_mode=case.load_mode,
            no_host=case.no_host,
            repack=case.repack,
        )
        self.n_vocab = self._model.n_vocab

    def open(self, case: Case) -> _peer.PeerContext:
        return _peer.PeerContext(
            self._model,
            n_ctx=case.context,
            n_threads=case.n_threads,
            n_seqs=case.n_seqs,
            n_batch=case.batch,
            n_ubatch=case.n_ubatch,
            type_k=case.type_k,
            type_v=case.type_v,
            flash_attn=case.flash_attn,
            no_op_offload=case.no_op_offload,
            moe_cache_bytes=max(case.moe_cache_mib, 0) << 20,
            moe_cache_cpu_share=case.moe_cache_cpu_share,
        )

    def free_gpu_bytes(self) -> int:
        return _peer.free_gpu_bytes()
