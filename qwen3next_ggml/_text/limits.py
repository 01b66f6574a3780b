"""Bounds on the time and memory that a chat template may take.

A template is a program from a downloaded file. Jinja's sandbox keeps it from the system, but one
operator or filter can still run for hours or allocate gigabytes in C, where Python cannot stop it.
So templates run in a child process, which is kept between calls and ended when it passes a limit.
Grammars are compiled there too, before the caller's process compiles them.
"""

import atexit
import contextlib
import faulthandler
import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from .._base.isolated import CrashError, Isolated

_POLL_SECONDS = 0.01


class LimitError(ValueError):
    def __init__(self, excess: str) -> None:
        super().__init__(excess)
        self.excess = excess

    def __str__(self) -> str:
        return (
            f"the chat template passed its limits: it {self.excess}. "
            "Give another with chat_template (--chat-template-file)."
        )


@dataclass(frozen=True)
class _Limits:
    cpu_seconds: float
    memory_bytes: int
    characters: int

    @classmethod
    def for_input(cls, size: int) -> "_Limits":
        """They grow with the characters given, so that no conversation is too long for them."""
        return cls(3 + 5e-6 * size, (400 << 20) + 32 * size, 4_000_000 + 8 * size)


def run(render: Callable[..., str], *args: object) -> str:
    """`render(*args)`, or a ValueError if it passes a limit."""
    limits = _Limits.for_input(len(repr(args)))
    try:
        call = pickle.dumps((render, args))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"a chat template takes plain data only: {error}") from None
    return _workers.setdefault(os.getpid(), _Worker()).run(call, limits)


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Isolated | None = None

    def run(self, call: bytes, limits: _Limits) -> str:
        with self._lock:
            if self._child is None or not self._child.running:
                self.close()
                self._child = Isolated(_Child, name="the chat template's process")
            watchdog = _Watchdog(psutil.Process(self._child.pid), limits)
            try:
                watchdog.start()
                return str(self._child.call("run", call, limits))
            except (ValueError, TypeError):
                raise
            except BaseException as error:
                self.close()  # after Ctrl-C it is still at work
                if watchdog.excess and isinstance(error, CrashError):
                    raise LimitError(watchdog.excess) from None
                raise
            finally:
                watchdog.done.set()
                if watchdog.excess:  # the answer may have come just before the kill
                    self.close()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class _Watchdog(threading.Thread):
    """Ends a process that passes its limits. It counts CPU time, which a busy machine keeps."""

    def __init__(self, process: psutil.Process, limits: _Limits) -> None:
        super().__init__(daemon=True)
        self._process = process
        self._limits = limits
        self.done = threading.Event()
        self.excess: str | None = None

    def run(self) -> None:
        began = None
        with contextlib.suppress(psutil.Error):
            while not self.excess and not self.done.wait(_POLL_SECONDS):
                # On Windows, a virtual environment's python.exe starts the real one as its child.
                helpers = self._process.children() if psutil.WINDOWS else []
                process = helpers[0] if helpers else self._process
                now = sum(process.cpu_times()[:2])
                began = now if began is None else began
                if now - began > self._limits.cpu_seconds:
                    self.excess = f"ran for over {self._limits.cpu_seconds:.0f} seconds"
                elif process.memory_info().rss > self._limits.memory_bytes:
                    self.excess = f"took over {self._limits.memory_bytes >> 20} MiB of memory"
                if self.excess:
                    process.kill()


class _Child:
    def run(self, call: bytes, limits: _Limits) -> str:
        try:
            render, args = pickle.loads(call)
        except (AttributeError, ImportError) as error:  # a class of the caller's main module
            raise TypeError(f"a chat template takes plain data only: {error}") from None
        # The watchdog dies with a parent that is killed; an endless loop must not outlive it.
        faulthandler.dump_traceback_later(20 * limits.cpu_seconds, exit=True)
        try:
            text: str = render(*args)
        except MemoryError:
            raise LimitError("ran out of memory") from None
        finally:
            faulthandler.cancel_dump_traceback_later()
        if len(text) > limits.characters:
            raise LimitError(f"wrote over {limits.characters:,} characters")
        return text


# By process: a fork must use neither its parent's child nor a lock that another thread held.
_workers: dict[int, _Worker] = {}


@atexit.register
def _close() -> None:
    if worker := _workers.get(os.getpid()):
        worker.close()
