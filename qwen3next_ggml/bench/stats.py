"""Means, and confidence intervals for their ratios."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95

# Repetitions inside one run cannot show how much the next run will differ, so when a side has only
# one run, a difference must clear this margin as well.
DRIFT = 0.02


@dataclass(frozen=True)
class Sample:
    mean: float
    deviation: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sample":
        deviation = statistics.stdev(values) if len(values) > 1 else 0.0
        return cls(statistics.fmean(values), deviation, len(values))

    @classmethod
    def pooled(cls, parts: Sequence["Sample"]) -> "Sample":
        """The sample of all the parts' values together."""
        count = sum(part.count for part in parts)
        mean = sum(part.mean * part.count for part in parts) / count
        squares = sum(
            (part.count - 1) * part.deviation**2 + part.count * (part.mean - mean) ** 2
            for part in parts
        )
        return cls(mean, math.sqrt(squares / max(count - 1, 1)), count)


@dataclass(frozen=True)
class Speed:
    """A speed, seen as its single repetitions and as the means of its separate runs."""

    repetitions: Sample
    runs: Sample

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> "Speed":
        repetitions = [value for run in runs for value in run]
        return cls(Sample.of(repetitions), Sample.of([statistics.fmean(run) for run in runs]))

    @classmethod
    def pooled(cls, parts: Sequence["Speed"]) -> "Speed":
        return cls(
            Sample.pooled([part.repetitions for part in parts]),
            Sample.pooled([part.runs for part in parts]),
        )

    @property
    def independent(self) -> Sample:
        """Repetitions of a run share its luck, so runs are the units wherever there are several."""
        return self.runs if self.runs.count > 1 else self.repetitions

    def __str__(self) -> str:
        return f"{self.repetitions.mean:.2f} ± {self.repetitions.deviation:.2f}"


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None  # none without two repetitions on each side
    within_noise: bool

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.value:.2f}x (no interval)"
        low, high = self.interval
        digits = 3 if abs(self.value - 1) < 0.2 else 2
        text = f"{self.value:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"
        return f"{text}, within noise" if self.within_noise else text


def speed_up(new: Speed, base: Speed) -> Ratio:
    """`new / base`, with Welch's interval for its logarithm."""
    value = new.repetitions.mean / base.repetitions.mean
    sides = new.independent, base.independent
    if min(side.count for side in sides) < 2:
        return Ratio(value, None, within_noise=False)
    variances = [(side.deviation / side.mean) ** 2 / side.count for side in sides]
    spread = sum(v**2 / (side.count - 1) for v, side in zip(variances, sides, strict=True))
    variance = sum(variances)
    half_width = t_quantile(variance**2 / spread) * math.sqrt(variance) if spread else 0.0
    low, high = value * math.exp(-half_width), value * math.exp(half_width)
    margin = DRIFT if min(new.runs.count, base.runs.count) < 2 else 0.0
    return Ratio(value, (low, high), within_noise=low <= 1 + margin and high >= 1 - margin)


def t_quantile(freedom: float) -> float:
    """The bound that |t| stays under with probability CONFIDENCE, in Student's distribution."""
    # With t = sqrt(freedom) tan(angle) the density is cos(angle)^(freedom - 1), on a finite range.
    freedom = min(max(freedom, 1), 1000)
    edges = np.linspace(0, np.pi / 2, 2049)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
