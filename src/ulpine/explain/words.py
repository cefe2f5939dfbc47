"""Each cause in words. A template's fields are the cause's facts; a fact that is a cause is put into words first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulpine.explain.views import summary
from ulpine.judge.faults import Cause, Topic
from ulpine.numerics.formats import Array
from ulpine.ops.node import Node

_MOST_NAMES = 4
_HYPOTHESES = {
    "correlated": "roundings that add up in step",
    "transformed": "a Winograd or FFT kernel",
    "float16-accumulation": "float16 sums",
    "int8": "8-bit activations",
    "noise-like": "steps in 16 bits",
}


def words(found: Cause) -> str:
    facts = {name: words(fact) if isinstance(fact, Cause) else fact for name, fact in found.facts.items()}
    template = TEMPLATES[found.topic]
    return template.format(**facts) if isinstance(template, str) else template(**facts)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _names(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _halfway(names: Sequence[str]) -> str:
    """A few tensors that would cut a span into even parts."""
    step = max(len(names) // _MOST_NAMES, 1)
    return ", ".join(names[step - 1 :: step][:_MOST_NAMES])


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def _place(node: Node) -> str:
    return f"{node.label} ({node.op})"


def _noun(axis: int, rank: int) -> str:
    if rank >= 2 and axis >= rank - 2:
        return "row" if axis == rank - 2 else "column"
    return "element" if rank == 1 else {0: "batch item", 1: "channel"}.get(axis, f"axis-{axis} slice")


def _slices(shape: Sequence[int], ranges: Sequence[tuple[int, int, int]]) -> str:
    def told(axis: int, first: int, last: int) -> str:
        noun, length = _noun(axis, len(shape)), last - first + 1
        if last < shape[axis] - 1:
            return f"{noun} {first}" if length == 1 else f"{noun}s {first} to {last}"
        tile = first & -first  # the largest power of two that divides the first wrong index
        partial = f" (the partial last tile of {tile})" if tile > length and tile >= 4 else ""
        return f"the last {noun}" if length == 1 else f"the last {length} {noun}s{partial}"

    return f"wrong only in {' of '.join(told(*one) for one in reversed(ranges))}"


def _values(got: Any, exact: Any) -> str:
    """With as many digits as it takes to show the difference."""
    if np.asarray(exact).dtype.kind in "iubOUSc":
        return f"got {got}, expected {exact}"
    texts = ([f"{float(x):.{digits}g}" for x in (got, exact)] for digits in range(3, 17))
    mine, right = next((pair for pair in texts if pair[0][:-1] != pair[1][:-1]), (got, exact))
    return f"got {mine}, expected {right}"


def _elements(wrong: int, size: int, at: list[int], got: Any, exact: Any, score: float) -> str:
    excess = f", {score:,.0f} times what rounding allows" if 2 <= score < 1e12 else ""
    return f"{wrong:,} of {size:,} elements are off. The worst is at {at}: {_values(got, exact)}{excess}."


def _on_average(size: int, at: list[int], got: Any, exact: Any, score: float, **_: int) -> str:
    excess = f"On average its {size:,} elements are off by {score:.2g} times what rounding allows."
    return f"{excess} The worst is at {at}: {_values(got, exact)}."


def _moments(draw: Array) -> str:
    x = draw.astype(np.float64)
    return f"mean {x.mean():.4g}, deviation {x.std():.4g}, from {x.min():.4g} to {x.max():.4g}" if x.size else "empty"


def _input(name: list[str], value: Array, at: list[int] | None) -> str:
    offending = "" if at is None or value.dtype.kind in "OUSc" else f"; {float(value[tuple(at)]):.6g} at that place"
    return f"Input {name[0]}: {_shape(value.shape)}, {summary(value)}{offending}."


def _harm(loss: float, warranted: float, alone: float) -> str:
    damage = f"off by {loss:.2g} of their range" if loss < 1 else "ruined"
    share = f"{alone:.2g}" if alone < 1 else "their whole range"
    return (
        f"The outputs are {damage}, where rounding accounts for {warranted:.2g} at most. "
        f"This node's error alone moves them by {share}."
    )


def _format(format: str, declared: str) -> str:
    if "float" not in declared:
        return f"the backend takes the steps to this {declared} result in {format}"
    return f"the backend computes in {format} where the model declares {declared}"


def _because(why: str) -> str:
    return "" if why == TEMPLATES["no-pattern"] else f": {why}"


def _repeats(runs: int, pinned: bool, first: Node | None = None, *, verb: str) -> str:
    where = f", first at {_place(first)}" if first else ""
    return f"{runs} runs {verb}{where}" + (", with the random nodes' draws pinned" if pinned else "")


TEMPLATES: dict[Topic, str | Callable[..., str]] = {
    "shape": lambda got, exact: f"wrong shape: {_shape(got)} where it should be {_shape(exact)}",
    "non-finite": "it gives {what} where the exact result is {exact:.6g}",
    "finite": "it gives finite values, such as {got:.6g}, where the exact result is {exact}",
    "zeros": "the wrong elements are zero, as if they were never written",
    "unwritten": "the wrong elements hold next to nothing, as memory does that was never written",
    "filler": "the wrong elements all hold {value:.6g}",
    "transposed": "the result is transposed: axes {first} and {second} are swapped",
    "channels-last": "the values are stored with the channels last",
    "read-channels-last": "the values are reordered as if their channels had been stored last",
    "shifted": lambda axis, rank: f"the values are shifted by one {_noun(axis, rank)}",
    "off-by-one": "the wrong elements are off by one",
    "factor": "the result is off by a constant factor of {factor:.8g}",
    "offset": "the result is off by a constant offset of {offset:.4g}",
    "through-float": "the integers pass through {type}: results beyond 2^{bits} are rounded",
    "int32": "64-bit integers are computed in 32 bits: only results beyond 2^31 are wrong",
    "all-of": lambda parts: "; ".join(map(words, parts)),
    "last-element": "only the last element is wrong",
    "one-element": "only one element is wrong, at {at}",
    "slices": _slices,
    "border": "wrong only at the border",
    "tail": "only the last {count:,} elements are wrong",
    "no-pattern": "no rounding explains the values, and they follow no pattern that Ulpine knows",
    "channel": "input channel {channel} of {of} is ignored",
    "padding-counted": "the padding is counted in the average",
    "padding-left-out": "the padding is left out of the average",
    "attribute": "the attribute {name} is ignored",
    "bias": "the bias is ignored",
    "operand": "input {index} is ignored",
    "broadcast": "input {index} is repeated from end to end, where it should be broadcast",
    "skipped": "the output is just the first input, as if the node were skipped",
    "skipped-in-group": "the result is what the group gives without its {op}",
    "skipped-bias": "the bias is dropped, since the result is what the group gives without its {op}",
    "inner-factor": lambda node, factor: f"it is as if {_place(node)} were off by a factor of {factor:.8g}",
    "saturation": "each pair of 8-bit products is added in 16 bits, and saturates, as on x86 without VNNI",
    "eighth-bit": "the integer kernel is wrong on 8-bit weights, as on x86 without VNNI, where pairs of "
    "products saturate",
    "group": lambda count, why: (
        f"{count} nodes are wrong only together, as by a faulty fusion or rewrite{_because(why)}"
    ),
    "span": lambda count, why: f"the fault lies among the {count} nodes between two delivered tensors{_because(why)}",
    "in-body": "{label} ({op}) in its body is wrong: {why}",
    "in-context": "{why}, though only within the whole model",
    "unconfined": "the output {name} is wrong, though no node or group of nodes is when cut out",
    "unstable": "the result changes between runs by more than rounding: {why}",
    "state": lambda why: f"the result depends on inputs that the built model ran earlier{_because(why)}",
    "distribution": "its draws do not follow the distribution that {op} asks for",
    "type": lambda name, got, declared: f"the output {name[0]} comes as {got} where the model declares {declared}",
    "format": _format,
    "fused-format": "the backend computes in {format}, though only while the model's inner tensors are not outputs",
    "float16-accumulation": "sums are accumulated in float16, where float32 is usual",
    "int8": "the backend rounds the activations to 8 bits on a scale of its own, which the model does not ask for",
    "skipped-rounding": "the backend skips a rounding that the model asks for (a Cast or a quantiser), and "
    "keeps more bits",
    "weak-formula": "{op} uses a weak formula: on these inputs it loses accuracy that {type} could keep",
    "ruinous-formula": "on these inputs {op} loses the whole of a result that {type} could keep",
    "narrow-overflow": "this {op} makes {what} in the backend's {narrow}, where {declared} would not",
    "overflow": "the model overflows {declared} at this {op}, reaching {peak:.3g}; the backend is right",
    "underflow": "the model underflows {declared} at {label} ({source}), so this {op} makes {what}",
    "exact-non-finite": "the model makes {what} at this {op}: that is the exact result for its operands",
    "expected": "the expected {name} is not what this graph computes from these inputs: suspect the export or the data",
    "expected-format": "the expected {name} is what this graph gives in {format}, so its source used that",
    "refused": "{why}",
    "untouched-refused": "the untouched model did not run: {why}",
    "unjudged": "{op} could not be judged: {why}",
    "no-reference": "{why}",
    "withheld": "its output or its input was not delivered",
    "chaotic": "the output {name} is further off than rounding took it in reruns, but the model magnifies rounding so "
    "much that this cannot be told from a fault",
    "body-too-wide": "rounding alone can move its result as far as a fault, and no shorter run of it can be judged",
    "empty": "not tried: its result is empty on these inputs",
    "fallback": "{op} disagrees with onnx.reference, which is too often wrong itself to settle the matter",
    "other-reading": "{doubt}",
    "unproved": lambda hypothesis: (
        f"the error has the size of that of {_HYPOTHESES.get(hypothesis, hypothesis)}, "
        "but no rerun can tell this from a fault"
    ),
    "too-far-apart": lambda names: (
        f"the delivered tensors lie so far apart that rounding could hide a fault between them; add {_halfway(names)}"
    ),
    "no-windows": lambda nodes: (
        "rounding could hide a faulty fusion in the outputs, and the backend does not run the groups of nodes that "
        f"would show one, such as that around {_place(nodes[0])}"
    ),
    "open-choice": "the output {name} is right only while the inner tensors are outputs too: the backend has a fault, "
    "or makes another choice where ONNX leaves the result of {op} open",
    "outputs-unjudged": "the untouched model's outputs could not be judged: {why}",
    "missing-outputs": lambda names: (
        f"the backend left out {count(len(names), 'output')} of the model: {_names(names)}"
    ),
    "expected-unjudged": "the expected outputs could not be judged: {why}",
    "expected-random": lambda names: (
        f"the expected {_names(names)} could not be compared, since a random or unknown node comes before"
    ),
    "expected-open": "the expected {name} differs, but ONNX leaves the result of the {op} before it open",
    "expected-too-wide": "the expected {name} could not be judged: rounding alone moves it as far as a fault would",
    "expected-unproved": "the expected {name} differs by as much as {format} rounds, which a faulty export can too; "
    "if it comes from a device that uses {format}, pass --allow {format}",
    "incomplete": "it is right alone but not in the model, and the evidence there is incomplete",
    "elements": _elements,
    "on-average": _on_average,
    "alone-too": "It fails when run alone too.",
    "right-alone": "It is right alone and among its neighbours.",
    "not-rerun": "It was judged on the tensors that were delivered, and not run again.",
    "narrow-down": lambda names: f"To narrow it down, add the tensors {_halfway(names)}.",
    "minimal": "No smaller part of the group shows the fault.",
    "seven-bits": "The same nodes are right once the weights' codes are halved, as a quantiser's reduce_range does.",
    "cured-by-exposing": "The fault vanishes when the tensor {name} is made an output.",
    "fresh-is-right": "A model that is built anew gets the same inputs right.",
    "moments": lambda got, exact: f"Its draw: {_moments(got)}. A right draw: {_moments(exact)}.",
    "type-alone": "This node delivers another type than it declares when run alone too.",
    "residual": lambda format, count: (
        f"Proved at {count:,} of them: the difference vanishes once the operands are rounded to {format}. "
        f"Each was then judged within {format}."
    ),
    "on-grid": "Every value that they deliver lies on {format}'s grid, within that format's rounding.",
    "noise-like": lambda format, **_: (
        f"The error has the size of that of {_HYPOTHESES.get(format, format)}, and like rounding it is drawn anew when "
        "the inputs move a little."
    ),
    "unpacked": "The weights are unpacked into {format}: on inputs that every format holds, just that error is left.",
    "by-size": lambda format, **_: (
        f"The error has the size of that of {_HYPOTHESES.get(format, format)}, and no pattern. A dump allows no "
        "sharper test."
    ),
    "exact-sums": "The error is within that of float16 partial sums, and vanishes on operands whose sums are exact.",
    "exact-int8": "The error is within that of 8-bit activations, and vanishes on inputs that 8 bits hold exactly.",
    "harm": _harm,
    "special-elements": lambda count, size, at, effect: f"{count:,} of {size:,} elements, the first at {at}. {effect}",
    "reaches-output": "It reaches the output {name}.",
    "reaches-undefined": "It reaches {label} ({op}), whose result is then undefined.",
    "hidden-overflow": "A later node hides it, but the outputs are off by {loss:.2g} of their range.",
    "input": _input,
    "stress": "It shows on the dense and edge values of a thorough check, not on the given inputs.",
    "in-output": "In that output, {why}.",
    "in-expected": "In the expected values, against float64: {why}.",
    "repeats": lambda others: f"The same fault shows in {count(others, 'more place')}.",
    "fails-alone": "It fails on this node alone.",
    "fails-together": "It fails on these nodes together.",
    "invalid": "Ulpine cannot compute it either, so suspect the inputs or the model: {why}.",
    "saturated": "held in 32 bits, which changes nothing in the nodes that use it",
    "whole-body": "judged as a whole, bodies included",
    "first-turns": "Rounding decides its later turns, so it was judged on the first {count}.",
    "window": "it read another copy of its operand, and is within rounding over a window of {count} nodes",
    "in-span": "judged without all of its own tensors",
    "behind-fault": "right alone; it reads from a faulty node or group",
    "exposed-copy": "only its exposed copy is wrong: the nodes after it read the right value",
    "correlated": "within the worst case of roundings that add up in step, and right on random operands",
    "transformed": "a Winograd or FFT kernel: the error follows the neighbours' size, not on level inputs",
    "cut-only": lambda nodes: (
        f"The backend has a fault that this model does not reach. Cut out, {_place(nodes[0])} and "
        f"{count(len(nodes) - 1, 'more node')} are wrong; behind the nodes that feed them, they are right."
    ),
    "unfused": lambda nodes: (
        f"A faulty fusion with {_names([_place(node) for node in nodes])} would not have shown: its draws differ from "
        "run to run, so it was judged only by itself."
    ),
    "strangers": lambda names: (
        f"the dump lacks an output of the model, and holds tensors that the model does not have: {_names(names)}"
    ),
    "windows-too-wide": "In {count:,} of the groups that were run fused, rounding alone could hide a fault. Shorter "
    "groups took their place.",
    "amplified": "The outputs are {loss:.2g} of their range from float64: the model magnifies rounding, which is no "
    "fault. The steepest step is at {label} ({op}), from {before:.2g} to {after:.2g}.",
    "finiteness": "The outputs are finite where float64 gives NaN or infinity, or the other way round. Each node is "
    "right on its own operands, so look for such values in the inputs and weights.",
    "ill-conditioned": lambda elements, nodes: (
        f"Rounding alone decides {count(elements, 'element')}, as in a sum that cancels, so they prove nothing: in "
        f"{_names([_place(node) for node in nodes])}."
    ),
    "later-failure": "A later node fails on that wrong result: {why}",
    "identical": lambda **facts: _repeats(verb="are bit-identical", **facts),
    "vary": lambda **facts: _repeats(verb="vary within rounding", **facts),
    "vary-wrongly": lambda first: (
        "runs differ by more than rounding" + (f", first at {_place(first)}" if first else "")
    ),
}
