"""Wraps the system calls that the drivers make, so that tests can replace the kernel."""

import ctypes
import mmap
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# The vendor's driver also has a card node. Those are tried last, because opening one can take over
# a display.
_NODES = ("accel/accel*", "dri/renderD*", "dri/card*", "rknpu")


class Kernel:
    """A thin wrapper of system calls. Failures are raised as `OSError`."""

    def nodes(self) -> list[str]:
        return [str(path) for pattern in _NODES for path in sorted(Path("/dev").glob(pattern))]

    def chip(self) -> list[str]:
        """Return this machine's `compatible` strings from the device tree."""
        return Path("/proc/device-tree/compatible").read_text(errors="replace").split("\0")[:-1]

    def open(self, path: str) -> int:
        return os.open(path, os.O_RDWR | os.O_CLOEXEC)

    def ioctl(self, descriptor: int, request: int, argument: ctypes.Structure) -> None:
        # The import is local because Windows lacks fcntl, and the simulator must work there.
        import fcntl

        fcntl.ioctl(descriptor, request, memoryview(argument).cast("B"))

    def mmap(self, descriptor: int, size: int, offset: int) -> mmap.mmap:
        return mmap.mmap(descriptor, size, offset=offset)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)


SYSTEM = Kernel()

_SignalSet = ctypes.c_uint64 * 16
_libc = cache(lambda: ctypes.CDLL(None))


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block all signals in this thread for the duration of the `with` block.

    It calls libc directly, because `signal.pthread_sigmask` takes longer than a small NPU job.
    """
    libc, every, before = _libc(), _SignalSet(), _SignalSet()
    libc.sigfillset(every)
    libc.pthread_sigmask(signal.SIG_BLOCK, None, before)
    try:
        libc.pthread_sigmask(signal.SIG_BLOCK, every, None)
        yield
    finally:
        libc.pthread_sigmask(signal.SIG_SETMASK, before, None)
