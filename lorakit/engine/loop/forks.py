"""Keeps a forked process from waiting for threads that it does not have.

A child gets a copy of every lock, but only the thread that forked. What another thread was doing
stays half done there, with its locks held for ever. So an idle engine on the CPU works in the
child, and any other is refused.
"""

import ctypes
import os
import sys
import threading
import traceback
from dataclasses import dataclass

from lorakit.base.errors import LorakitError

_OMP_PAUSE_SOFT = 1
_CURE = (
    "Use it from threads instead, which share its batches. Or start the process with "
    'multiprocessing.get_context("spawn"), and make an engine there.'
)


@dataclass
class _Lineage:
    """The forks that led to this process."""

    forks: int = 0
    busy_forks: int = 0  # those that caught another thread inside lorakit
    next_is_busy: bool = False


_lineage = _Lineage()


class ForkGuard:
    """Tells whether something that was made with it can still be used in this process."""

    def __init__(self, holds_gpu: bool) -> None:
        self._holds_gpu = holds_gpu
        self._forks = _lineage.forks
        self._busy_forks = _lineage.busy_forks

    @property
    def is_unusable(self) -> bool:
        if _lineage.busy_forks > self._busy_forks:
            return True
        return self._holds_gpu and _lineage.forks > self._forks

    def check(self) -> None:
        if not self.is_unusable:
            return
        if self._holds_gpu:
            cause = "a GPU cannot be used after a fork"
        else:
            cause = "another thread was generating, loading, serving or watching at the fork"
        raise LorakitError(f"This engine cannot be used in a forked process: {cause}. {_CURE}")


def _before_fork() -> None:
    _stop_openmp_threads()
    _lineage.next_is_busy = _other_thread_is_inside_lorakit()


def _after_fork_in_child() -> None:
    _lineage.forks += 1
    if _lineage.next_is_busy:
        _lineage.busy_forks += 1


def _stop_openmp_threads() -> None:
    """The child would wait for this thread's OpenMP workers, even in an engine of its own.

    Both processes start new workers when they next need them.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)


def _other_thread_is_inside_lorakit() -> bool:
    """Reads their stacks, so that no lock or entry point of ours has to know about forks."""
    for thread_id, innermost in sys._current_frames().items():
        if thread_id == threading.get_ident():
            continue
        for frame, _ in traceback.walk_stack(innermost):
            if str(frame.f_globals.get("__name__")).startswith("lorakit."):
                return True
    return False


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
