"""The logits of a list of tokens, from this engine and from llama.cpp."""

import collections
import itertools

import numpy as np

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import Peer

from .models import random_tokens

THREADS = 2
TIE = 0.02  # the most by which two router logits differ in one
ON_CPU = {"n_threads": THREADS}


def cut(tokens, size):
    """Pieces of `size` tokens; None leaves them whole."""
    size = size or len(tokens)
    return [tokens[first : first + size] for first in range(0, len(tokens), size)]


def open_model(path, device="cpu", kernels="auto", **options):
    options = {
        "n_threads": THREADS,
        "n_ctx": 2048,
        "n_ubatch": 512,
        "checkpoint_bytes": 0,
    } | options
    return qn.Model(path, device, kernels, **options)


def open_native(path, device="cpu", **options):
    context = _native.ContextOptions(8, 8, 1)
    return _native.Model(path, devices=device, kernels="auto", context=context, **options)


class Stepper:
    """Runs steps on a context of its own. The i-th span of each goes to the i-th sequence."""

    def __init__(self, model, type_k="f16", type_v="f16"):
        self.context = _native.Context(model._native, model.n_threads)
        self.sequences = collections.defaultdict(lambda: self.context.open((type_k, type_v)))

    def step(self, *lengths, logits=_native.ALL_LOGITS, tentative=False):
        """Returns the step's report."""
        spans = [
            _native.Span(self.sequences[i], random_tokens(n), logits, is_tentative=tentative)
            for i, n in enumerate(lengths)
        ]
        self.context.eval(spans)
        return self.context.report()

    def commit(self):
        self.context.reserve(self.sequences[0], 0)
        return self.context.report()


def last_report(model):
    return model._scheduler.context.report()


def logits_of(model, tokens, size=None, **options):
    """A row for each token, from a new session that gets `size` tokens a call."""
    with model.session(**options) as session:
        return np.vstack([session.eval(piece, logits="all") for piece in cut(tokens, size)])


def accuracy_bound(peer_error, device):
    """The mean absolute error in log-probability that a run may have, given llama.cpp's."""
    return 1.5 * peer_error + (0.001 if device == "cpu" else 0.003)


def row_bound(device):
    """The same for every single row, with exact weights.

    A GPU multiplies in halves, and the worst of many rows errs several times as much as their mean.
    """
    return accuracy_bound(0, device) if device == "cpu" else 0.02


def peer_logits(path, tokens, options=ON_CPU, size=None):
    return Peer(path, options).logits(cut(tokens, size))


def follow_ties(recording, monkeypatch):
    """Gives the reference the recording's experts, which may differ from its own only in ties.

    The other choice would change that token's logits, and through the state all later ones.
    """
    experts, layers = reference.experts, itertools.count()

    def follow(h, logits, shared_logit, w):
        layer = next(layers)
        order = np.argsort(-recording.traced[f"blk.{layer}.router"], axis=1, kind="stable")
        ranked = np.take_along_axis(logits, order, axis=1)
        margins = ranked[:, w.n_used :].max(axis=1) - ranked[:, : w.n_used].min(axis=1)
        for token in np.flatnonzero(margins > 0):
            print(f"layer {layer}, token {token}: a tie within {margins[token]:.1e}")
        assert margins.max() < TIE
        logits = logits.copy()
        np.put_along_axis(logits, order[:, w.n_used :], -np.inf, axis=1)
        return experts(h, logits, shared_logit, w)

    monkeypatch.setattr(reference, "experts", follow)
