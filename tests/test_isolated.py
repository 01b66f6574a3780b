import logging
import os
import signal
import subprocess
import sys

import pytest

from qwen3next_ggml._base.isolated import CrashError, Isolated


class Tenant:
    def __init__(self, offset):
        self.offset = offset

    def add(self, value):
        print("noise on stdout")
        logging.getLogger("tenant").warning("adding %s", value)
        return self.offset + value, os.getpid()

    def die(self):
        os.write(2, b"ASSERT(x) failed\n" + b"frame\n" * 50)
        os._exit(7)


def test_results_logs_errors_and_crashes_come_back(caplog):
    with Isolated(Tenant, 1, name="the tenant") as tenant:
        total, process = tenant.call("add", 2)
        assert (total, caplog.messages) == (3, ["adding 2"])
        assert process != os.getpid()
        with pytest.raises(TypeError):
            tenant.call("add", "text")
        with pytest.raises(
            CrashError, match=r"the tenant exited with status 7\nASSERT\(x\) failed"
        ):
            tenant.call("die")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_does_not_reach_a_child_even_as_it_starts(monkeypatch):
    start = subprocess.Popen

    def interrupted(*arguments, **options):
        (child := start(*arguments, **options)).send_signal(signal.SIGINT)
        return child

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with Isolated(Tenant, 1) as tenant:
        assert tenant.call("add", 2)[0] == 3
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
