"""The cause in words. A mistake is named only if the reference, made to commit it, gives the backend's result."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ulpine.diagnose.bench import Bench, Failure, is_single, lone_call
from ulpine.diagnose.envelope import Envelope
from ulpine.diagnose.patterns import content, index_of, location
from ulpine.diagnose.ruling import Comparison, Ruling, passes, worst_of
from ulpine.diagnose.window import rule_blurred
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece
from ulpine.numerics.formats import Array, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call

# A short name under which repeats fold, and the words for the user.
Cause: TypeAlias = tuple[str, str]

NO_PATTERN = "values"
_SWITCHED = {
    ("count_include_pad", 1): "the padding is counted in the average",
    ("count_include_pad", 0): "the padding is left out of the average",
}
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Mean", "Where", "PRelu")
_MOST_NODES = 16  # each guess at a group costs a reference run


def explain(bench: Bench, failure: Failure) -> Cause:
    failed = worst_of(failure.ruling)
    guess = _node_mistake(bench, failure) if is_single(failure.piece) else _group_mistake(bench, failure)
    if guess and failed.misshapen:
        return "shape", f"{explain_values(failed)[1]}; {guess[1]}"
    return guess or explain_values(failed)


def explain_values(failed: Comparison) -> Cause:
    """The cause as far as the tensors alone tell it."""
    if failed.misshapen:
        return "shape", f"wrong shape: {shape_text(failed.got)} where it should be {shape_text(failed.exact)}"
    if seen := [cause for cause in (content(failed) or _through_float(failed), location(failed)) if cause]:
        return "+".join(name for name, _ in seen), "; ".join(words for _, words in seen)
    return NO_PATTERN, "no rounding explains the values, and they follow no pattern that Ulpine knows"


def describe(ruling: Ruling) -> tuple[str, ...]:
    """How wrong the worst output is."""
    failed = worst_of(ruling)
    if failed.misshapen or failed.passes:
        return ()
    at = index_of(failed.shares)
    got, exact = failed.got[tuple(at)], failed.exact[tuple(at)]
    values = f"{float(got):.8g} for {float(exact):.8g}" if is_float(failed.exact.dtype) else f"{got} for {exact}"
    excess = f", {failed.score:,.0f} times the allowance" if 2 <= failed.score < 1e12 else ""
    wrong = np.count_nonzero(failed.shares > 1)
    return (f"{wrong:,} of {failed.got.size:,} elements are off. The worst, at {at}, is {values}{excess}.",)


def without(piece: Piece, nodes: Collection[Node]) -> Piece:
    """The piece with each of these nodes passing its first operand on. For the reference only."""
    kept = (replace(n, op="Identity", domain="", inputs=n.inputs[:1]) if n in nodes else n for n in piece.graph.nodes)
    return Piece(replace(piece.graph, nodes=tuple(kept)), piece.feed)


def explains(bench: Bench, variant: Piece, failure: Failure) -> bool:
    """Whether the backend's result for the failing piece is a right result for this variant of it."""
    try:
        return passes(Envelope(variant, bench.arithmetic, bench.seed).rule(failure.got))
    except NoReferenceError:
        return False


def _group_mistake(bench: Bench, failure: Failure) -> Cause | None:
    for node in failure.piece.graph.nodes[:_MOST_NODES]:
        if node.inputs and explains(bench, without(failure.piece, [node]), failure):
            return "skipped", f"the result is what the group gives without its {node.op}"
    return None


def _node_mistake(bench: Bench, failure: Failure) -> Cause | None:
    call, got = lone_call(failure.piece, failure.got)
    if _saturates_pairs(call, worst_of(failure.ruling)):
        return "saturation", "each pair of 8-bit products is added in 16 bits, and saturates, as on x86 without VNNI"
    for cause, variant in _mistakes(call, worst_of(failure.ruling)):
        try:
            if passes(rule_blurred(variant, got, bench.arithmetic, failure.piece.graph.weights)):
                return cause
        except NoReferenceError:
            continue
    return None


def _mistakes(call: Call, failed: Comparison) -> Iterator[tuple[Cause, Call]]:
    node = call.node
    if not failed.misshapen and (ignored := _ignored_channel(call, failed)):
        yield ignored
    attrs = {"count_include_pad": 0, **node.attrs} if node.op == "AveragePool" else node.attrs
    for name, value in attrs.items():
        if isinstance(value, int) and (words := _SWITCHED.get((name, 1 - value))):
            yield (name, words), replace(call, node=replace(node, attrs={**attrs, name: 1 - value}))
        others = {key: kept for key, kept in attrs.items() if key != name}
        yield (name, f"the attribute {name} is ignored"), replace(call, node=replace(node, attrs=others))
    for index in range(1, len(call.values)):
        if call.has(index) and is_float(np.dtype(call.dtypes[index])):
            what = "the bias" if index == 2 and node.op in ("Conv", "ConvTranspose", "Gemm") else f"input {index}"
            yield ("operand", f"{what} is ignored"), _with(call, index, np.zeros_like(call.values[index]))
    for index, value in enumerate(call.values):
        if node.op in _BROADCASTING and 1 < np.size(value) < failed.exact.size:
            words = f"input {index} is repeated from end to end, where it should be broadcast"
            yield ("broadcast", words), _with(call, index, np.resize(value, failed.exact.shape))
    if call.has(0):
        identity = replace(call, node=replace(node, op="Identity", domain=""))
        yield ("skipped", "the output is just the first input, as if the node were skipped"), identity


def _ignored_channel(call: Call, failed: Comparison) -> tuple[Cause, Call] | None:
    """Finds the channel whose share of the worst output comes nearest to what is missing there."""
    op, at = call.node.op, index_of(failed.shares)
    if op not in ("Conv", "ConvInteger", "MatMul", "MatMulInteger", "Gemm") or min(call[0].ndim, call[1].ndim) < 2:
        return None
    zeros = [call[i].astype(np.float64) if op.endswith("Integer") and call.has(i) else np.zeros(()) for i in (2, 3)]
    if zeros[0].size > 1:
        return None
    x = call[0] - zeros[0].reshape(())
    missing = failed.exact.astype(np.float64) - failed.got.astype(np.float64)
    if op.startswith("Conv"):
        w = call[1] - zeros[1].reshape(-1, *[1] * (x.ndim - 1))
        width = w.shape[1]
        first = at[1] // (len(w) // call.attr("group", 1)) * width
        depthwise = replace(call.node, op="Conv", attrs={**call.node.attrs, "group": width})
        operands = [x[:, first : first + width], w[at[1]][:, None]]
        shares = compute(Call(depthwise, operands, [x.dtype] * 2))[0].value
        misfit = np.square(shares - missing[:, at[1], None]).sum((0, *range(2, x.ndim)))
        axis, channel = 1, first + int(misfit.argmin())
    else:
        w = call[1] - zeros[1]
        rows, columns = x.T if call.attr("transA") else x, w.T if call.attr("transB") else w
        batch, stack = tuple(at[:-2]), missing.shape[:-2]
        rows, columns = (np.broadcast_to(m, stack + m.shape[-2:])[batch] for m in (rows, columns))
        along_rows = np.square(call.attr("alpha", 1) * rows * columns[:, at[-1]] - missing[batch][:, at[-1], None])
        along_columns = np.square(call.attr("alpha", 1) * rows[at[-2]] * columns.T - missing[batch][at[-2], :, None])
        axis, channel = 0 if call.attr("transA") else -1, int((along_rows.sum(0) + along_columns.sum(0)).argmin())
    silenced = np.array(call.values[0])
    np.moveaxis(silenced, axis, 0)[channel] = zeros[0].reshape(())
    return ("channel", f"input channel {channel} of {x.shape[axis]} is ignored"), _with(call, 0, silenced)


def _saturates_pairs(call: Call, failed: Comparison) -> bool:
    """Whether the worst row of an integer matrix product is what saturating each neighbouring pair gives."""
    if call.node.op != "MatMulInteger" or failed.misshapen or call[0].ndim < 2 or call[1].ndim != 2:
        return False
    at = tuple(index_of(failed.shares)[:-1])
    products = call[0][at].astype(np.int64)[:, None] * call[1]
    sums = np.add.reduceat(products, np.arange(0, len(products), 2))
    lost = (sums - np.clip(sums, -(2**15), 2**15 - 1)).sum(0)
    return bool(np.array_equal(failed.got[at], failed.exact[at] - lost))


def _through_float(failed: Comparison) -> Cause | None:
    """Integer results that a narrower or a floating type has cut down."""
    if failed.exact.dtype.kind not in "iu" or failed.got.dtype.kind not in "iu":
        return None
    bad = failed.shares > 1
    got, exact = failed.got[bad], failed.exact[bad]
    size = np.abs(exact.astype(np.float64))
    for name, dtype, bits in (("float32", np.float32, 24), ("float64", np.float64, 53)):
        with np.errstate(invalid="ignore"):
            on_grid = np.array_equal(got.astype(dtype).astype(got.dtype), got)
        if on_grid and np.all(size > 2.0**bits) and np.all(failed.gap[bad] <= size * 2.0 ** (4 - bits)):
            return "through-float", f"the integers pass through {name}: results beyond 2^{bits} are rounded"
    if exact.itemsize == 8 and np.array_equal(got.astype(np.int32), got) and np.all(size >= 2.0**31):
        return "int32", "64-bit integers are computed in 32 bits: only results beyond 2^31 are wrong"
    return None


def _with(call: Call, index: int, value: Array) -> Call:
    return replace(call, values=[value if i == index else kept for i, kept in enumerate(call.values)])


def shape_text(x: Array) -> str:
    return "×".join(map(str, x.shape)) or "a scalar"
