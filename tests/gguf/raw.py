"""GGUF bytes from the format's specification alone, so that tests don't trust the writer."""

import struct

import numpy as np

F32, F16, Q8_0, BF16, FUTURE = 0, 1, 8, 30, 99
U16, U32, I32, STRING, ARRAY = 2, 4, 5, 8, 9


def pack(layout, *values):
    return struct.pack("<" + layout, *values)


def text(raw):
    return pack("Q", len(raw)) + raw


def key(name, kind, payload):
    return text(name) + pack("I", kind) + payload


def array(kind, *items):
    return pack("IQ", kind, len(items)) + b"".join(items)


def entry(name, shape, type_, offset):
    return text(name) + pack(f"I{len(shape)}QIQ", len(shape), *shape, type_, offset)


def start(tensors, keys, version=3):
    return b"GGUF" + pack("IQQ", version, tensors, keys)


def padded(raw, alignment=32):
    return raw + bytes(-len(raw) % alignment)


def gguf(keys=(), tensors=(), *, alignment=32, version=3, backwards=False):
    """A tensor is (name, shape, type, data). `backwards` stores the last one's data first."""
    data, offsets = b"", {}
    for name, _, _, raw in tensors[::-1] if backwards else tensors:
        offsets[name] = len(data)
        data += padded(raw, alignment)
    entries = [entry(name, shape, type_, offsets[name]) for name, shape, type_, _ in tensors]
    header = b"".join([start(len(tensors), len(keys), version), *keys, *entries])
    return padded(header, alignment) + data


def architecture(name):
    return key(b"general.architecture", STRING, text(name))


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write(path, raw):
    path.write_bytes(raw)
    return path
