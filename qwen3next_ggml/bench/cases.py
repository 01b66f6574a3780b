"""What a benchmark runs, and what comes back."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..errors import Error

DEFAULT_BATCH = 2048
DEFAULT_UBATCH = 512
FIT = -1  # as n_cpu_moe and moe_cache_mib: as the GPU's memory allows


@dataclass(frozen=True)
class Case:
    """One test with all its settings, which have llama-bench's names."""

    model: str
    n_threads: int
    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    n_seqs: int = 1
    locality: str = ""  # of the tokens' routing; by default they are llama-bench's

    devices: tuple[str, ...] = ("auto",)
    tensor_split: tuple[float, ...] = ()
    kernels: str = "auto"
    n_gpu_layers: int = -1
    n_cpu_moe: int = FIT
    moe_cache_mib: int = FIT

    n_ctx: int = 0  # 0: what the test needs
    n_batch: int = 0  # 0: enough for the micro-batch
    n_ubatch: int = DEFAULT_UBATCH
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attn: str = "auto"

    # Only llama.cpp has these.
    load_mode: str = "auto"
    no_host: bool = False
    repack: bool = True
    no_op_offload: bool = False
    moe_cache_cpu_share: float = 0.0

    @property
    def placement(self) -> tuple[object, ...]:
        experts = self.n_cpu_moe, self.moe_cache_mib
        return self.model, self.devices, self.tensor_split, self.n_gpu_layers, *experts

    @property
    def load(self) -> tuple[object, ...]:
        """Cases that agree in this can share a loaded model."""
        return *self.placement, self.kernels, self.load_mode, self.no_host, self.repack

    @property
    def context(self) -> int:
        return max(self.n_ctx, self.n_depth + self.n_prompt + self.n_gen)

    @property
    def batch(self) -> int:
        return self.n_batch or max(DEFAULT_BATCH, self.n_ubatch)

    @property
    def tokens(self) -> int:
        """How many tokens one repetition times."""
        return self.n_prompt + self.n_gen * self.n_seqs

    def __str__(self) -> str:
        return name_of_test(self.n_prompt, self.n_gen, self.n_depth, self.n_seqs)


def expand(
    settings: Mapping[str, Sequence[Any]], tests: Sequence[tuple[int, int, int]]
) -> list[Case]:
    """Each test (n_prompt, n_gen, n_seqs) with each combination of the settings' values."""
    combinations = (
        dict(zip(settings, values, strict=True)) for values in itertools.product(*settings.values())
    )
    cases = dict.fromkeys(
        Case(**combination, n_prompt=n_prompt, n_gen=n_gen, n_seqs=n_seqs)
        for combination in combinations
        for n_prompt, n_gen, n_seqs in tests
    )
    for case in cases:
        if case.context * case.n_seqs >= 2**31:
            raise ValueError(f"{case} needs a context of more than 2**31 tokens")
    return list(cases)


def name_of_test(n_prompt: int, n_gen: int, n_depth: int, n_seqs: int = 1) -> str:
    """The test's name as llama-bench spells it: `pp512`, `tg128 @ d4096`, `pp512+tg128`."""
    name = "+".join(f"{kind}{n}" for kind, n in (("pp", n_prompt), ("tg", n_gen)) if n)
    name += f" @ d{n_depth}" if n_depth else ""
    return name if n_seqs == 1 else f"{name}, {n_seqs} sequences"


@dataclass(frozen=True)
class Effort:
    """How a case is repeated."""

    repetitions: int = 5
    warm_up: bool = True
    delay: float = 0
    enough_seconds: float = float("inf")  # stop repeating after this long
    seed: int = 0


@dataclass(frozen=True)
class Loaded:
    """What our engine found out by loading a model."""

    devices: tuple[str, ...]
    ggml_devices: tuple[str, ...]
    n_layer: int
    n_gpu_layers: int
    n_cpu_moe: int
    synthetic: bool
    fields: dict[str, str | int]  # stand in for llama.cpp's description of a file that it refuses
    moe_cache_mib: int = 0
    expert_mib: float = 0  # of all routed experts

    @property
    def gpu_expert_mib(self) -> float:
        return self.expert_mib * (1 - self.n_cpu_moe / self.n_layer) + self.moe_cache_mib

    @property
    def uses_gpu(self) -> bool:
        return self.devices != ("cpu",)

    @property
    def hybrid(self) -> bool:
        return self.uses_gpu and (self.n_cpu_moe > 0 or self.n_gpu_layers < self.n_layer)


@dataclass
class Run:
    """The repetitions of one case in one stretch of time. Times are in nanoseconds."""

    samples: list[int] = field(default_factory=list)
    first_tokens: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    load_time: int | None = None
    peak_bytes: int | None = None
    gpu_bytes: int | None = None
    step_bytes: int | None = None  # memory traffic of an average decode step
    hit_rate: float | None = None  # of our expert cache
    lru_hit_rate: float | None = None
    loaded: Loaded | None = None
    fields: dict[str, str | int] = field(default_factory=dict)  # an executable's own account


class Engine(Protocol):
    """Something that can be timed: this package or llama.cpp."""

    name: str

    def measure(self, cases: Sequence[Case], effort: Effort) -> Iterator[tuple[Case, Run | Error]]:
        """Run the cases with as few loads as possible, so not necessarily in order."""

    def can_set(self, setting: str) -> bool:
        """Whether it honours this field of a case."""

    def release(self) -> None:
        """Give back all memory."""
