import re
import subprocess
import sys

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._native.library import HEADERS, find_library
from qwen3next_ggml.cli import main


def install(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    for header in HEADERS:
        (folder / header).touch()
    (folder / name).touch()
    return folder / name


@pytest.mark.parametrize(
    ("platform", "name"),
    [("linux", "libqwen3next.so"), ("darwin", "libqwen3next.dylib"), ("win32", "qwen3next.dll")],
)
def test_each_systems_name(monkeypatch, tmp_path, platform, name):
    monkeypatch.setenv("QWEN3NEXT_LIBRARY_DIR", str(tmp_path))
    with pytest.raises(qn.Error, match="pip install"):
        find_library()
    library = install(tmp_path, name)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        found = find_library()
    assert found == library


def test_a_checkout_finds_the_installed_library(monkeypatch, tmp_path):
    library = install(tmp_path / "site/qwen3next_ggml/lib", find_library().name)
    (tmp_path / "site/qwen3next_ggml-1.dist-info").mkdir()
    monkeypatch.delenv("QWEN3NEXT_LIBRARY_DIR", raising=False)
    source = tmp_path / "checkout/_native/library.py"
    monkeypatch.setattr("qwen3next_ggml._native.library.__file__", str(source))
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert find_library() == library


def test_importing_and_help_load_nothing_heavy():
    script = """
import contextlib, sys
from qwen3next_ggml.cli import main
for command in ([], ["generate"], ["chat"], ["devices"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
heavy = {"cffi", "numpy", "rich", "jinja2", "llama_cpp"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_llama_cpp_shares_our_copy_of_its_libraries_and_stays_quiet(light_path):
    script = """
import os, sys, qwen3next_ggml as qn
qn.devices()
assert "llama_cpp" not in sys.modules
import llama_cpp
mapped = {line.split()[-1] for line in open("/proc/self/maps") if "libggml" in line}
assert len({os.path.dirname(path) for path in mapped}) == 1, mapped
qn.Model(sys.argv[1], "cpu")
"""
    result = subprocess.run([sys.executable, "-c", script, light_path], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_every_public_name_resolves():
    assert all(getattr(qn, name).__name__ == name for name in qn.__all__)


def test_the_version(capsys):
    assert re.match(r"\d+\.\d+\.\d+", qn.__version__)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"qwen3next-ggml {qn.__version__}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_forked_child_and_its_parent_both_go_on(light_path):
    script = """
import os, signal, sys, qwen3next_ggml as qn
model = qn.Model(sys.argv[1], "cpu", n_threads=2, n_ctx=64)
run = lambda: model.generate("abc", max_tokens=2, temperature=0).tokens
expected = run()
if not os.fork():
    signal.alarm(60)
    os._exit(run() != expected)
assert os.wait()[1] == 0 and run() == expected
"""
    subprocess.run([sys.executable, "-c", script, light_path], check=True)
