"""What is still open when the interpreter ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, os, sys, threading, time

atexit.register(lambda: print("usable:", model.session().eval([1]).size > 0, flush=True))

import qwen3next_ggml as qn

class Witness:
    def __del__(self, path=sys.argv[1].encode(), open=os.open, read=os.read, write=os.write):
        maps, text = open("/proc/self/maps", 0), b""
        while more := read(maps, 1 << 16):
            text += more
        write(1, b"mapped: %r" % (path in text))

sys.witness = Witness()
model = qn.Model(sys.argv[1], "cpu", n_threads=1)
# A daemon thread's frames are never freed.
held = (model, model.session())
threading.Thread(target=lambda *_: time.sleep(60), args=held, daemon=True).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_models_are_closed_after_the_programs_own_exit_handlers(light_path):
    command = [sys.executable, "-c", PROGRAM, light_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("usable: True\nmapped: False", "")
