"""A device's memory: weights, which all plans share, and working buffers, which the plans of one model share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet, WeakValueDictionary, finalize

from ulpine.engine.gpu import native
from ulpine.engine.gpu.device import Device, blaming, require_unforked
from ulpine.engine.gpu.native import Handle
from ulpine.engine.plan import ALIGNMENT, PADDING, Buffer, naming
from ulpine.errors import BackendError

WORKING = "STORAGE|COPY_SRC|COPY_DST"
# wgpu takes memory from the driver in blocks: first 128 MiB for the device and 64 MiB for staging, then 256 MiB.
# A buffer beyond that size gets exactly what it needs. So the first block is filled, and the other weights are joined.
_FIRST_BLOCK = 124 << 20  # less what wgpu and small buffers take
_STAGED = 24 << 20


class Allocations:
    """Buffers that are destroyed when this is dropped. Commands recorded and never submitted would keep them."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def buffer(self, nbytes: int, usage: str, mapped: bool = False) -> Handle:
        made = self._device.buffer(nbytes, usage, mapped)
        finalize(self, _destroy, made).atexit = False
        return made


def _destroy(buffer: Handle) -> None:
    with suppress(BackendError):  # a forked child leaves its parent's memory alone
        require_unforked()
        buffer.destroy()


class Working:
    """A buffer for tensors that live no longer than a run."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._owner = Allocations(device)
        self.buffer, self.nbytes = self._owner.buffer(nbytes, WORKING), nbytes


class Pool:
    """Working memory that plans share. They run one at a time, and leave nothing in it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: WeakSet[Working] = WeakSet()  # each lives as long as some plan holds it

    def take(self, needs: Sequence[Buffer]) -> dict[Buffer, Working]:
        """A buffer of its own for each need."""
        free, taken = set(self._buffers), {}
        is_growing = bool(free)  # then sizes are rounded up, to serve the next shapes as well
        for need in sorted(needs, key=lambda need: -need.nbytes):
            fitting = [working for working in free if working.nbytes >= need.nbytes]
            taken[need] = min(fitting, key=lambda working: working.nbytes) if fitting else self._add(need, is_growing)
            free.discard(taken[need])
        return taken

    def _add(self, need: Buffer, generously: bool) -> Working:
        rounded = min(1 << (need.nbytes - 1).bit_length(), self._device.target.binding_bytes // PADDING * PADDING)
        nbytes = max(rounded, need.nbytes) if generously else need.nbytes
        with blaming(f"{naming([need.node])}: {nbytes:,} bytes could not be allocated"):
            working = Working(self._device, nbytes)
        self._buffers.add(working)
        return working


@dataclass(eq=False)
class Resident:
    """A constant on the device, for as long as some plan holds this."""

    source: Buffer  # keeps the array alive, and with it the address by which it is found
    buffer: Handle = None
    offset: int = 0
    arena: Allocations | None = None  # shared with the other constants in its buffer


_RESIDENTS: WeakValueDictionary[Hashable, Resident] = WeakValueDictionary()


def upload(device: Device, constants: Sequence[Buffer], working_bytes: int) -> list[Resident]:
    """Puts the constants on the device. An array that is there already, for any plan, is shared."""
    residents = []
    fresh: dict[Hashable, Resident] = {}
    for constant in constants:
        value = constant.contents
        assert value is not None
        key = (device, value.ctypes.data, value.shape, value.strides, value.dtype, constant.stored)
        residents.append(_RESIDENTS.get(key) or fresh.setdefault(key, Resident(constant)))
    first_room = min(_FIRST_BLOCK - working_bytes, device.target.binding_bytes)
    for arena in _arenas(list(fresh.values()), first_room, device.target.binding_bytes):
        _allocate(device, arena)
    _write(device, list(fresh.values()))
    _RESIDENTS.update(fresh)
    return residents


def _arenas(residents: Sequence[Resident], first_room: int, room: int) -> list[list[Resident]]:
    """Puts the constants side by side in a few buffers, because each buffer costs time in every submission."""
    arenas: list[list[Resident]] = [[]]
    ends, rooms = [0], [first_room]
    for resident in residents:
        nbytes = resident.source.nbytes
        number = next((n for n, end in enumerate(ends) if end + nbytes <= rooms[n]), len(arenas))
        if number == len(arenas):
            arenas.append([])
            ends.append(0)
            rooms.append(room)
        arenas[number].append(resident)
        resident.offset = ends[number]
        ends[number] += -(-nbytes // ALIGNMENT) * ALIGNMENT
    return list(filter(None, arenas))


def _allocate(device: Device, arena: Sequence[Resident]) -> None:
    nbytes, owner = arena[-1].offset + arena[-1].source.nbytes, Allocations(device)
    with blaming(f"{naming([arena[0].source.node])}: {nbytes:,} bytes for weights could not be allocated"):
        buffer = owner.buffer(nbytes, "STORAGE|COPY_DST")
    for resident in arena:
        resident.buffer, resident.arena = buffer, owner


def _write(device: Device, residents: Sequence[Resident]) -> None:
    staged = 0
    for resident, data in zip(residents, device.workers.map(lambda r: r.source.data(), residents), strict=True):
        with blaming(f"{naming([resident.source.node])}: its weights could not be stored"):
            for start in range(0, data.size, _STAGED):
                piece = data[start : start + _STAGED]
                if staged + piece.size > _STAGED:
                    _flush(device)
                    staged = 0
                device.handle.queue.write_buffer(resident.buffer, resident.offset + start, piece)
                staged += piece.size


def _flush(device: Device) -> None:
    """Waits for all writes, which frees the memory in which they were staged."""
    with device.using("the weights could not be stored"):
        native.submit(device.handle, native.record(device.handle))
        native.map_all(device.handle)
