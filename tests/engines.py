"""The logits of a list of tokens, from this engine and from llama.cpp."""

from qwen3next_ggml.selftest.agreement import Peer

THREADS = 2
ON_CPU = {"n_threads": THREADS}


def cut(tokens, size):
    """Pieces of `size` tokens; None leaves them whole."""
    size = size or len(tokens)
    return [tokens[first : first + size] for first in range(0, len(tokens), size)]


def peer_logits(path, tokens, options=ON_CPU, size=None):
    return Peer(path, options).logits(cut(tokens, size))
