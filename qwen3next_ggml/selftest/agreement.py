"""Runs a text through this engine and through llama.cpp, and measures how well they agree."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.isolated import Isolated
from .._engine.placement import devices
from .._peer.engine import PeerContext, PeerModel
from ..model import Model
from .reference import log_softmax

Logits = NDArray[np.float32]

MAX_TOKENS = 512  # each engine's logits take 1 MB a token
REPLY_TOKENS = 32

# Two correct engines round differently, and now and then that gives a token another expert. So the
# typical token must agree more closely than the mean.
MAX_MEDIAN_KL = 0.05
MAX_MEAN_KL = 0.15
# Greedy choices may differ unless each engine prefers its own by this much in log-probability.
CLEAR_PREFERENCE = 1.0

TEXT = '''A river begins as rain on high ground. The water gathers in small streams, the streams
join, and by the time they reach the plain they carry enough sand to build islands. Farmers have
always settled on these plains, because every flood leaves new soil behind. The same floods destroy
their houses, so the oldest records of many countries are lists of how high the water rose each
year. The program below reads such a list and finds the years in which the river rose highest.

import csv
import sys


def read_levels(path):
    """Return a dictionary that maps each year to the highest level of that year."""
    levels = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            year = int(row["year"])
            levels[year] = max(levels.get(year, 0.0), float(row["level"]))
    return levels


def main(argv):
    if len(argv) != 2:
        raise ValueError("expected the name of a file")
    levels = read_levels(argv[1])
    for year in'''


@dataclass(frozen=True)
class Phase:
    """Token by token, the two engines' predictions of the next token."""

    kl: NDArray[np.float64]  # KL(llama.cpp's || ours)
    same_top: NDArray[np.bool_]
    preference: NDArray[np.float64]  # the weaker of the engines' preferences for their own choice
    logprobs: NDArray[np.float64]  # [tokens, 2]: ours and llama.cpp's, of the token that followed

    @classmethod
    def of(cls, ours: Logits, theirs: Logits, following: Sequence[int]) -> "Phase":
        rows = []
        for pair, token in zip(zip(ours, theirs, strict=True), following, strict=True):
            with np.errstate(invalid="ignore"):
                q, p = both = log_softmax(np.array(pair, np.float64))
            our_top, their_top = both.argmax(axis=1)
            preference = min(q[our_top] - q[their_top], p[their_top] - p[our_top])
            rows.append(
                (np.exp(p) @ (p - q), our_top == their_top, preference, both[:, token].copy())
            )
        return cls(*map(np.array, zip(*rows, strict=True)))

    @property
    def perplexities(self) -> NDArray[np.float64]:
        means: NDArray[np.float64] = self.logprobs.mean(axis=0)
        return np.exp(-means)


@dataclass(frozen=True)
class Agreement:
    devices: str
    text: Phase  # read at once
    reply: Phase  # our greedy continuation, which both engines read a token at a time

    def disagreements(self) -> list[str]:
        if not all(np.isfinite(phase.kl).all() for phase in (self.text, self.reply)):
            broken = np.isnan(np.vstack([self.text.logprobs, self.reply.logprobs])).any(axis=0)
            names = " and ".join(np.array(["qwen3next-ggml", "llama.cpp"])[broken]) or "an engine"
            return [f"{names} gave logits that are not finite"]
        found = []
        for name, phase in (("text", self.text), ("reply", self.reply)):
            if np.median(phase.kl) > MAX_MEDIAN_KL:
                found.append(f"the median KL divergence of the {name} is above {MAX_MEDIAN_KL}")
            if phase.kl.mean() > MAX_MEAN_KL:
                found.append(f"the mean KL divergence of the {name} is above {MAX_MEAN_KL}")
        # Three standard errors, for log-probabilities as noisy as that median allows.
        ratio = np.exp(3 * (2 * MAX_MEDIAN_KL / len(self.text.kl)) ** 0.5)
        if self.text.perplexities.max() > ratio * self.text.perplexities.min():
            found.append(f"the perplexities differ by more than {ratio - 1:.0%}")
        if self.reply.preference.max() > CLEAR_PREFERENCE:
            found.append("the greedy tokens differ where the choice was not close")
        return found


def measure_agreement(path: Path, text: str | None = None, **model_options: Any) -> Agreement:
    """Reads up to MAX_TOKENS of the text. The engines load the file one after the other."""
    n_ctx = MAX_TOKENS + REPLY_TOKENS
    with Model(path, n_ctx=n_ctx, n_ubatch=MAX_TOKENS, **model_options) as model:
        tokens = _tokens(model, text)
        session = model.session(checkpoint_bytes=0)
        rows, reply = [session.eval(tokens, logits="all")], []
        for _ in range(REPLY_TOKENS - 1):
            reply.append(int(rows[-1][-1].argmax()))
            rows.append(session.eval(reply[-1:], logits="all"))
        options = peer_options(model) | {"tensor_split": model_options.get("tensor_split") or ()}
    ours = np.vstack(rows)
    with Isolated(Peer, path, options) as peer:
        theirs = peer.call("logits", [tokens, *([token] for token in reply)])
    end = len(tokens) - 1
    return Agreement(
        model.info.devices,
        Phase.of(ours[:end], theirs[:end], tokens[1:]),
        Phase.of(ours[end:], theirs[end:], ours[end:].argmax(axis=1).tolist()),
    )


def _tokens(model: Model, text: str | None) -> list[int]:
    if text is None and not model.info.has_tokenizer:
        return list(np.random.default_rng(0).integers(model.info.n_vocab, size=256).tolist())
    tokens = model.tokenize(TEXT if text is None else text)[:MAX_TOKENS]
    if len(tokens) < 2:
        raise ValueError("the text is too short: it needs two tokens or more")
    return tokens


def peer_options(model: Model) -> dict[str, Any]:
    """The options of `Peer` that place llama.cpp where the model is."""
    names, info = {device.name: device.ggml_name for device in devices()}, model.info
    return {
        "devices": [names.get(name, name) for name in info.devices.split(",")],
        "n_gpu_layers": -1 if info.n_gpu_layers >= info.n_layer else info.n_gpu_layers,
        "n_cpu_moe": info.n_cpu_moe,
        "n_threads": model.n_threads,
    }


class Peer:
    """llama.cpp's logits."""

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self._path, self._options = path, options.copy()
        self._n_threads = self._options.pop("n_threads")

    def logits(self, pieces: Sequence[Sequence[int]]) -> Logits:
        """A row for each token of one sequence, which is read piece by piece."""
        sizes: dict[str, Any] = {
            "n_ctx": sum(map(len, pieces)),
            "n_batch": max(2048, *map(len, pieces)),
        }
        with (
            contextlib.closing(PeerModel(self._path, repack=False, **self._options)) as model,
            contextlib.closing(PeerContext(model, n_threads=self._n_threads, **sizes)) as context,
        ):
            rows = []
            for piece in pieces:
                context.decode(piece, all_logits=True)
                rows.append(context.logits())
            return np.vstack(rows)
