"""Runs cases alone or beside llama.cpp, and reports each row as soon as it is finished."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import Error
from . import search
from .cases import FIT, Case, Effort, Engine, Loaded, Run
from .engines import LibraryEngine, PeerTimer, library_engine
from .executable import ExecutableEngine
from .fields import OURS, PEER, Row
from .ours import OurTimer
from .rows import our_row, paired_rows

Report = Callable[[Row], None]


@dataclass(frozen=True)
class Contest:
    """How to compare with llama.cpp."""

    executable: Path | None = None  # a llama-bench; none means the installed library
    rounds: int = 2  # each is ABBA
    pinned: Mapping[str, Any] = field(default_factory=dict)  # the peer's settings
    search_peer: bool = True
    search_ours: bool = True


@contextlib.contextmanager
def our_engine(cases: Sequence[Case]) -> Iterator[LibraryEngine]:
    """Our engine, whose loads leave room on the GPU for the largest of the cases."""
    room = replace(
        max(cases, key=lambda case: case.context * case.n_seqs),
        n_ubatch=max(case.n_ubatch for case in cases),
    )
    with library_engine(OURS, functools.partial(OurTimer, room=room)) as engine:
        yield engine


def run_alone(cases: Sequence[Case], effort: Effort, report: Report) -> None:
    with our_engine(cases) as engine:
        for case, run in measure(engine, cases, effort):
            report(our_row(case, [run]))


def run_beside_peer(
    cases: Sequence[Case], effort: Effort, contest: Contest, report: Report
) -> None:
    if contest.search_ours:
        cases = [replace(case, n_ubatch=search.micro_batches(case)[-1]) for case in cases]
    groups = defaultdict(list)
    for case in cases:
        groups[case.placement].append(case)
    with our_engine(cases) as ours, contextlib.ExitStack() as stack:
        peer: Engine
        if contest.executable:
            peer = ExecutableEngine(contest.executable, cases, contest.pinned)
        else:
            peer = stack.enter_context(library_engine(PEER, PeerTimer))
        for group in groups.values():
            alternate(ours, peer, group, effort, contest, report)


def alternate(
    ours: Engine,
    peer: Engine,
    cases: Sequence[Case],
    effort: Effort,
    contest: Contest,
    report: Report,
) -> None:
    """Time cases that share a placement in ABBA order. Each turn covers all of them."""
    effort = replace(effort, repetitions=math.ceil(effort.repetitions / (2 * contest.rounds)))
    if contest.search_ours:
        cases = list(search.best_settings(ours, cases, {"n_ubatch": search.micro_batches}).values())
    our_runs: dict[Case, list[Run]] = defaultdict(list)
    peer_runs: dict[Case, list[Run]] = defaultdict(list)
    rivals: dict[Case, Case] = {}
    try:
        for turn, side in enumerate("ABBA" * contest.rounds):
            # Both sides see the same tokens, and new ones in each of their turns.
            seeded = replace(effort, seed=turn // 2)
            if side == "A":
                peer.release()
                for case, run in measure(ours, cases, seeded):
                    our_runs[case].append(run)
            else:
                ours.release()
                loaded = our_runs[cases[0]][0].loaded
                assert loaded
                rivals = rivals or _choose_rivals(peer, cases, loaded, contest)
                for case, run in measure(peer, list(rivals.values()), seeded):
                    peer_runs[case].append(run)
    finally:  # an interrupted run reports the turns that it finished
        peer.release()
        reported = set()
        for case in filter(our_runs.get, cases):
            runs, rival = our_runs[case], rivals.get(case)
            if rival is None or rival not in peer_runs:
                report(our_row(case, runs, contest.search_ours))
                continue
            theirs, row = paired_rows(case, runs, rival, peer_runs[rival], contest.search_ours)
            if rival not in reported:  # several of our cases can have one rival
                reported.add(rival)
                report(theirs)
            report(row)


def _choose_rivals(
    peer: Engine, cases: Sequence[Case], loaded: Loaded, contest: Contest
) -> dict[Case, Case]:
    starts = {}
    for case in cases:
        start = replace(case, devices=loaded.ggml_devices, kernels="auto")
        if case.n_gpu_layers < 0 and 0 < loaded.n_gpu_layers < loaded.n_layer:
            # Not all layers fitted. -ngl counts the output layer too.
            start = replace(start, n_gpu_layers=loaded.n_gpu_layers + 1)
        if contest.search_peer:
            start = replace(start, n_batch=0, flash_attn="on")
            start = replace(start, n_ubatch=search.micro_batches(start)[-1])
        placements = _expert_placements(loaded, case, peer.can_set("moe_cache_mib"))
        if not contest.search_peer or placements[0].keys() & contest.pinned.keys():
            del placements[1:]
        starts[case] = [replace(start, **each | dict(contest.pinned)) for each in placements]
    axes = {
        setting: values
        for setting, values in search.peer_axes(loaded, cases[0].n_cpu_moe == FIT).items()
        if contest.search_peer and setting not in contest.pinned and peer.can_set(setting)
    }
    return search.best_from(peer, starts, axes)


def _expert_placements(loaded: Loaded, case: Case, has_cache: bool) -> list[dict[str, Any]]:
    """How llama.cpp can spend what our experts take of the GPU: on whole layers, or on a cache."""
    whole = {"n_cpu_moe": loaded.n_cpu_moe, "moe_cache_mib": 0}
    if loaded.moe_cache_mib:
        whole["n_cpu_moe"] -= int(loaded.n_layer * loaded.moe_cache_mib / loaded.expert_mib)
    is_free = loaded.moe_cache_mib or (case.n_cpu_moe == FIT and loaded.n_cpu_moe)
    if not (has_cache and is_free and int(loaded.gpu_expert_mib)):
        return [whole]
    return [whole, {"n_cpu_moe": loaded.n_layer, "moe_cache_mib": int(loaded.gpu_expert_mib)}]


def measure(engine: Engine, cases: Sequence[Case], effort: Effort) -> Iterator[tuple[Case, Run]]:
    for case, result in engine.measure(list(dict.fromkeys(cases)), effort):
        if isinstance(result, Error):
            raise result
        yield case, result
