"""The model's own graph in float64, on the tokens that the device took.

All steps advance together, so that each weight is unpacked once however many tokens there are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.judge.comparison import relative_error
from ulpine.numerics.formats import Array
from ulpine.ops import compute
from ulpine.ops.ggml.products import multiply
from ulpine.ops.record import Call
from ulpine.targets.ggml.dataflow import Dataflow, view_of


@dataclass(frozen=True)
class Float64Run:
    results: dict[int, Array]  # of the nodes that were asked for
    errors: list[float]  # of each node's traced result against this run's


@np.errstate(all="ignore")
def run_in_float64(flow: Dataflow, wanted: Collection[int], is_cancelled: Sequence[object]) -> Float64Run | None:
    """None if some node has no reference. It also ends once `is_cancelled` is no longer empty."""
    count, shared = len(flow.links), flow.recording.shared_weights
    waiting = [sum(bool(link and link.is_whole) for link in links) for links in flow.links]
    unread = Counter({writer: len(readers) for writer, readers in flow.readers.items()})
    results, errors = dict[int, Array](), [0.0] * count
    ready = [index for index in reversed(range(count)) if not waiting[index]]
    products: dict[Hashable, list[int]] = {}
    while (ready or products) and not is_cancelled:
        if ready and shared[ready[-1]] is not None:
            products.setdefault(shared[ready[-1]], []).append(ready.pop())
            continue
        batch = [ready.pop()] if ready else products.pop(shared[min(map(min, products.values()))])
        calls = [_call(flow, index, results) for index in batch]
        try:
            found = compute(calls[0]) if shared[batch[0]] is None else multiply(calls, in_threads=True, bounded=False)
        except NoReferenceError:
            return None
        for index, result in zip(batch, found, strict=True):
            results[index] = result.value
            errors[index] = relative_error(flow.recording.values[calls[batch.index(index)].node.label], result.value)
            writers = [link.writer for link in flow.links[index] if link and link.is_whole]
            unread.subtract(writers)
            for done in {done for done in (*writers, index) if not unread[done] and done not in wanted}:
                del results[done]
            for reader, _ in flow.readers.get(index, ()):
                waiting[reader] -= 1
                ready += [reader] * (not waiting[reader])
    return Float64Run(results, errors)


def _call(flow: Dataflow, index: int, results: dict[int, Array]) -> Call:
    """An operand that no one node wrote is the device's."""
    recording, node = flow.recording, flow.recording.nodes[index]
    traced = [recording.values[name] if name else None for name in node.inputs]
    operands = zip(recording.operations[index].sources, flow.links[index], traced, strict=True)
    values = [
        view_of(results[link.writer], recording.operations[link.writer].result, read)
        if read and link and link.is_whole
        else x
        for read, link, x in operands
    ]
    return Call(node, values, [None if x is None else x.dtype for x in traced])
