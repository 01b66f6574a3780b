import errno
import os
import shutil
import signal
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import gguf

from ..models import Draft, Stored
from . import raw
from .faults import faulty_model, rules
from .raw import ARRAY, BF16, F16, F32, STRING, U32, array, key, pack, text

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links or limits")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def faulty(tmp_path):
    return faulty_model("shared gate").write(tmp_path / "faulty.gguf")


@pytest.fixture(params=["kernel", "plain"])
def either_staging(request, monkeypatch):
    """Linux's way, and that of systems without copies in the kernel."""
    if request.param == "plain":
        monkeypatch.delattr(os, "copy_file_range", raising=False)


@pytest.mark.usefixtures("either_staging")
@pytest.mark.parametrize(("version", "alignment"), [(2, 8), (3, 4096)])
def test_everything_untouched_keeps_its_bytes_and_order(version, alignment, tmp_path):
    keys = [
        key(b"z.nested", ARRAY, array(ARRAY, array(U32), array(ARRAY, array(STRING, text(b"x"))))),
        raw.architecture(b"unheard-of"),
        key(b"empty", ARRAY, array(STRING)),
        key(b"not utf-8 \xff", STRING, text(b"\xc3\x28\x00")),
        key(b"signalling nan", 6, pack("I", 0x7F800001)),
        key(b"odd truth", 7, b"\2"),
        key(b"general.alignment", U32, pack("I", alignment)),
    ]

    def file(type_, vector):
        tensors = [
            (b"vector", (3, 1, 1), type_, vector),
            (b"future \xfe", (5, 9), raw.FUTURE, raw.noise(77)),
            (b"nothing", (0, 2), F32, b""),
            (b"matrix", (3, 2), BF16, raw.noise(12)),
            (b"q2_0", (64, 2), 42, raw.noise(36)),
            (b"last", (5,), raw.FUTURE + 1, raw.noise(9)),
        ]
        return raw.gguf(keys, tensors, alignment=alignment, version=version)

    path = raw.write(tmp_path / "in.gguf", file(F16, pack("3e", 1, -2, 0.5)))
    gguf.repair(path, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == file(F32, pack("3f", 1, -2, 0.5))


def test_widening_is_exact_for_every_value(tmp_path):
    bits = np.arange(1 << 16, dtype=np.uint16)
    tensors = [(b"a", bits.shape, BF16, bits.tobytes()), (b"b", bits.shape, F16, bits.tobytes())]
    path = raw.write(tmp_path / "model.gguf", raw.gguf([], tensors))
    gguf.repair(path, in_place=True)
    brain, half = np.frombuffer(path.read_bytes()[-8 << 16 :], np.uint32).reshape(2, -1)
    np.testing.assert_array_equal(brain, bits.astype(np.uint32) << 16)
    np.testing.assert_array_equal(half.view(np.float32), struct.unpack("<65536e", bits))
    np.testing.assert_array_equal(half >> 31, bits >> 15)


@pytest.mark.usefixtures("either_staging")
def test_memory_does_not_grow_with_the_tensors(tmp_path):
    size = 40 << 20
    entries = raw.entry(b"a", (size // 4, 1), F32, 0) + raw.entry(b"b", (size // 4,), BF16, size)
    path = raw.write(tmp_path / "model.gguf", raw.start(2, 0) + entries)
    os.truncate(path, 2 * size)
    steps = []
    tracemalloc.start()
    gguf.repair(path, in_place=True, progress=lambda *step: steps.append(step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 3
    assert steps == sorted(steps) and steps[-1] == (2 * size, 2 * size)


def test_a_dry_run_writes_nothing(faulty, tmp_path):
    before = contents(tmp_path)
    for target in ({}, {"in_place": True}, {"output": tmp_path / "out.gguf"}):
        assert rules(gguf.repair(faulty, dry_run=True, **target).repaired) == ["16-bit-vector"]
    assert contents(tmp_path) == before


def test_the_target_must_be_clear(faulty, tmp_path):
    for target in ({}, {"in_place": True, "output": tmp_path / "out.gguf"}):
        with pytest.raises(ValueError, match="either"):
            gguf.repair(faulty, **target)
    for output in (faulty, tmp_path):
        with pytest.raises(ValueError, match="is the input"):
            gguf.repair(faulty, output, force=True)
    with pytest.raises(FileNotFoundError, match="absent"):
        gguf.repair(faulty, tmp_path / "absent" / "out.gguf")


def test_an_existing_output_needs_force(faulty, tmp_path):
    output = raw.write(tmp_path / "out.gguf", b"precious")
    with pytest.raises(FileExistsError, match="--force"):
        gguf.repair(faulty, output)
    assert output.read_bytes() == b"precious"
    gguf.repair(faulty, output, force=True)
    assert gguf.check(output) == []


def test_an_output_that_appears_meanwhile_is_kept(faulty, tmp_path):
    output = tmp_path / "out.gguf"
    with pytest.raises(FileExistsError):
        gguf.repair(faulty, output, progress=lambda *_: output.write_bytes(b"precious"))
    assert output.read_bytes() == b"precious"


@pytest.mark.parametrize("name", ["out.gguf", "out", "out-00002-of-00002.gguf"])
def test_a_set_gives_a_set(name, tmp_path):
    faulty_model("conv").write(tmp_path / "in.gguf", shards=2)
    written = gguf.repair(tmp_path / "in-00002-of-00002.gguf", tmp_path / name).written
    assert [path.name for path in written] == [f"out-0000{i}-of-00002.gguf" for i in (1, 2)]


@posix
def test_in_place_keeps_links_and_permissions(faulty, tmp_path):
    faulty.chmod(0o640)
    link = tmp_path / "link.gguf"
    link.symlink_to(faulty)
    gguf.repair(link, in_place=True)
    assert link.is_symlink() and gguf.check(faulty) == []
    assert faulty.stat().st_mode & 0o777 == 0o640
    assert gguf.repair(link, in_place=True).written == ()


@posix
@pytest.mark.parametrize(
    "place",
    [
        f"hub/models--qwen--next/blobs/{'a1' * 32}",
        "hub/models--qwen--next/snapshots/main/model.gguf",
        f"ollama/blobs/sha256-{'b2' * 32}",
    ],
)
def test_caches_are_never_changed(place, faulty, tmp_path):
    blob, link = tmp_path / place, tmp_path / "link.gguf"
    blob.parent.mkdir(parents=True)
    shutil.copy(faulty, blob)
    link.symlink_to(blob)
    for path in (blob, link):
        with pytest.raises(ValueError, match="content-addressed"):
            gguf.repair(path, in_place=True)
    with pytest.raises(ValueError, match="content-addressed"):
        gguf.repair(faulty, blob, force=True)
    gguf.repair(link, tmp_path / "out.gguf")
    assert blob.read_bytes() == faulty.read_bytes()


def test_space_is_checked_first(faulty, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=faulty.stat().st_size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for target in ({"in_place": True}, {"output": tmp_path / "out.gguf"}):
        with pytest.raises(OSError, match="is needed in") as error:
            gguf.repair(faulty, progress=lambda *_: pytest.fail("began to write"), **target)
        assert error.value.errno == errno.ENOSPC


def interrupt_at(share):
    def progress(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    return progress


def test_both_parts_of_ssm_in_keep_its_scale(tmp_path):
    draft = Draft.random(types="Q8_0").with_ssm_in()
    draft.tensors["blk.0.ssm_in.scale"] = Stored(F32, np.float32([0.25]).view(np.uint8))
    paths = draft.write(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    gguf.repair(*paths)
    logits = []
    for path in paths:
        with qn.Model(path, "cpu", n_threads=1) as model:
            logits.append(model.session().eval([1, 2, 3]))
    assert "old-ssm-in" not in rules(gguf.check(paths[1]))
    np.testing.assert_array_equal(*logits)


@pytest.mark.usefixtures("either_staging")
def test_ctrl_c_leaves_no_part_of_a_set(tmp_path):
    path = faulty_model("ssm_in").write(tmp_path / "in.gguf", shards=3)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        gguf.repair(path, tmp_path / "out.gguf", progress=interrupt_at(0.9))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("case", ["ssm_in", "ollama", "absent prediction"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_an_interrupted_set_is_finished_by_running_again(case, share, tmp_path):
    folders = [tmp_path / "once", tmp_path / "twice"]
    for folder in folders:
        folder.mkdir()
    once, twice = (faulty_model(case).write(folder / "m.gguf", shards=4) for folder in folders)
    gguf.repair(once, in_place=True, drop_extras=True)
    with pytest.raises(KeyboardInterrupt):
        gguf.repair(twice, in_place=True, drop_extras=True, progress=interrupt_at(share))
    assert {finding.repairable for finding in gguf.check(twice)} == {True}
    gguf.repair(twice, in_place=True, drop_extras=True)
    assert contents(folders[1]) == contents(folders[0])


_KILL = "progress = lambda done, total: done > total / 2 and os.kill(os.getpid(), 9)"
_FILL = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)); progress = None"


@posix
@pytest.mark.parametrize("target", ["in_place=True", "'out.gguf', force=True"])
@pytest.mark.parametrize("accident", [_KILL, _FILL], ids=["kill", "full disk"])
def test_an_accident_loses_nothing(accident, target, faulty, tmp_path):
    raw.write(tmp_path / "out.gguf", b"precious")
    before = contents(tmp_path)
    script = (
        "import os, resource, sys; from qwen3next_ggml import gguf; os.chdir(sys.argv[1]); "
        f"{accident}; gguf.repair('faulty.gguf', {target}, progress=progress)"
    )
    child = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    after = contents(tmp_path)
    if accident == _KILL:
        assert child.returncode == -signal.SIGKILL
        after = {name: raw for name, raw in after.items() if not name.endswith(".partial")}
    else:
        assert "The input is intact" in child.stderr
    assert after == before


def test_an_input_that_shrinks_is_noticed(faulty, tmp_path):
    with pytest.raises(qn.ModelFileError, match="truncated while"):
        gguf.repair(faulty, tmp_path / "out.gguf", progress=lambda *_: os.truncate(faulty, 100))
    assert list(contents(tmp_path)) == [faulty.name]
