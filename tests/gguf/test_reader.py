import os
import struct
import tracemalloc

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import gguf
from qwen3next_ggml.gguf.reader import read_model

from . import raw
from .faults import good_model, rules
from .raw import ARRAY, F32, STRING, U32, entry, key, pack, padded, start, text

VALID = raw.gguf([raw.architecture(b"llama")], [(b"a", (1024, 2), F32, bytes(8192))])
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 48400000000\n"

UNUSABLE = {
    "empty": (b"", "empty-file", "is empty"),
    "pointer": (POINTER, "lfs-pointer", "48.4 GB"),
    "page": (b"\n<!DOCTYPE html><html>", "html-page", "HTML page"),
    "json": (b'{"error": "gated"}', "not-gguf", "JSON"),
    "zeros": (bytes(4096), "not-gguf", "unfinished download"),
    "safetensors": (text(b'{"a": 1}'), "not-gguf", "safetensors"),
    "other": (b"\x1b[2J", "not-gguf", "not a GGUF"),
    "big-endian": (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian", "big-endian"),
    "old": (start(0, 0, version=1), "version", "version 1"),
    "new": (start(0, 0, version=4), "version", "version 4"),
    "cut magic": (VALID[:3], "truncated", "within its header"),
    "cut header": (VALID[:50], "truncated", "within its header"),
    "cut data": (VALID[:4100], "truncated", "it has 4.1 kB of 8.3 kB"),
    "cut byte": (VALID[:-1], "truncated", "lacks the last"),
}

_ONE_KEY = start(0, 1)
DAMAGED = {
    "tensors": start(1 << 40, 0),
    "keys": start(0, 1 << 40),
    "bytes in a name": _ONE_KEY + pack("Q", 1 << 29),
    "bytes of header": _ONE_KEY + key(b"k", ARRAY, pack("IQ", U32, 1 << 27)),
    "strings": _ONE_KEY + key(b"k", ARRAY, pack("IQ", STRING, 1 << 26)),
    " arrays": _ONE_KEY + key(b"k", ARRAY, pack("IQ", ARRAY, 1 << 26)),
    "nested": _ONE_KEY + key(b"k", ARRAY, pack("IQ", ARRAY, 1) * 5000),
    "unknown type": _ONE_KEY + key(b"k", 13, b""),
    "twice": start(0, 2) + key(b"k", U32, bytes(4)) * 2,
    "power of two": _ONE_KEY + key(b"general.alignment", U32, pack("I", 0)),
    "dimensions": start(1, 0) + entry(b"a", (1,) * 5, F32, 0),
    "values in a": start(1, 0) + entry(b"a", (1 << 62, 4), F32, 0),
    "bytes before a": start(1, 0) + entry(b"a", (8,), F32, (1 << 64) - 32),
    "beyond the end": start(1, 0) + entry(b"a", (8,), F32, 1 << 40),
    "multiple of 32": start(1, 0) + entry(b"a", (8,), F32, 4),
    "whole blocks": start(1, 0) + entry(b"a", (33,), raw.Q8_0, 0),
    "two tensors": start(2, 0) + entry(b"a", (8,), F32, 0) + entry(b"a", (8,), F32, 32),
    "overlaps": start(2, 0) + entry(b"a", (16,), F32, 0) + entry(b"b", (8,), F32, 32),
}


def unusable(path):
    """The one finding, whose words every other way into the file must repeat."""
    (finding,) = gguf.check(path)
    assert finding.unusable and not finding.repairable
    for refuse in (gguf.info, lambda path: gguf.repair(path, in_place=True), qn.Model):
        with pytest.raises(qn.ModelFileError) as error:
            refuse(path)
        assert finding.message in str(error.value)
    return finding


@pytest.mark.parametrize(("content", "rule", "words"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_is_told_for_what_it_is(content, rule, words, tmp_path):
    finding = unusable(raw.write(tmp_path / "model.gguf", content))
    assert finding.rule == rule
    assert words in finding.message and "model.gguf" in finding.message


def test_what_is_no_file(tmp_path):
    assert "does not exist" in unusable(tmp_path / "absent.gguf").message
    assert "is a folder" in unusable(tmp_path).message


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in unusable(tmp_path / "pipe").message


@pytest.mark.parametrize("words", DAMAGED)
def test_limits_hold_in_a_file_that_is_large_enough_to_break_them(words, tmp_path):
    path = raw.write(tmp_path / "model.gguf", padded(DAMAGED[words]))
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    gguf.check(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    finding = unusable(path)
    assert finding.rule == "damaged" and words in finding.message


def test_strings_longer_and_shorter_than_the_readers_window(tmp_path):
    words = [b"", b"x" * (3 << 20), *(str(i).encode() for i in range(200_000)), b"\xff"]
    keys = [key(b"words", ARRAY, raw.array(STRING, *map(text, words))), key(b"n", U32, b"\7\0\0\0")]
    header = read_model(raw.write(tmp_path / "model.gguf", raw.gguf(keys))).header
    assert [word.encode(errors="surrogateescape") for word in header.get("words")] == words
    assert header.get("n") == 7


@pytest.fixture
def shards(tmp_path):
    good_model().write(tmp_path / "model.gguf", shards=3)
    return sorted(tmp_path.iterdir())


def test_any_shard_names_the_set(shards):
    for shard in shards:
        assert gguf.info(shard).files == tuple(shards)


def test_a_missing_shard_is_named(shards):
    shards[0].unlink()
    finding = unusable(shards[2])
    assert finding.rule == "missing-shard" and shards[0].name in finding.message


def test_every_broken_shard_is_reported(shards):
    os.truncate(shards[1], 5000)
    shards[2].write_bytes(POINTER)
    assert rules(gguf.check(shards[0])) == ["lfs-pointer", "truncated"]


def test_a_renamed_shard_is_told_its_name(shards):
    assert "-00002-of-00003.gguf" in unusable(shards[1].rename(shards[1].with_name("m"))).message


def test_a_shard_under_anothers_name(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    assert unusable(shards[0]).rule == "wrong-shard"


def test_shards_that_hold_fewer_tensors_than_they_declare(tmp_path):
    draft = good_model()
    first = draft.write(tmp_path / "model.gguf", shards=3)
    del draft.tensors["output.weight"]
    draft.write(tmp_path / "tied.gguf", shards=3)
    last = tmp_path / "tied-00003-of-00003.gguf"
    content = last.read_bytes().replace(
        b"tensors.count" + pack("Ii", raw.I32, len(draft.tensors)),
        b"tensors.count" + pack("Ii", raw.I32, len(draft.tensors) + 1),
    )
    (tmp_path / "model-00003-of-00003.gguf").write_bytes(content)
    assert rules(gguf.check(first)) == ["wrong-shard"]
