"""A model's file changes while it is loaded."""

import os
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import qwen3next_ggml as qn

from ..engines import logits_of, open_model, open_native
from .test_loader import narrow

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses the writer")

TOKENS = [1, 2, 3]


@pytest.fixture
def path(tmp_path):
    narrow(seed=1).write(tmp_path / "other.gguf")
    return narrow().write(tmp_path / "m.gguf")


def other(path):
    return path.with_name("other.gguf")


def write_one_byte(path):
    with path.open("r+b") as file:
        file.seek(-999, os.SEEK_END)
        file.write(b"\x55")


def copy_with_the_same_time(path):
    times = path.stat()
    shutil.copyfile(other(path), path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


HARMFUL = {
    "cp": lambda path: shutil.copyfile(other(path), path),
    "cp -p": copy_with_the_same_time,
    "cp and touch": lambda path: shutil.copyfile(other(path), path).touch(),
    "one byte": write_one_byte,
    "emptied": lambda path: os.truncate(path, 0),
    "shortened": lambda path: os.truncate(path, path.stat().st_size // 2),
}
HARMLESS = {
    "rm": lambda path: path.unlink(),
    "mv away": lambda path: path.rename(path.with_name("moved.gguf")),
    "mv over": lambda path: other(path).replace(path),
    "ln": lambda path: os.link(path, path.with_name("link.gguf")),
    "chmod": lambda path: path.chmod(0o400),
    "touch": lambda path: path.touch(),
}


@pytest.mark.parametrize("change", HARMFUL)
def test_a_change_of_contents_costs_only_that_model(path, model_path, device, change):
    with open_model(path, device) as model, open_model(model_path, device) as bystander:
        expected, fingerprint = logits_of(bystander, TOKENS), model._native.fingerprint()
        with model.session() as session:
            session.eval(TOKENS)
            HARMFUL[change](path)
            for attempt in (lambda: session.eval([4]), lambda: logits_of(model, TOKENS)):
                with pytest.raises(qn.ModelFileError, match=r"m\.gguf was overwritten"):
                    attempt()
        assert model._native.fingerprint() == fingerprint
        np.testing.assert_array_equal(logits_of(bystander, TOKENS), expected)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_change_of_name_is_harmless(path, device, change):
    with open_model(path, device) as model:
        expected, fingerprint = logits_of(model, TOKENS), model._native.fingerprint()
        HARMLESS[change](path)
        np.testing.assert_array_equal(logits_of(model, TOKENS), expected)
        assert model._native.fingerprint() == fingerprint


def test_every_shard_is_watched(tmp_path):
    with open_model(narrow().write(tmp_path / "m.gguf", shards=3)) as model:
        os.truncate(tmp_path / "m-00002-of-00003.gguf", 100)
        with pytest.raises(qn.ModelFileError, match="m-00002-of-00003"):
            logits_of(model, TOKENS)


def test_a_change_during_the_load(path):
    with pytest.raises(qn.ModelFileError, match="overwritten"):
        open_native(path, progress=lambda *_: os.truncate(path, 0))


@pytest.mark.parametrize("noise", [False, True], ids=["truncated", "noise"])
def test_a_change_in_the_middle_of_a_step_gives_no_wrong_logits(path, kernels, noise):
    tokens, content = list(range(256)), path.read_bytes()

    def change():
        with path.open("r+b" if noise else "wb") as file:
            file.write(np.random.default_rng(0).bytes(len(content) * noise))

    for delay in (0.002, 0.005, 0.011):
        path.write_bytes(content)
        with open_model(path, kernels=kernels) as model:
            expected = logits_of(model, tokens)
            (writer := threading.Timer(delay, change)).start()
            with pytest.raises(qn.ModelFileError):
                for _ in range(10_000):
                    assert np.array_equal(logits_of(model, tokens), expected)
            writer.join()


def test_other_bus_errors_still_end_the_process(path):
    program = """
        import mmap, os, sys, qwen3next_ggml as qn
        model = qn.Model(sys.argv[1], "cpu")
        with open(sys.argv[2], "r+b") as file:
            view = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
        view[5000]
    """
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(program)]
    result = subprocess.run([*command, path, other(path)], capture_output=True, timeout=60)
    assert result.returncode < 0 and b"Bus error" in result.stderr
