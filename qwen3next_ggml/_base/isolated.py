"""An object that lives in a process of its own.

llama.cpp aborts on some inputs, and only the end of a process returns all of its memory.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

from ..errors import Error

# Unlike multiprocessing, this does not import the caller's main module again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # the current folder may shadow a module
    "import pickle; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import _serve; _serve()"
)


class CrashError(Error):
    """A child process died."""

    status = 0  # as `subprocess` gives it


def crash(name: str, status: int, log: bytes) -> CrashError:
    """The error for a process that ended with `status`, quoting the end of its log."""
    cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    lines = log.decode(errors="replace").strip().splitlines()
    # ggml follows a failed assertion with a long backtrace.
    causes = [line for line in lines if "ASSERT" in line or "error" in line.lower()]
    error = CrashError("\n".join([f"{name} {cause}", *(causes or lines)[-4:]]))
    error.status = status
    return error


class Isolated:
    """`factory(*args)` in a child process. Arguments, results and exceptions travel by pickle."""

    def __init__(self, factory: Callable[..., object], *args: object, name: str = "llama.cpp"):
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = _start(self._log)
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        try:
            _send(self._requests, sys.path)
            self._exchange((factory, args))
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: object) -> Any:
        """Call one of the object's methods."""
        return self._exchange((method, args))

    def close(self) -> None:
        """End the process, and return once its memory is free."""
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def __enter__(self) -> "Isolated":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: object) -> Any:
        try:
            _send(self._requests, request)
            while isinstance(reply := pickle.load(self._replies), logging.LogRecord):
                logging.getLogger(reply.name).handle(reply)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            raise crash(self._name, status, self._log.read()) from None
        result, error = reply
        if error:
            raise error
        return result


def _start(log: IO[bytes]) -> "subprocess.Popen[bytes]":
    """A terminal sends Ctrl-C to children too, but it is for the parent to decide what it means."""
    command, pipe = [sys.executable, "-c", _BOOTSTRAP], subprocess.PIPE
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, creationflags=flags)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # which the child inherits
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code may print

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            record.msg, record.args, record.exc_info = record.getMessage(), None, None
            _send(replies, record)

    logging.getLogger().addHandler(Forward())
    served = None
    with contextlib.suppress(EOFError):
        while True:
            target, args = pickle.load(sys.stdin.buffer)
            try:
                if callable(target):
                    served, result = target(*args), None
                else:
                    result = getattr(served, target)(*args)
            except Exception as error:
                _send(replies, (None, error))
            else:
                _send(replies, (result, None))
