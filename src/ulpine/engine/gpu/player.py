"""Running one plan, again and again."""

from __future__ import annotations

import mmap
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import wait
from typing import TypeAlias

import numpy as np

from ulpine.engine.device_array import fetched
from ulpine.engine.gpu import native
from ulpine.engine.gpu.device import Device, blaming
from ulpine.engine.gpu.memory import WORKING, Allocations, Pool, upload
from ulpine.engine.gpu.native import Copy, Handle
from ulpine.engine.gpu.shelf import Shelf, move_of
from ulpine.engine.plan import ALIGNMENT, FAULTS, SIZES, Dispatch, Plan, Transfer, corner, fill, naming
from ulpine.errors import BackendError
from ulpine.numerics.formats import Array, DType
from ulpine.ops.record import Value

# wgpu 0.33 never frees unsubmitted commands, nor their kernels. So a plan that runs only a few times leaves none.
_RUNS_BEFORE_RECORDING_AHEAD = 4
_SHARED_COPY = 1 << 20  # bytes for each thread, where a large tensor is copied by several
_COPIERS = 8
# Each timed dispatch is a pass, which takes two command buffers. Metal loses the device at 4,096 unsubmitted ones.
_CLOCKED = 512
_Route: TypeAlias = tuple[frozenset[str], frozenset[str]]  # the inputs and the outputs that never leave the device


def _touched(shape: Sequence[int], dtype: DType) -> Array:
    """An array for a result. The system hands over its pages now, while the GPU works, and not during the copy."""
    result = np.empty(shape, dtype)
    result.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0
    return result


class Player:
    def __init__(self, device: Device, plan: Plan, checked: bool, pool: Pool | None = None) -> None:
        self.device, self.plan = device, plan
        self._pipelines = [device.pipeline(dispatch, checked) for dispatch in plan.dispatches]
        constants = [buffer for buffer in plan.buffers if buffer.contents is not None]
        self._working = (pool or Pool(device)).take([buffer for buffer in plan.buffers if buffer.contents is None])
        working_bytes = sum(working.nbytes for working in self._working.values())
        self._residents = dict(zip(constants, upload(device, constants, working_bytes), strict=True))
        self.ranges: dict[int, tuple[Handle, int, int]] = {}
        for number, buffer in enumerate(plan.buffers):
            if resident := self._residents.get(buffer):
                self.ranges[number] = resident.buffer, resident.offset, buffer.nbytes
            else:
                self.ranges[number] = self._working[buffer].buffer, 0, buffer.nbytes
        self.subject = f"the run from {naming(plan.dispatches[0].nodes)} on failed"
        self.rest()
        with device.using(self.subject):
            self.ranges[FAULTS] = device.buffer(4, WORKING), 0, 4
            self._groups = self._bind()
        self.steps = []
        for dispatch, pipeline, group in zip(plan.dispatches, self._pipelines, self._groups, strict=True):
            with blaming(f"{naming(dispatch.nodes)}: kernel {dispatch.kernel} failed to compile"):
                self.steps.append(native.step(pipeline.result(), group, dispatch.workgroups))

    def rest(self) -> None:
        """Gives up the staging buffers until the next run."""
        self._owned = Allocations(self.device)
        self._recorded: Handle = None
        self._idle, self._runs = False, 0
        self._shelf = Shelf(self.device, ())

    def _reset(self, route: _Route) -> None:
        """Makes what a run needs in a known state: before the first, after one that was cut short, for a new route."""
        self.rest()
        self._route, (on_device, keep) = route, route
        self._shelf = Shelf(self.device, [transfer for transfer in self.plan.outputs if transfer.name in keep])
        self._sent = [transfer for transfer in self.plan.inputs if transfer.name not in on_device]
        self._received = [transfer for transfer in self.plan.outputs if transfer.name not in keep]
        # Staging buffers are kept. Those for inputs are mapped between runs, and those for outputs only to be read.
        self._uploads = [self._staging(transfer, upwards=True) for transfer in self._sent]
        self._downloads = [self._staging(transfer, upwards=False) for transfer in self._received]
        if self.plan.faults:
            self.device.handle.queue.write_buffer(self.ranges[FAULTS][0], 0, bytes(4))
            self._downloads.append((self.ranges[FAULTS][0], self.device.buffer(4, "MAP_READ|COPY_DST"), 4))

    def home(self, transfer: Transfer) -> Handle:
        return self.ranges[transfer.buffer][0]

    def _staging(self, transfer: Transfer, upwards: bool) -> Copy:
        buffer, nbytes = self.home(transfer), transfer.nbytes
        with blaming(f"tensor {transfer.name}: {nbytes:,} bytes could not be allocated"):
            if upwards:
                return self._owned.buffer(nbytes, "MAP_WRITE|COPY_SRC", mapped=True), buffer, nbytes
            return buffer, self._owned.buffer(nbytes, "MAP_READ|COPY_DST"), nbytes

    def _bind(self) -> list[Handle]:
        def padded(dispatch: Dispatch) -> tuple[int, ...]:
            return dispatch.sizes + (0,) * (-len(dispatch.sizes) % (ALIGNMENT // 4))

        words = np.array([word for dispatch in self.plan.dispatches for word in padded(dispatch)] or [0], np.uint32)
        sizes = self.device.handle.create_buffer_with_data(data=words, usage="UNIFORM")
        groups, offset = [], 0
        for dispatch in self.plan.dispatches:
            self.ranges[SIZES] = sizes, offset, 4 * len(padded(dispatch))
            offset += self.ranges[SIZES][2]
            ranges = [self.ranges[binding.buffer] for binding in dispatch.bindings]
            with blaming(naming(dispatch.nodes)):
                groups.append(native.bind_group(self.device.handle, self.device.layout(dispatch.bindings)[0], ranges))
        return groups

    def run(self, values: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Value]:
        """The outputs named in `keep` stay on the device."""
        handle = self.device.handle
        with self.device.using(self.subject):
            self._stage(values, keep)
            native.submit(handle, self._recorded or self._record())
            kept = self._shelf.keep(self.home, values)
            # Commands cannot be replayed, so those of the next run are recorded while the GPU works on this one.
            self._runs += 1
            self._recorded = self._record() if self._runs >= _RUNS_BEFORE_RECORDING_AHEAD else None
            return self._collect(values) | kept

    def _record(self) -> Handle:
        return native.record(self.device.handle, self.steps, self._uploads, self._downloads)

    def begin(self, values: Mapping[str, Value], keep: Collection[str] = ()) -> None:
        """With `end`, brackets a run whose steps the caller submits itself."""
        self._stage(values, keep)
        native.submit(self.device.handle, native.record(self.device.handle, before=self._uploads))

    def end(self, values: Mapping[str, Value]) -> dict[str, Value]:
        native.submit(self.device.handle, native.record(self.device.handle, after=self._downloads))
        return self._shelf.keep(self.home, values) | self._collect(values)

    def _stage(self, values: Mapping[str, Value], keep: Collection[str]) -> None:
        """Fills the staging buffers, and copies the inputs that are on the device already to their places."""
        moves = {
            t.name: move for t in self.plan.inputs if (move := move_of(values[t.name], self.device, t, self.home(t)))
        }
        route = frozenset(moves), frozenset(keep)
        if not self._idle or route != self._route:
            self._reset(route)
        self._idle = False
        for transfer, (staging, _, _) in zip(self._sent, self._uploads, strict=True):
            value, subject = fetched(values[transfer.name]), f"tensor {transfer.name}"
            if value.shape == transfer.shape:
                self._copy(native.mapped(staging), value, transfer.stored, subject)
            else:
                fill(native.mapped(staging), value, transfer.stored, subject, transfer.shape)
            native.unmap(staging)
        if moves:
            native.submit(self.device.handle, native.record(self.device.handle, before=list(moves.values())))

    def _copy(self, sink: Array, value: Array, stored: DType, subject: str) -> None:
        """`fill`, on several threads if the array is large."""
        threads = min(value.nbytes // _SHARED_COPY, _COPIERS)
        if threads < 2:
            fill(sink, value, stored, subject)
            return
        flat, share = value.reshape(-1), -(-value.size // threads)
        own, *others = ((sink[at * stored.itemsize :], flat[at : at + share]) for at in range(0, flat.size, share))
        copies = [self.device.workers.submit(fill, *part, stored, subject) for part in others]
        try:
            fill(*own, stored, subject)
        finally:
            wait(copies)  # none may outlast the mapping
        for done in copies:
            done.result()

    def _collect(self, values: Mapping[str, Value]) -> dict[str, Value]:
        readable = [staging for _, staging, _ in self._downloads]
        results = {transfer.name: _touched(transfer.true_shape(values), transfer.dtype) for transfer in self._received}
        native.map_all(self.device.handle, [staging for staging, _, _ in self._uploads], readable)
        for transfer, staging in zip(self._received, readable, strict=False):
            result = results[transfer.name]
            elements = corner(native.mapped(staging), transfer.stored, transfer.shape, result.shape)
            if transfer.dtype == transfer.stored and elements.flags.c_contiguous:
                self._copy(result.reshape(-1).view(np.uint8), elements, transfer.dtype, f"tensor {transfer.name}")
            else:
                np.copyto(result, elements, casting="unsafe")
        fault = int(native.mapped(readable[-1]).view(np.uint32)[0]) if self.plan.faults else 0
        for staging in readable:
            native.unmap(staging)
        if fault:
            raise BackendError(self.plan.faults[fault - 1])
        self._idle = True
        return results

    def time(self, values: Mapping[str, Array]) -> tuple[dict[str, Array], list[float]]:
        """A run's results, and the seconds that the GPU spent on each dispatch."""
        if "timestamp-query" not in self.device.features:
            raise BackendError(f"{self.device.info.name} has no timestamp queries, so kernels cannot be timed")
        handle, ticks = self.device.handle, []
        with self.device.using(self.subject):
            self.begin(values)
            for start in range(0, len(self.steps), _CLOCKED):
                steps = self.steps[start : start + _CLOCKED]
                clock = handle.create_query_set(type="timestamp", count=2 * len(steps))
                stamps = self.device.buffer(16 * len(steps), "QUERY_RESOLVE|COPY_SRC")
                native.submit(handle, native.record(handle, steps, clock=clock))
                native.map_all(handle)
                encoder = handle.create_command_encoder()
                encoder.resolve_query_set(clock, 0, 2 * len(steps), stamps, 0)
                handle.queue.submit([encoder.finish()])
                ticks += np.diff(np.frombuffer(handle.queue.read_buffer(stamps), np.int64))[::2].tolist()
            return self.end(values), [count * native.seconds_per_tick(handle) for count in ticks]
