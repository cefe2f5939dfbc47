"""Running a plan one dispatch at a time, to catch a kernel that leaves part of its output unwritten."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from ulpine.engine.gpu import native
from ulpine.engine.gpu.device import blaming
from ulpine.engine.gpu.player import Player
from ulpine.engine.plan import Binding, naming
from ulpine.errors import BackendError
from ulpine.ops.record import Value

_POISONS = (0xA5, 0x5A)  # a true result may equal one of these in every byte, but not both


def run_validated(player: Player, values: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Value]:
    complaint = ""
    with player.device.using(player.subject):
        player.begin(values, keep)
        for dispatch, step in zip(player.plan.dispatches, player.steps, strict=True):
            with blaming(f"{naming(dispatch.nodes)}: kernel {dispatch.kernel} failed"):
                missed = _unwritten(player, step, [binding for binding in dispatch.bindings if binding.fills])
            if missed:
                complaint = f"{naming(dispatch.nodes)}: kernel {dispatch.kernel} left {missed} elements unwritten"
                break
        results = player.end(values)
    if complaint:
        raise BackendError(complaint)
    return results


def _unwritten(player: Player, step: native.Step, outputs: list[Binding]) -> int:
    handle = player.device.handle
    suspects = [np.ones(binding.fills, bool) for binding in outputs]
    for poison in _POISONS:
        ranges = [player.ranges[binding.buffer] for binding in outputs]
        for buffer, _, nbytes in ranges:
            handle.queue.write_buffer(buffer, 0, np.full(nbytes, poison, np.uint8))
        native.submit(handle, native.record(handle, [step]))
        for binding, (buffer, _, _), suspect in zip(outputs, ranges, suspects, strict=True):
            written = np.frombuffer(handle.queue.read_buffer(buffer), f"u{binding.itemsize}")[: binding.fills]
            suspect &= written == int.from_bytes([poison] * binding.itemsize)
        if not any(suspect.any() for suspect in suspects):
            return 0
    return sum(int(suspect.sum()) for suspect in suspects)
