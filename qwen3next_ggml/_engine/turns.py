"""Who uses a model's context next. There is no thread for it: whoever waits runs the next step.

Ctrl-C can land between any two lines. So each cleanup can be repeated, and is: once on the way out,
and again if anything was raised.
"""

import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..errors import Error

if TYPE_CHECKING:
    from .requests import Request

_T = TypeVar("_T")


class Caller:
    """The owner of some requests. They advance only while it is present, waiting for them."""

    def __init__(self) -> None:
        # Asked between steps that bring it no news.
        self.looks_up: Callable[[], bool] = lambda: False
        self.is_present = False
        self.news: collections.deque[Request] = collections.deque()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._present: dict[Caller, int] = {}  # with their threads
        self._urgent: set[int] = set()  # threads that go before the next step
        self._is_contended = False
        _all.add(self)

    def is_mine(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    @property
    def is_wanted(self) -> bool:
        """Whether another thread waits for the one whose turn it is."""
        return self._is_contended or bool(self._urgent)

    def attend(self, caller: Caller, until: Callable[[], bool], step: Callable[[], bool]) -> None:
        """Runs `step`, or waits for others' steps. It returns whether it changed anything."""
        if self.is_mine():
            raise Error("A signal handler or a finalizer cannot run the model within its step.")
        try:
            self._present[caller], caller.is_present = threading.get_ident(), True
            while not until():
                if not self._try(step):
                    caller.bell.get()
                while not caller.bell.empty():
                    caller.bell.get()
            self._leave(caller)
        except BaseException:
            self._release()
            self._leave(caller)
            raise

    def alone(self, work: Callable[[], _T]) -> _T:
        """Runs `work` between two steps."""
        try:
            self._acquire()
            result = work()
            self._release()
        except BaseException:
            self._release()
            raise
        return result

    def _try(self, step: Callable[[], bool]) -> bool:
        self._is_contended = True
        if self._urgent or not self._lock.acquire(blocking=False):
            return False
        self._is_contended = False
        has_changed = step()
        self._lock.release()
        if (has_changed or self._is_contended) and len(self._present) > 1:
            self._ring()
        return has_changed

    def _leave(self, caller: Caller) -> None:
        """Others may have been waiting for it. A step under way will tell them."""
        caller.is_present = False
        self._present.pop(caller, None)
        if self._present:
            self._is_contended = True
            if self._lock.acquire(blocking=False):
                self._release()

    def _acquire(self) -> None:
        self._urgent.add(threading.get_ident())
        self._lock.acquire()

    def _release(self) -> None:
        self._urgent.discard(threading.get_ident())
        with contextlib.suppress(RuntimeError):  # if this thread does not hold it
            self._lock.release()
        self._ring()

    def _ring(self) -> None:
        for caller in list(self._present):
            caller.bell.put(None)

    def _forget_other_threads(self) -> None:
        for caller, thread in list(self._present.items()):
            if thread != threading.get_ident():
                caller.is_present = False
                del self._present[caller]
        self._lock, self._urgent = threading.RLock(), set()


_all: weakref.WeakSet[Turns] = weakref.WeakSet()
_forking = threading.local()


def _pause_steps() -> None:
    _forking.paused = list(_all)
    for turns in sorted(_forking.paused, key=id):
        turns._acquire()


def _resume_in_parent() -> None:
    while _forking.paused:
        _forking.paused.pop()._release()


def _resume_in_child() -> None:
    while _forking.paused:
        _forking.paused.pop()._forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_steps, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
