"""Token ids whose routing repeats as a real text's does.

A synthetic model routes mostly by the token, so tokens that follow Zipf's law use some experts far
more than others. The exponents give an LRU cache about the hit rates that are published for real
models: with a quarter of the experts, 52% and 81%.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..model import Model

EXPONENTS = {"none": 0.0, "low": 1.45, "high": 2.0}
SETTLING_TOKENS = 384  # after which a cache holds what the text uses
LRU_SHARE = 1 / 4

_COUNTED_TOKENS = 256
_PIECE = 32  # a traced step keeps every result


def draw(
    random: np.random.Generator, n_vocab: int, locality: str, *shape: int
) -> NDArray[np.int32]:
    """Tokens of one endless text, which is the same in every run."""
    if not EXPONENTS.get(locality):
        return random.integers(n_vocab, size=shape, dtype=np.int32)
    odds = np.arange(1, n_vocab + 1) ** -EXPONENTS[locality]
    by_rank = np.random.default_rng(0).permutation(n_vocab).astype(np.int32)
    return random.choice(by_rank, size=shape, p=odds / odds.sum())


def lru_hit_rate(model: Model, locality: str) -> float | None:
    """On the model's own choices for such tokens, with LRU_SHARE of each layer's experts."""
    n_used = int(model._native.metadata(f"{model.info.architecture}.expert_used_count") or 0)
    if not model.info.expert_bytes:
        return None
    count = SETTLING_TOKENS + _COUNTED_TOKENS
    tokens = draw(np.random.default_rng(0), model.info.n_vocab, locality, count).tolist()
    layers = defaultdict(list)
    with _native.Context(model._native, model.n_threads) as context:
        context.inspect("trace")
        sequence = context.open()
        for start in range(0, count, _PIECE):
            piece = tokens[start : start + _PIECE]
            context.eval([_native.Span(sequence, piece, _native.ALL_LOGITS)])
            for name, logits in context.trace(suffix=".router").items():
                layers[name].append(logits)
    hits = []
    for logits in map(np.vstack, layers.values()):
        choices = np.argsort(-logits, axis=1)[:, :n_used].ravel().tolist()
        capacity = round(logits.shape[1] * LRU_SHARE)
        hits += lru_hits(choices, capacity)[SETTLING_TOKENS * n_used :]
    return float(np.mean(hits))


def lru_hits(uses: Iterable[int], capacity: int) -> list[bool]:
    held: OrderedDict[int, None] = OrderedDict()
    hits = []
    for expert in uses:
        hits.append(expert in held)
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > capacity:
            held.popitem(last=False)
    return hits
