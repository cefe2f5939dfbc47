"""What differs between two groups of nodes that should compute the same, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulpine.changes.ideal import Side, is_conversion
from ulpine.changes.locating import Change
from ulpine.explain.words import words
from ulpine.judge.causes.patterns import pattern_of
from ulpine.judge.comparison import Comparison
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import FLOAT16, FLOAT32, Array, widen
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

_SHOWN = 6  # elements of a constant


@dataclass(frozen=True)
class Difference:
    words: str
    node: Node | None = None  # of the changed model
    original_node: Node | None = None


def differences(change: Change) -> list[Difference]:
    """The most telling first. Each is read off the two files; that the results differ is proved apart."""
    changed, side = change.pairing.changed, change.pairing.original.side
    mine, theirs = _working(changed, change.nodes), _working(side, change.original_nodes)
    alike = list(_alike(mine, theirs))
    found = [one for node in change.nodes for one in _of_quantiser(changed, node)]
    found += [one for node, other in alike for one in _of_attributes(node, other)]
    found += [one for node, other in alike for one in _of_operands(change, node, other)]
    extra, lacking = Counter(node.op for node in mine), Counter(node.op for node in theirs)
    extra, lacking = extra - lacking, lacking - extra
    if any(node in changed.lowered.origins for node in mine):  # an integer product is scaled and biased apart
        extra = Counter(op for op in extra if op not in ("Mul", "Add", "MatMul", "Gather"))
        lacking = Counter(op for op in lacking if op != "Gemm")
    if extra or lacking:
        new, old = ([node for node in nodes if node.op in ops] for nodes, ops in ((mine, extra), (theirs, lacking)))
        found.append(Difference(_of_operators(extra, lacking), *(next(iter(x), None) for x in (new, old))))
    return found


def _working(side: Side, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if not side.static.issuperset(node.writes) and not is_conversion(node)]


def _alike(mine: Sequence[Node], theirs: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    for op in dict.fromkeys(node.op for node in mine):
        ours, others = ([node for node in nodes if node.op == op] for nodes in (mine, theirs))
        yield from zip(ours, others, strict=True) if len(ours) == len(others) else ()


def abridged(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _of_operators(extra: Counter[str], lacking: Counter[str]) -> str:
    new, old = (abridged(list(ops)) for ops in (extra, lacking))
    if extra and lacking:
        return f"{new} stands for the original's {old}, and computes something else"
    return f"the original has no {new} here" if extra else f"the original's {old} is missing"


def _of_quantiser(side: Side, node: Node) -> Iterator[Difference]:
    source = side.graph.producers.get(node.inputs[0]) if has(node, Trait.DEQUANTISES) else None
    scale = side.values.get(node.inputs[1], (None,))[0] if has(node, Trait.DEQUANTISES) else None
    if scale is not None and scale.size == 1 and not (np.isfinite(scale) and scale):
        yield Difference(f"its scale is {_text(scale)}", node)
    if source is not None and source.op == "QuantizeLinear":
        for what, mine, theirs in zip(("scale", "zero point"), node.inputs[1:], source.inputs[1:], strict=False):
            now, before = (side.values.get(name, (None,))[0] for name in (mine, theirs))
            if now is not None and before is not None and now.size == before.size == 1 and now != before:
                yield Difference(
                    f"it is quantised with a {what} of {_text(before)}, and dequantised with {_text(now)}", node
                )
                yield Difference("", source)


def _of_attributes(node: Node, other: Node) -> Iterator[Difference]:
    for name in dict.fromkeys([*node.attrs, *other.attrs]):
        now, before = (one.attrs.get(name) for one in (node, other))
        if node.opset != other.opset and (now is None or before is None):
            continue  # it may have become an input
        if all(isinstance(x, int | float | str | list | None) for x in (now, before)) and now != before:
            texts = ("not set" if x is None else f"{x:.6g}" if isinstance(x, float) else x for x in (now, before))
            yield Difference("{} of the {} is {}, and {} in the original".format(name, node.op, *texts), node, other)


def _of_operands(change: Change, node: Node, other: Node) -> Iterator[Difference]:
    pairing, side = change.pairing, change.pairing.original.side
    partners = [pairing.pairs[name].partner if name in pairing.pairs else None for name in node.inputs]
    if len(partners) == 2 and partners[::-1] == list(other.inputs) != partners and node.op not in ("Add", "Mul"):
        yield Difference(f"the operands of the {node.op} have changed places", node, other)
        return
    for index, theirs in enumerate(other.inputs):
        name = (*node.inputs[index : index + 1], "")[0]
        if theirs and not name and node.opset == other.opset and node not in pairing.changed.lowered.origins:
            what = "bias" if index == 2 and has(other, Trait.BIAS) else f"input {index}"
            yield Difference(f"the {node.op} has lost its {what}, {theirs}", node, other)
        elif name in pairing.changed.values and theirs in side.values:
            now, before = pairing.changed.values[name][0], side.values[theirs][0]
            if not isinstance(now, np.ndarray) or not isinstance(before, np.ndarray) or _is_same(now, before):
                continue
            if name in pairing.changed.static and theirs in side.static:
                is_unscaled = pairing.sources.get(name) and "Integer" in pairing.changed.lowered.origin(node).op
                if partners[index] != theirs and now.dtype.kind not in "OUS" and not is_unscaled:
                    yield Difference(_of_constant(_file_name(pairing.changed, name), now, before), node, other)
            elif partners[index] and partners[index] not in getattr(side.graph.producers.get(theirs), "reads", ()):
                yield Difference(
                    f"the {node.op} reads {partners[index]} where the original reads {theirs}", node, other
                )


def _file_name(side: Side, name: str) -> str:
    """Weights that an operator dequantises by itself go by their codes."""
    node = side.graph.producers.get(name)
    if node is None or node not in side.lowered.origins:
        return name
    return node.inputs[0] if node.inputs[0] in side.lowered.origin(node).inputs else side.lowered.origin(node).inputs[1]


def _is_same(now: Array, before: Array) -> bool:
    return now is before or (now.size == before.size and np.array_equal(now.ravel(), before.ravel()))


def _of_constant(name: str, now: Array, before: Array) -> str:
    if max(now.size, before.size) <= _SHOWN:
        return f"the constant {name} is {_text(now)}, and {_text(before)} in the original"
    if now.shape == before.shape and is_float_tensor(before):
        if not now.any():
            return f"the constant {name} is all zeros, and the original's is not"
        if np.count_nonzero(now != before) < now.size / 2:
            return (
                f"the constant {name} differs from the original's in {np.sum(now != before):,} of {now.size:,} elements"
            )
        for format in (FLOAT32, FLOAT16):
            bound = partial(np.multiply, 4 * format.u, np.abs(widen(before)))
            found = pattern_of(Comparison(name, now, widen(before), before.dtype, bound))
            if found.topic == "factor":
                return f"the constant {name} is {found.facts['factor']:.8g} times the original's"
            if found.topic in ("transposed", "shifted", "offset"):
                return f"the constant {name} is not the original's: {words(found)}"
    return f"the constant {name} is not the original's"


def _text(value: Array) -> str:
    texts = [f"{float(x):.7g}" if is_float_tensor(value) else str(x) for x in value.ravel()]
    return texts[0] if value.size == 1 else f"[{', '.join(texts)}]"
