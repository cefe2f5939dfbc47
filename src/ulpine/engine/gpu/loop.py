"""Running one graph many times for each wait on the GPU, with its state left there."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice

import numpy as np

from ulpine.engine.gpu import native
from ulpine.engine.gpu.device import Device, blaming
from ulpine.engine.gpu.native import Copy, Handle, Move
from ulpine.engine.gpu.player import Player
from ulpine.engine.plan import FAULTS, Transfer, fill
from ulpine.errors import BackendError
from ulpine.graph.loop import HostLoop
from ulpine.numerics.formats import Array

Feed = Mapping[str, Array]
_MOST_RUNS = 64  # for each wait
_STAGING_BYTES = 32 << 20  # for the feeds of those runs
_KEPT_ROUNDS = 4


class Loop:
    """See `backends.protocol.Loop`. The state is float32.

    `player_for` gives the player that does a whole run. Where it gives none, the state passes through `run`.
    """

    def __init__(
        self,
        device: Device,
        carried: Mapping[str, str],
        player_for: Callable[[Feed], Player | None],
        run: Callable[[Feed], Feed],
    ) -> None:
        self._device, self._carried, self._player_for = device, carried, player_for
        self._detour = HostLoop(run, carried)
        self._loaded: Feed = {}  # for its shapes
        self._buffers: dict[str, Handle] = {}
        self._rounds: dict[Hashable, _Round | None] = {}

    def load(self, state: Feed) -> None:
        self._loaded = dict(state)
        with self._device.using("the state could not be stored"):
            for name, value in state.items():
                if name not in self._buffers:
                    self._buffers[name] = self._device.buffer(value.nbytes, "COPY_SRC|COPY_DST")
                self._device.handle.queue.write_buffer(self._buffers[name], 0, np.ascontiguousarray(value))

    def state(self) -> dict[str, Array]:
        with self._device.using("the state could not be read"):
            read = {name: self._device.handle.queue.read_buffer(buffer) for name, buffer in self._buffers.items()}
        return {name: np.frombuffer(read[name], like.dtype).reshape(like.shape) for name, like in self._loaded.items()}

    def run(self, feeds: Iterable[Feed]) -> list[dict[str, Array]]:
        results: list[dict[str, Array]] = []
        for shapes, alike in groupby(feeds, lambda feed: tuple((name, v.shape) for name, v in feed.items())):
            for first in alike:
                round_ = self._round(shapes, first)
                if round_ is None:
                    self._detour.load(self.state())
                    results += self._detour.run([first, *alike])  # noqa: B031 (goes on where it stands)
                    self.load(self._detour.state())
                    continue
                del self._rounds[shapes]  # one that fails leaves its buffers in an unknown state
                results += round_.play(first, islice(alike, round_.size - 1))  # noqa: B031
                self._rounds[shapes] = round_
        return results

    def _round(self, shapes: Hashable, feed: Feed) -> _Round | None:
        if shapes not in self._rounds:
            self._rounds = dict(list(self._rounds.items())[1 - _KEPT_ROUNDS :])
            player = self._player_for({**feed, **self._loaded})
            self._rounds[shapes] = _Round(player, self._carried, self._buffers) if player else None
        return self._rounds[shapes]


def _nbytes(transfer: Transfer) -> int:
    return -(-math.prod(transfer.shape) * transfer.stored.itemsize // 8) * 8


def _offsets(transfers: Sequence[Transfer]) -> list[int]:
    """Where each lies when they are packed, and where they end."""
    return list(accumulate(map(_nbytes, transfers), initial=0))


@dataclass(frozen=True)
class _Slot:
    """What one run of a round has to itself."""

    upload: Handle
    before: Sequence[Copy | Move]
    after: Sequence[Copy | Move]


class _Round:
    """Runs of one plan that are submitted one after another, and waited for together."""

    def __init__(self, player: Player, carried: Mapping[str, str], state: Mapping[str, Handle]) -> None:
        self._player, self._home, plan = player, player.home, player.plan
        self._inputs = [transfer for transfer in plan.inputs if transfer.name not in state]
        self._outputs = [transfer for transfer in plan.outputs if transfer.name not in carried]
        if plan.faults:
            self._outputs.append(Transfer("", FAULTS, (), np.dtype(np.uint32), np.dtype(np.uint32)))
        self._input_offsets, self._output_offsets = _offsets(self._inputs), _offsets(self._outputs)
        self.size = max(min(_STAGING_BYTES // (self._input_offsets[-1] + self._output_offsets[-1]), _MOST_RUNS), 1)
        with blaming(player.subject):
            self._download = player.device.buffer(self.size * self._output_offsets[-1], "MAP_READ|COPY_DST")
        # A plan hands an input's buffer on to other tensors, outputs among them, so the state has buffers of its own.
        self._fetch = [(state[t.name], self._home(t), state[t.name].size) for t in plan.inputs if t.name in state]
        kept = ((transfer, state[carried[transfer.name]]) for transfer in plan.outputs if transfer.name in carried)
        self._keep = [(self._home(transfer), buffer, buffer.size) for transfer, buffer in kept]
        self._slots: list[_Slot] = []

    def _slot(self, number: int) -> _Slot:
        if number == len(self._slots):
            upload = self._player.device.buffer(self._input_offsets[-1], "MAP_WRITE|COPY_SRC", mapped=True)
            base = number * self._output_offsets[-1]
            inputs = zip(self._inputs, self._input_offsets, strict=False)
            outputs = zip(self._outputs, self._output_offsets, strict=False)
            ups = [(upload, self._home(t), _nbytes(t), at, 0) for t, at in inputs]
            downs = [
                (self._home(t), self._download, min(_nbytes(t), self._home(t).size), 0, base + at) for t, at in outputs
            ]
            self._slots.append(_Slot(upload, [*ups, *self._fetch], [*downs, *self._keep]))
        return self._slots[number]

    def play(self, first: Feed, others: Iterable[Feed]) -> list[dict[str, Array]]:
        device = self._player.device
        with device.using(self._player.subject):
            self._submit(0, first)
            count = 1
            for feed in others:  # made while the GPU works on those before
                self._submit(count, feed)
                count += 1
            native.map_all(device.handle, [slot.upload for slot in self._slots[:count]], [self._download])
            return self._collect(count)

    def _submit(self, number: int, feed: Feed) -> None:
        slot, handle = self._slot(number), self._player.device.handle
        sink = native.mapped(slot.upload)
        for transfer, offset in zip(self._inputs, self._input_offsets, strict=False):
            fill(sink[offset:], feed[transfer.name], transfer.stored, f"tensor {transfer.name}")
        native.unmap(slot.upload)
        native.submit(handle, native.record(handle, self._player.steps, slot.before, slot.after))

    def _collect(self, count: int) -> list[dict[str, Array]]:
        rows = native.mapped(self._download).reshape(self.size, -1)[:count].copy()
        native.unmap(self._download)
        columns = {}
        for transfer, offset in zip(self._outputs, self._output_offsets, strict=False):
            padded = rows[:, offset : offset + _nbytes(transfer)].view(transfer.stored)
            elements = padded[:, : math.prod(transfer.shape)]
            columns[transfer.name] = elements.astype(transfer.dtype).reshape(count, *transfer.shape)
        if fault := int(np.max(columns.pop("", 0))):
            self._player.device.handle.queue.write_buffer(self._player.ranges[FAULTS][0], 0, bytes(4))
            raise BackendError(self._player.plan.faults[fault - 1])
        return [{name: column[run, ...] for name, column in columns.items()} for run in range(count)]
