"""Every node beside its reference, on its own operands. What fails here goes to the judge's slower stages."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.judge.comparison import Comparison
from ulpine.judge.faults import cause
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.record import NodeCheck
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT16, is_float
from ulpine.numerics.paging import page_out
from ulpine.ops import has_products
from ulpine.ops.ggml.arithmetic import Arithmetic
from ulpine.ops.ggml.blocks import is_blocks, unpacked
from ulpine.ops.ggml.products import multiply
from ulpine.ops.ggml.table import Kernel, kernel_of, under
from ulpine.ops.record import Call
from ulpine.targets.ggml.precision import compared, factor_of, fit, fit_product, kind_of
from ulpine.threads import CORES
from ulpine.waiting import finished

_ROUNDINGS = 2 * FLOAT16.u  # the bias of two factors that are rounded toward zero
_DEVIATIONS = 6
_RELEASED = 64  # tasks after which the pages of the trace and the weights are given back


@dataclass(frozen=True)
class Screened:
    node: Kernel  # with its arithmetic
    check: NodeCheck
    habit: Hashable = None  # of a node that passed a wide bound: what nodes of the same kernel have in common


def precision_of(node: Kernel) -> Precision:
    """Vulkan grants its built-in functions what WGSL does, and CUDA's and Metal's fast ones are as loose."""
    return Precision(shader=node.device != "CPU")


def kernel_key(call: Call) -> Hashable:
    """Equal for nodes that ggml gives to the same kernel."""
    node = kernel_of(call)
    return node.op, node.device, node.buffer, node.shapes, tuple(call.dtypes), tuple(node.attrs.items())


def bias_of(comparison: Comparison) -> int:
    """The sign of a constant factor in the error that neither chance nor a rounding toward zero gives; else 0."""
    factor, exact = factor_of(comparison), finite_part(comparison.exact).ravel()
    left = finite_part(comparison.got.ravel() - factor * exact)
    chance = np.linalg.norm(left * exact) / (exact @ exact or 1)
    return int(np.sign(factor - 1)) if abs(factor - 1) > _ROUNDINGS + _DEVIATIONS * chance else 0


def habit_of(arithmetic: Arithmetic, comparison: Comparison) -> Hashable:
    return arithmetic.is_wide, bias_of(comparison), FLOAT16.holds(comparison.got)


def screen(trace: Trace, weights: Sequence[Hashable], progress: Progress) -> list[Screened]:
    """`weights` is equal for products that have the same ones, and None for other nodes."""
    nodes, tasks = trace.graph.nodes, dict[Hashable, list[int]]()
    for index, key in enumerate(weights):
        tasks.setdefault(index if key is None else key, []).append(index)
    screener, found = _Screener(trace), dict[int, Screened]()
    pool = ThreadPoolExecutor(CORES)
    try:
        futures = [pool.submit(screener.task, [trace.call(nodes[i]) for i in task]) for task in tasks.values()]
        for number, (task, future) in enumerate(zip(tasks.values(), futures, strict=True)):
            progress("judging nodes", len(found), len(nodes))
            found.update(zip(task, finished(future).result(), strict=True))
            if number % _RELEASED == _RELEASED - 1:
                page_out(trace.values[name][0] for name in (*nodes[task[0]].reads, *nodes[task[0]].writes))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [found[index] for index in range(len(nodes))]


def _is_spoilt(call: Call, comparison: Comparison) -> bool:
    """ggml leaves open what becomes of a NaN or an infinity, other than a mask's. Where it arose is the finding."""
    is_reached = not np.isfinite(comparison.exact).all()
    operands = (unpacked(x) for x in call.values if x is not None and (is_reached or not is_blocks(x)))
    return any(is_float(x.dtype) and not x.max(initial=0) < np.inf for x in operands)


class _Screener:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # By kernel, what earlier nodes used. It decides only what is tried first.
        self._likely: dict[Hashable, Arithmetic] = {}
        self._sharp: dict[Hashable, Arithmetic] = {}

    @np.errstate(all="ignore")
    def task(self, calls: Sequence[Call]) -> list[Screened]:
        try:
            return self._products(calls) if has_products(calls[0].node) else [self._single(calls[0])]
        except NoReferenceError as error:
            unknown = NodeCheck("unknown", cause("no-reference", why=str(error)))
            return [Screened(kernel_of(call), unknown) for call in calls]

    def _single(self, call: Call) -> Screened:
        (got,) = self._trace.results(call.node)
        found = fit(call, got, precision_of(kernel_of(call)), self._likely.get(kernel_key(call)))
        return self._screened(under(call, found.arithmetic), found.comparison)

    def _products(self, calls: Sequence[Call]) -> list[Screened]:
        """A sharp arithmetic that the same kernel has shown is tried on the whole at once."""
        assumed = [under(call, self._sharp.get(kernel_key(call)) or self._fitted(call)) for call in calls]
        screened = []
        for call, result in zip(assumed, multiply(assumed), strict=True):
            (got,), node = self._trace.results(call.node), kernel_of(call)
            comparison = compared(call, got, precision_of(node), result)
            if not comparison.passes and (other := self._fitted(call)) != node.arithmetic:
                comparison = compared(call := under(call, other), got, precision_of(node))
            screened.append(self._screened(call, comparison))
            node = screened[-1].node
            if comparison.passes and not node.arithmetic.is_wide and not kind_of(node, call.tensor(0)):
                self._sharp[kernel_key(call)] = node.arithmetic
        return screened

    def _fitted(self, call: Call) -> Arithmetic:
        return fit_product(call, self._trace.results(call.node)[0], precision_of(kernel_of(call)))

    def _screened(self, call: Call, comparison: Comparison) -> Screened:
        node = kernel_of(call)
        if not comparison.passes and _is_spoilt(call, comparison):
            return Screened(node, NodeCheck("untried", cause("no-reference", why="an operand holds NaN or infinity")))
        if not comparison.passes:
            return Screened(node, NodeCheck.of([comparison]))
        self._likely[kernel_key(call)] = node.arithmetic
        habit = habit_of(node.arithmetic, comparison) if node.arithmetic.is_wide else None
        return Screened(node, NodeCheck.of([comparison]), habit)
