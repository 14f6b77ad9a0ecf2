"""Defines the pool of a session's slots, each of which is lent to one thread at a time."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import TypeVar

from irc.diagnostics import IrcError, error
from irc.program.program import Program
from irc.program.steps import RegionKind
from irc.runtime.device import OUT_OF_MEMORY, Buffer, Device, out_of_memory
from irc.runtime.slot import Slot
from irc.runtime.state import StateSlot

SlotT = TypeVar("SlotT", bound=Slot)

# The pools that a forked child has closed. Dropping one would unmap addresses which the child may
# have reused, since `rknpu` leaves its buffers out of a child.
_INHERITED: list[object] = []


class SlotPool:
    """A pool of slots, which are the sets of buffers that runs execute on.

    It starts with one slot. When runs overlap, it grows to as many as the devices can keep busy.

    A feed leases one slot for its whole lifetime. Leases go to the devices in turn.
    """

    def __init__(self, program: Program, devices: Sequence[Device], owner: ExitStack) -> None:
        self._program, self._owner = program, owner
        self._process = os.getpid()
        # This holds the device of each slot that has not been created yet.
        self._devices_to_add = deque(list(devices) * devices[0].depth)
        self._constants: dict[Device, dict[int, Buffer]] = {}
        self._free: deque[Slot] = deque()
        self._borrowers: dict[Slot, int] = {}
        self._changed = threading.Condition()
        self.closed = False
        self._devices = cycle(devices)
        self._leases: dict[int, StateSlot] = {}
        self._released: deque[int] = deque()
        if program.stepping:
            self.release(self.lease())
        else:
            self._grow()

    def lease(self) -> int:
        with self._locked():
            self.check_open()
            if self._released:
                return self._released.popleft()
            lease = len(self._leases)
            self._leases[lease] = self._make_slot(StateSlot, next(self._devices))
            return lease

    def release(self, lease: int) -> None:
        """Return a leased slot to the pool.

        This takes no lock, because the garbage collector may call it at any point.
        """
        self._released.append(lease)

    @contextmanager
    def using(self, lease: int) -> Iterator[StateSlot]:
        with self._locked():
            self.check_open()
            slot = self._leases[lease]
            self._borrowers[slot] = threading.get_ident()
        try:
            yield slot
        finally:
            with self._changed:
                del self._borrowers[slot]
                self._notify_and_clean_up()

    def fill(self) -> int:
        """Create as many of the pool's slots as memory allows, and return how many there are."""
        with self._locked():
            self.check_open()
            while self._devices_to_add:
                self._grow()
            return self._size

    @contextmanager
    def borrow(self) -> Iterator[Slot]:
        with self._locked():
            while not self._free or self.closed:
                self.check_open()
                if self._devices_to_add:
                    self._grow()
                elif set(self._borrowers.values()) == {threading.get_ident()}:
                    message = "this run would wait for ever for the one that it was started from"
                    raise error("nested-run", f"{message}; open another session for it")
                else:
                    self._changed.wait()
            slot = self._free.popleft()
            self._borrowers[slot] = threading.get_ident()
        try:
            yield slot
        finally:
            with self._changed:
                del self._borrowers[slot]
                self._free.append(slot)
                self._notify_and_clean_up()

    def _locked(self) -> threading.Condition:
        """Return the pool's lock.

        A forked child is refused first, because it may have inherited the lock in a held state.
        """
        self.check_open()
        return self._changed

    def check_open(self) -> None:
        if os.getpid() != self._process:
            message = (
                "this session belongs to the process that opened it, and cannot run in a forked "
                "child; open a new session there"
            )
            raise error("forked-session", message)
        if self.closed:
            raise error("session-closed", "this session is closed; open a new one")

    def close(self) -> None:
        """Release all resources as soon as the current runs have ended."""
        # A forked child shares the parent's handles, so closing them would free the parent's
        # buffers.
        if os.getpid() != self._process:
            _INHERITED.append(self)
            return
        with self._changed:
            self.closed = True
            self._notify_and_clean_up()
            # Do not wait if this thread is inside a run, as a signal handler or callback may be.
            # That would deadlock.
            if threading.get_ident() not in self._borrowers.values():
                self._changed.wait_for(lambda: not self._borrowers)

    @property
    def _size(self) -> int:
        return len(self._free) + len(self._borrowers.keys() - self._leases.values())

    def _notify_and_clean_up(self) -> None:
        self._changed.notify_all()
        if self.closed and not self._borrowers:
            self._free.clear()
            self._leases.clear()
            self._constants.clear()
            self._owner.close()

    def _grow(self) -> None:
        try:
            self._free.append(self._make_slot(Slot, self._devices_to_add.popleft()))
        except IrcError as refusal:
            if not self._size or refusal.diagnostics[0].rule != OUT_OF_MEMORY:
                raise
            self._devices_to_add.clear()  # A smaller pool is slower but still correct.

    def _make_slot(self, kind: type[SlotT], device: Device) -> SlotT:
        with ExitStack() as trial:
            try:
                constants = self._constants.get(device) or self._upload(device, trial)
                slot = kind(self._program, device, constants, trial.enter_context(ExitStack()))
            except MemoryError:
                size = sum(region.size for region in self._program.regions)
                raise out_of_memory(size, "for the program's buffers") from None
            self._owner.enter_context(trial.pop_all())
        self._constants[device] = constants
        return slot

    def _upload(self, device: Device, owner: ExitStack) -> dict[int, Buffer]:
        buffers = {}
        for index, region in enumerate(self._program.regions):
            if region.kind is RegionKind.CONSTANTS and region.on_device:
                buffer = buffers[index] = device.allocate(region.size, owner)
                buffer.for_cpu()[: len(self._program.constants)] = self._program.constants
                buffer.for_device()
        return buffers
