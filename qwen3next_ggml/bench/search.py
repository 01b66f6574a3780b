"""Finds an engine's best settings with few trials.

It climbs along one setting at a time, and only along those that can matter for the device and the
test. All cases climb in step, so that they share each load of the model.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import Error
from .cases import DEFAULT_UBATCH, Case, Effort, Engine, Loaded, Run

log = logging.getLogger(__name__)

Axes = Mapping[str, Callable[[Case], Sequence[Any]]]
"""For each setting, in the order of the search, the values that a case may take."""

_MICRO_BATCHES = (256, 512, 1024, 2048, 4096)
_CPU_SHARES = (0.0, 0.5, 0.75, 1.0)
_CACHE_STEP_MIB = 512
_TRIAL = Effort(repetitions=3, warm_up=False, enough_seconds=1.5)
_TRIAL_STEPS = 24
_CLEAR_LOSS = 1.3  # a ratio of times that a machine's drift seldom explains


def micro_batches(case: Case) -> list[int]:
    """The micro-batches that cut this case's prompt differently."""
    longest = min(case.n_prompt, case.n_batch or case.n_prompt)
    if longest <= _MICRO_BATCHES[0]:
        return [DEFAULT_UBATCH]
    return [size for size in _MICRO_BATCHES if size < 2 * longest]


def peer_axes(loaded: Loaded, fit: bool) -> Axes:
    """What to try for llama.cpp, on the devices that our engine chose."""
    hybrid = loaded.hybrid
    return {
        "n_cpu_moe": lambda case: (
            range(loaded.n_layer + 1)
            if fit and loaded.n_cpu_moe and case.moe_cache_mib <= 0
            else ()
        ),
        "moe_cache_mib": lambda case: (
            range(int(loaded.gpu_expert_mib), 0, -_CACHE_STEP_MIB) if fit else ()
        ),
        "moe_cache_cpu_share": lambda case: _CPU_SHARES if case.moe_cache_mib > 0 else (),
        "n_ubatch": micro_batches,
        "flash_attn": lambda case: ("on", "off") if case.type_v == "f16" else (),
        # Steps of fewer than 32 tokens are never offloaded.
        "no_op_offload": lambda case: (
            (False, True) if hybrid and max(case.n_prompt, case.n_seqs) >= 32 else ()
        ),
        "load_mode": lambda case: ("auto", "none") if hybrid else (),
        "no_host": lambda case: (False, True) if hybrid else (),
        # Beside a GPU, weights in RAM go to its host buffer, where they are not repacked.
        "repack": lambda case: (True, False) if not loaded.uses_gpu or case.no_host else (),
    }


def best_settings(engine: Engine, cases: Sequence[Case], axes: Axes) -> dict[Case, Case]:
    """Each case with the fastest settings found from it."""
    return best_from(engine, {case: [case] for case in cases}, axes)


def best_from(
    engine: Engine, starts: Mapping[Case, Sequence[Case]], axes: Axes
) -> dict[Case, Case]:
    """Each case with the fastest settings found from any of its starts."""
    trials = _Trials(engine)
    best = _climb(trials, [start for some in starts.values() for start in some], axes)
    ends = {case: [best[start] for start in some] for case, some in starts.items()}
    if pairs := [(first, other) for first, *others in ends.values() for other in others]:
        trials.compare(pairs, "moe_cache_mib")
    return {
        case: min(some, key=trials.time) if some[1:] else some[0] for case, some in ends.items()
    }


def _climb(trials: "_Trials", cases: Sequence[Case], axes: Axes) -> dict[Case, Case]:
    best = {case: case for case in cases}
    for setting, values in axes.items():
        for direction in (-1, 1):
            reached = dict(best)
            while steps := _neighbours(reached, setting, values, direction):
                trials.compare([(best[case], step) for case, step in steps.items()], setting)
                reached = {}
                for case, step in steps.items():
                    new, old = trials.time(step), trials.time(best[case])
                    # One more layer on the GPU gains less than a short trial can tell.
                    fits_more = setting == "n_cpu_moe" and new < math.inf and direction < 0
                    if new < old or fits_more:
                        best[case] = step
                    if best[case] == step or old == math.inf:
                        reached[case] = step
    return best


def _neighbours(
    cases: Mapping[Case, Case],
    setting: str,
    values: Callable[[Case], Sequence[Any]],
    direction: int,
) -> dict[Case, Case]:
    steps = {}
    for origin, case in cases.items():
        choices, value = values(case), getattr(case, setting)
        if value in choices and 0 <= (index := choices.index(value) + direction) < len(choices):
            steps[origin] = replace(case, **{setting: choices[index]})
    return steps


class _Trials:
    def __init__(self, engine: Engine):
        self._engine = engine
        self._times: dict[Case, float] = {}

    def compare(self, pairs: Sequence[tuple[Case, Case]], setting: str) -> None:
        """Times pairs of the best so far and its rival, and again unless the rival clearly lost.

        The first may have been timed long before, while the machine was busier or less so.
        """
        cases = [case for pair in pairs for case in pair]
        self._run([case for case in cases if _shortened(case) not in self._times], setting)
        if setting != "n_cpu_moe":
            near = [
                (a, b) for a, b in pairs if self.time(b) < _CLEAR_LOSS * self.time(a) < math.inf
            ]
            self._run([case for pair in near for case in pair], setting)

    def time(self, case: Case) -> float:
        """Infinite if the settings do not work, which mostly means that they need more memory."""
        return self._times[_shortened(case)]

    def _run(self, cases: Sequence[Case], setting: str) -> None:
        for case, result in self._engine.measure([*dict.fromkeys(map(_shortened, cases))], _TRIAL):
            time = min(result.samples) if isinstance(result, Run) else math.inf
            self._times[case] = min(time, self._times.get(case, math.inf))
            outcome = result if isinstance(result, Error) else f"{case.tokens * 1e9 / time:.2f} t/s"
            name, value = self._engine.name, getattr(case, setting)
            log.info("%s: tried %s with %s=%s: %s", name, case, setting, value, outcome)


def _shortened(case: Case) -> Case:
    if case.n_prompt or case.n_gen <= _TRIAL_STEPS:
        return case
    return replace(case, n_gen=_TRIAL_STEPS, n_ctx=case.context)
