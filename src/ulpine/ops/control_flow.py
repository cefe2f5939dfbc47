"""Operators that run graphs. Their results carry no allowance: the judge derives one from the nodes of the bodies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import parser

from ulpine.errors import NoReferenceError
from ulpine.limits import MOST_TRIPS
from ulpine.numerics.formats import Array
from ulpine.ops import record_of
from ulpine.ops.arguments import Typed, alike, axis_of, delivered
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, int64s


def _run(call: Call, body: Any, inputs: Sequence[Typed]) -> list[Typed]:
    if call.run_body is None:
        raise NoReferenceError(f"{call.node.op} needs an evaluator for its body")
    return call.run_body(body, inputs)


def _body(call: Call, name: str = "body") -> Any:
    """A graph attribute whose results can be recomputed."""
    body = call.node.attrs[name]
    if not hasattr(body, "nodes"):  # `Graph` is defined in a layer above this one
        raise ValueError(f"`{name}` is not a graph")
    for node in body.nodes:
        record = record_of(node)
        if record and record.random and (node.op != "Dropout" or any(node.inputs[2:])):
            raise NoReferenceError(f"the body of {call.node.op} draws random numbers in {node.op}, out of sight")
    return body


def _operands(call: Call, start: int = 0) -> list[Typed]:
    return list(zip(call.values[start:], call.dtypes[start:], strict=True))


def _results(outputs: Sequence[Typed]) -> list[Result]:
    return [Result(value, dtype=dtype) for value, dtype in outputs]


def _tensor(output: Typed, role: str) -> Array:
    if not isinstance(output[0], np.ndarray | np.generic):
        raise ValueError(f"the body's {role} is not a tensor")
    return np.asarray(output[0])


def _stacked(steps: Sequence[Typed], port: Any, index: int, axis: int = 0) -> Result:
    """Output `index` of the node, from what the body gave at `port` in each step."""
    if steps:
        return Result(np.stack(alike(*(_tensor(step, "scan output") for step in steps)), axis), dtype=steps[0][1])
    shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    shape.insert(axis_of(axis, len(shape) + 1) if port.shape else 0, 0)
    empty = np.zeros(shape, port.dtype or np.float32)

    def choose(outputs: Sequence[Value]) -> Array:
        """No step was taken, so nothing settles the other axes."""
        got = delivered(outputs, index)
        return got if got is not None and got.size == 0 else empty

    return Result(empty, dtype=empty.dtype, choose=choose)


def _if_cases(rng: Rng) -> Iterator[Case]:
    branches = {
        name: parser.parse_graph(f"{name} () => (float[2] z) {{ z = Constant <value = float[2] {{{values}}}> () }}")
        for name, values in (("then_branch", "1, 2"), ("else_branch", "3, 4"))
    }
    yield Case([filled(rng, [], bool)], branches)


@operator("If", cases=_if_cases)
def branch(call: Call) -> list[Result]:
    return _results(_run(call, _body(call, "then_branch" if call.values[0].item() else "else_branch"), []))


def _loop(call: Call, *, stoppable: bool) -> tuple[list[Result], int]:
    """The results, and the number of trips taken."""
    body, carried = _body(call), _operands(call, 2)
    most = call.values[0].item() if call.has(0) else np.inf
    condition: Typed = (call.values[1] if call.has(1) else np.array(True), np.dtype(bool))
    ports = body.outputs[1 + len(carried) :]
    steps: list[list[Typed]] = []
    while len(steps) < most and (_tensor(condition, "condition").item() or not stoppable):
        if len(steps) == MOST_TRIPS:
            raise NoReferenceError(f"the loop is still running after {MOST_TRIPS:,} trips")
        condition, *outputs = _run(call, body, [(int64s(len(steps)), np.dtype(np.int64)), condition, *carried])
        carried, scanned = outputs[: len(carried)], outputs[len(carried) :]
        steps.append(scanned)
    stacks = [_stacked([step[i] for step in steps], port, len(carried) + i) for i, port in enumerate(ports)]
    return [*_results(carried), *stacks], len(steps)


def _loop_cases(rng: Rng) -> Iterator[Case]:
    body = parser.parse_graph(
        """body (int64 i, bool go, float[3] x) => (bool again, float[3] y, float[3] seen) {
            again = Identity(go)  y = Neg(x)  seen = Identity(x)
        }"""
    )
    yield Case([int64s(between(rng, 1, 6)), np.array(True), filled(rng, [3])], {"body": body}, (0, 1), 2)


@operator("Loop", cases=_loop_cases)
def loop(call: Call) -> list[Result]:
    results, trips = _loop(call, stoppable=True)
    if call.has(1) or not call.has(0) or trips >= call.values[0].item():
        return results
    doubt = "the specification ignores the body's condition in a loop that is given none, while runtimes obey it"
    unstopped = cache(lambda: _loop(call, stoppable=False)[0])

    def other(index: int, _: object) -> Array:
        return np.asarray(unstopped()[index].value)

    return [replace(result, doubt=doubt, other=partial(other, index)) for index, result in enumerate(results)]


def _scan(call: Call, operands: Sequence[Typed], backwards: Sequence[int]) -> list[Result]:
    body, count = _body(call), call.attr("num_scan_inputs")
    state, scanned = list(operands[:-count]), operands[-count:]
    ports = body.outputs[len(state) :]
    inputs = [
        (np.moveaxis(value, axis, 0)[:: -1 if backward else 1], dtype)
        for (value, dtype), axis, backward in zip(
            scanned, call.attr("scan_input_axes", [0] * count), backwards or [0] * count, strict=True
        )
    ]
    lengths = {len(value) for value, _ in inputs}
    if len(lengths) > 1:
        raise ValueError(f"the scanned inputs differ in length: {sorted(lengths)}")
    steps = []
    for position in range(lengths.pop()):
        outputs = _run(call, body, [*state, *((value[position, ...], dtype) for value, dtype in inputs)])
        state = outputs[: len(state)]
        steps.append(outputs[len(state) :])
    axes, directions = (call.attr(f"scan_output_{name}", [0] * len(ports)) for name in ("axes", "directions"))
    stacks = [
        _stacked([step[i] for step in steps][:: -1 if directions[i] else 1], port, len(state) + i, axes[i])
        for i, port in enumerate(ports)
    ]
    return [*_results(state), *stacks]


def _batched_scan(call: Call) -> list[Result]:
    """In opset 8 every operand has a batch axis in front, and the first operand may shorten each sequence."""
    operands = _operands(call, 1)
    batch, length = operands[-1][0].shape[:2]
    if call.has(0) and (call.values[0] != length).any():
        raise NoReferenceError("the outputs of Scan are undefined past the end of a shortened sequence")
    rows = [
        _scan(call, [(value[row, ...], dtype) for value, dtype in operands], call.attr("directions"))
        for row in range(batch)
    ]
    columns = zip(*rows, strict=True)
    return [Result(np.stack([result.value for result in column]), dtype=column[0].dtype) for column in columns]


def _scan_cases(rng: Rng) -> Iterator[Case]:
    body = parser.parse_graph(
        "body (float[3] top, float[3] x) => (float[3] higher, float[3] seen) { higher = Max(top, x)  seen = Neg(top) }"
    )
    axis = between(rng, 0, 1)
    flags = {f"scan_{name}": [between(rng, 0, 1)] for name in ("input_directions", "output_directions", "output_axes")}
    attrs = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [axis], **flags}
    yield Case([filled(rng, [3]), filled(rng, [between(rng, 1, 6), 3]).swapaxes(0, axis).copy()], attrs, outputs=2)


@operator("Scan", cases=_scan_cases)
def scan(call: Call) -> list[Result]:
    return _batched_scan(call) if call.opset < 9 else _scan(call, _operands(call), call.attr("scan_input_directions"))


@operator("SequenceMap")
def sequence_map(call: Call) -> list[Result]:
    body = _body(call)
    steps = [
        _run(call, body, [(value[at] if isinstance(value, list) else value, dtype) for value, dtype in _operands(call)])
        for at in range(len(call.values[0]))
    ]
    return [
        Result([step[index][0] for step in steps], dtype=steps[0][index][1] if steps else port.dtype)
        for index, port in enumerate(body.outputs)
    ]
