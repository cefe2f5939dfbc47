"""Mistakes that kernels of particular operators are known to make, for the judge to try on the reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops import compute
from ulpine.ops.record import Call


def with_operand(call: Call, index: int, value: Array) -> Call:
    return replace(call, values=[value if i == index else kept for i, kept in enumerate(call.values)])


def padding_switched(call: Call) -> tuple[bool, Call] | None:
    """An average that treats its padding the other way, and whether it then counts it."""
    if call.node.op != "AveragePool":
        return None
    counts = not call.attr("count_include_pad", 0)
    return counts, replace(call, node=replace(call.node, attrs={**call.node.attrs, "count_include_pad": int(counts)}))


def channel_dropped(call: Call, missing: Array, at: Sequence[int]) -> tuple[int, int, Call] | None:
    """The input channel whose share of the result comes nearest to what is `missing` around `at`, the number of
    channels, and the call without it."""
    op = call.node.op
    if op not in ("Conv", "ConvInteger", "MatMul", "MatMulInteger", "Gemm") or min(call[0].ndim, call[1].ndim) < 2:
        return None
    zeros = [call[i].astype(np.float64) if op.endswith("Integer") and call.has(i) else np.zeros(()) for i in (2, 3)]
    if zeros[0].size > 1:
        return None
    x = call[0] - zeros[0].reshape(())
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
    return channel, x.shape[axis], with_operand(call, 0, silenced)


def saturates_pairs(call: Call, missing: Array, at: Sequence[int]) -> bool:
    """Whether that row of an integer matrix product lacks just what saturating each neighbouring pair loses."""
    if call.node.op != "MatMulInteger" or call[0].ndim < 2 or call[1].ndim != 2:
        return False
    row = tuple(at[:-1])
    products = call[0][row].astype(np.int64)[:, None] * call[1]
    sums = np.add.reduceat(products, np.arange(0, len(products), 2))
    return bool(np.array_equal(missing[row], (sums - np.clip(sums, -(2**15), 2**15 - 1)).sum(0)))
