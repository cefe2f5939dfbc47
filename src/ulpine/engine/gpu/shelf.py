"""Outputs that stay on the device. A plan's own buffers are reused by its next run, so they are copied out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from weakref import finalize

import numpy as np

from ulpine.engine.device_array import DeviceArray
from ulpine.engine.gpu import native
from ulpine.engine.gpu.device import Device
from ulpine.engine.gpu.memory import Working
from ulpine.engine.gpu.native import Handle, Move
from ulpine.engine.plan import Transfer, corner
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

_SPARE = 2  # a loop that feeds its outputs back takes turns between two sets of buffers


@dataclass(eq=False)
class _Lease:
    """The buffers of one run's kept outputs. They are reused once all those arrays have been dropped."""

    device: Device
    buffers: list[Working]


@dataclass(eq=False, slots=True)
class _Place:
    lease: _Lease
    buffer: Handle
    offset: int
    transfer: Transfer
    shape: tuple[int, ...]

    def read(self) -> Array:
        device, t = self.lease.device, self.transfer
        with device.using(f"tensor {t.name} could not be read"):
            data = np.frombuffer(device.handle.queue.read_buffer(self.buffer, self.offset, t.nbytes), np.uint8)
        return corner(data, t.stored, t.shape, self.shape).astype(t.dtype, order="C")


def move_of(value: Value, device: Device, transfer: Transfer, home: Handle) -> Move | None:
    """The copy that makes `value` a plan's input, if it is on the device and laid out as that needs."""
    if not isinstance(value, DeviceArray) or not isinstance(place := value.place, _Place):
        return None
    is_alike = place.transfer.shape == transfer.shape and place.transfer.stored == transfer.stored
    return (place.buffer, home, transfer.nbytes, place.offset, 0) if is_alike and place.lease.device is device else None


class Shelf:
    """Keeps some outputs of each run side by side in few buffers, because each buffer costs time to make."""

    def __init__(self, device: Device, outputs: Sequence[Transfer]) -> None:
        self._device = device
        self._groups: list[list[Transfer]] = []
        room = 0
        for transfer in outputs:
            if transfer.nbytes > room:
                self._groups.append([])
                room = device.target.binding_bytes
            self._groups[-1].append(transfer)
            room -= transfer.nbytes
        self._spare: deque[list[Working]] = deque(maxlen=_SPARE)

    def keep(self, home: Callable[[Transfer], Handle], values: Mapping[str, Value]) -> dict[str, Value]:
        """Submits the copies, to follow the run that was given these `values`."""
        if not self._groups:
            return {}
        lease = _Lease(self._device, self._spare.pop() if self._spare else self._allocate())
        finalize(lease, self._spare.append, lease.buffers).atexit = False
        arrays, moves = {}, []
        for group, working in zip(self._groups, lease.buffers, strict=True):
            for transfer, offset in zip(group, accumulate((t.nbytes for t in group), initial=0), strict=False):
                place = _Place(lease, working.buffer, offset, transfer, transfer.true_shape(values))
                arrays[transfer.name] = DeviceArray(place.shape, transfer.dtype, place.read, place)
                moves.append((home(transfer), working.buffer, transfer.nbytes, 0, offset))
        native.submit(self._device.handle, native.record(self._device.handle, before=moves))
        return arrays

    def _allocate(self) -> list[Working]:
        return [Working(self._device, sum(transfer.nbytes for transfer in group)) for group in self._groups]
