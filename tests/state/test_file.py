import errno
import os
import struct
import zlib

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine import session_file

from ..models import make_model, random_tokens
from ..sessions import assert_holds

TOKENS = random_tokens(30)


@pytest.fixture
def saved(model, tmp_path):
    session = model.session(checkpoint_interval=12)
    session.eval(TOKENS)
    session.save(tmp_path / "a.session")
    return tmp_path / "a.session"


@pytest.mark.parametrize("kv", ["f16", "q8_0"])
def test_a_session_moves_between_devices(model, device_model, tmp_path, kv, monkeypatch):
    monkeypatch.setattr(session_file, "KV_BLOCK", 7)
    types = {"type_k": kv, "type_v": kv}
    for source, target in ((model, device_model), (device_model, model)):
        first = source.session(64, checkpoint_interval=12, **types)
        first.eval(TOKENS)
        first.save(tmp_path / "a", {"note": "天气"})
        second = target.session(512, 8, **types)
        second.eval(random_tokens(50, seed=1))
        assert second.load(tmp_path / "a") == {"note": "天气"}
        assert second.checkpoints == [12, 24]
        assert_holds(device_model, second, TOKENS, **types)
        second.rewind(13)
        assert_holds(device_model, second, TOKENS[:13], **types)


def test_a_loaded_session_goes_on_exactly(model, saved):
    original, loaded = model.session(checkpoint_interval=12), model.session()
    original.eval(TOKENS)
    loaded.load(saved)
    assert np.array_equal(loaded.eval([1]), original.eval([1]))


def test_an_empty_session(model, tmp_path):
    model.session().save(tmp_path / "a")
    session = model.session()
    session.eval(TOKENS)
    session.load(tmp_path / "a")
    assert_holds(model, session, [])


def test_a_smaller_budget_thins_the_checkpoints(model, saved):
    for capacity, expected in ((0, []), (1, [24])):
        session = model.session(checkpoint_bytes=capacity * model.info.state_bytes)
        session.load(saved)
        assert session.checkpoints == expected


def test_the_layout_is_the_documented_one(model, saved):
    data = saved.read_bytes()
    assert data[:24] == b"QN-STATE\2\0\0\0f16\0\0\0f16\0\0\0"
    state, kv, n, checkpoints, metadata = struct.unpack_from("<QQIII", data, 32)
    assert (state, n, checkpoints, data[76 : 76 + metadata]) == (
        model.info.state_bytes,
        30,
        2,
        b"null",
    )
    assert struct.unpack_from("<32I", data, 80) == (*TOKENS, 12, 24)
    assert len(data) == 80 + 32 * 4 + n * kv + 3 * state + 4
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))


def patched(data, offset, new):
    """With a checksum that hides the change."""
    body = data[:offset] + new + data[offset + len(new) : -4]
    return body + struct.pack("<I", zlib.crc32(body))


DAMAGE = {
    "is empty": lambda data: b"",
    "not a session file": lambda data: b"GGUF" + data[4:],
    "it has 10 bytes": lambda data: data[:10],
    "is damaged: it has": lambda data: data[:-1],
    "bytes, not": lambda data: patched(data, 48, b"\xff" * 8),
    "checksum": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "version 3, which is newer": lambda data: patched(data, 8, b"\3"),
    "header is wrong": lambda data: patched(data, 8, b"\0"),
    "not JSON": lambda data: patched(data, 76, b"\xff"),
    "token is out of range": lambda data: patched(data, 80, b"\xff" * 4),
    "checkpoints are out of place": lambda data: patched(data, 80 + 31 * 4, b"\x1f"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_file_changes_nothing(model, saved, words):
    saved.write_bytes(DAMAGE[words](saved.read_bytes()))
    session = model.session()
    session.eval([1, 2, 3])
    with pytest.raises(qn.SessionFileError, match=rf"a\.session .*{words}"):
        session.load(saved)
    assert_holds(model, session, [1, 2, 3])


def test_a_file_that_does_not_fit_changes_nothing(model, saved):
    session = model.session(16)
    session.eval([1, 2, 3])
    for path, error in (
        (saved, qn.ContextFullError),
        (saved.parent, qn.SessionFileError),
        (saved.parent / "absent", qn.SessionFileError),
    ):
        with pytest.raises(error):
            session.load(path)
    assert_holds(model, session, [1, 2, 3])


def test_another_cache_type_is_refused_with_the_way_out(model, saved):
    with pytest.raises(qn.SessionFileError, match="type_k='f16' and type_v='f16'"):
        model.session(type_v="q8_0").load(saved)


def test_other_weights_of_the_same_shapes_are_refused(model_path, tmp_path):
    with qn.Model(model_path, "cpu") as model:
        model.session(16).save(tmp_path / "a")
    other = qn.Model(make_model(tmp_path / "other.gguf", seed=1), "cpu")
    with other, pytest.raises(qn.SessionFileError, match="another model"):
        other.session(16).load(tmp_path / "a")


def test_a_full_disk_leaves_the_old_file(model, saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(qn.SessionFileError, match="No space"):
        model.session().save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_only_a_session_file_is_replaced(model, tmp_path):
    other = tmp_path / "model.gguf"
    other.write_bytes(b"GGUF")
    for path in (other, tmp_path, tmp_path / "absent" / "a"):
        with pytest.raises(qn.SessionFileError):
            model.session().save(path)
    assert other.read_bytes() == b"GGUF"
