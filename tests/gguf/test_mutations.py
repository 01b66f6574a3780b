"""Whatever happens to a header, the reader and the engine end in a result or a clear error."""

import os
import struct

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import qwen3next_ggml as qn
from qwen3next_ggml import gguf
from qwen3next_ggml._base.isolated import Isolated
from qwen3next_ggml.gguf.reader import read_model

from .faults import faulty_model

EXAMPLES = int(os.environ.get("QWEN3NEXT_TEST_MUTATIONS", 60))
EDGES = [*range(14), 30, 31, 33, 43, 44, 64, 255, 256, 1000, 1 << 16, 1 << 20, 0x7FC00000]
EDGES += [(1 << bits) - less for bits in (31, 32, 40, 63) for less in (0, 1)] + [(1 << 64) - 1]


class Specimen:
    """A model file, and the places in its header where numbers lie."""

    def __init__(self, path):
        self.path, self.content = path, path.read_bytes()
        header = read_model(path).header
        self.header_size = min(tensor.start for tensor in header.tensors)
        key_places, tensor_places = [4, 8, 16], []
        for key, value in header.metadata.items():
            key_places += self._places(key, [0, 4] if value.length is None else [0, 4, 8, 16, 20])
        for tensor in header.tensors:
            type_at = 4 + 8 * len(tensor.shape)
            tensor_places += self._places(tensor.name, [0, *range(4, type_at + 1, 8), type_at + 4])
        anywhere = st.integers(0, self.header_size - 1)
        places = st.sampled_from(key_places) | st.sampled_from(tensor_places) | anywhere
        numbers = st.builds(_little_endian, st.sampled_from(EDGES), st.sampled_from([4, 8]))
        self.edits = st.lists(
            st.tuples(places, numbers | st.binary(min_size=1, max_size=1)), min_size=1, max_size=2
        )
        self.cuts = st.integers(0, self.header_size) | st.integers(0, len(self.content) - 33)

    def _places(self, name, after):
        encoded = struct.pack("<Q", len(name)) + name.encode()
        start = self.content.index(encoded)
        return [start, *(start + len(encoded) + offset for offset in after)]

    def write(self, edits=(), size=None):
        content = bytearray(self.content)
        for place, new in edits:
            content[place : place + len(new)] = new
        self.path.unlink()  # The engine may still have the last one mapped.
        self.path.write_bytes(content[:size])
        return self.path


def _little_endian(number, size):
    return number.to_bytes(8, "little")[:size]


class Engine:
    """Lives in a child process, so that an abort fails a test rather than ending all of them."""

    def run(self, path):
        """None if the model ran, else the error's message."""
        try:
            with qn.Model(path, device="cpu", n_threads=1) as model:
                session = model.session(n_ctx=256, n_ubatch=16)
                session.eval([1, 2, 3])
                assert isinstance(session.eval([4]), np.ndarray)
                model.detokenize(model.tokenize("hello \N{SNOWMAN}<|im_end|>"))
        except qn.ModelFileError as error:
            return str(error)
        return None


@pytest.fixture(scope="module", params=["ollama", "ollama next", "absent prediction"])
def specimen(request, tmp_path_factory):
    return Specimen(faulty_model(request.param).write(tmp_path_factory.mktemp("m") / "model.gguf"))


@pytest.fixture(scope="module")
def engine():
    with Isolated(Engine, name="the engine") as isolated:
        yield isolated


def property_test(test):
    quick = settings(max_examples=EXAMPLES, deadline=None, database=None, phases=["generate"])
    return seed(5)(quick(given(data=st.data())(test)))


def is_clear(message):
    return len(message) > 20 and message.replace("\n", "").isprintable()


@property_test
def test_a_mutated_header_is_refused_or_repaired(specimen, data):
    path = specimen.write(data.draw(specimen.edits))
    findings = gguf.check(path, deep=True)
    assert all(is_clear(finding.message) for finding in findings)
    if any(finding.unusable for finding in findings):
        with pytest.raises(qn.ModelFileError):
            gguf.repair(path, in_place=True)
        return
    gguf.info(path)
    gguf.repair(path, in_place=True, drop_extras=True)
    assert not any(finding.repairable or finding.unusable for finding in gguf.check(path))


@property_test
def test_the_engine_survives_a_mutated_header(specimen, engine, data):
    message = engine.call("run", specimen.write(data.draw(specimen.edits)))
    assert message is None or is_clear(message)


@property_test
def test_a_file_cut_anywhere_is_called_truncated(specimen, engine, data):
    size = data.draw(specimen.cuts)
    path = specimen.write(size=size)
    (finding,) = gguf.check(path)
    assert finding.rule == ("truncated" if size else "empty-file")
    assert finding.message in engine.call("run", path)


def test_the_specimens_run(specimen, engine):
    assert engine.call("run", specimen.write()) is None
