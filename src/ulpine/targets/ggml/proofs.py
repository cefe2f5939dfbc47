"""A bound on narrow steps is wide, so it stands only if the kernel shows those steps again, and nothing worse.

One node of each kernel is replayed. Then the kernel gets operands on which its sums are exact, or short.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.checks.nodes import convict
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import Comparison, Comparisons, Tensors, failing
from ulpine.judge.context import Context, lone_call
from ulpine.judge.faults import Cause, Failure, Fault, Topic, cause
from ulpine.judge.record import NodeCheck
from ulpine.numerics.formats import FLOAT16, FLOAT32, Array
from ulpine.ops import has_products
from ulpine.ops.ggml.arithmetic import Arithmetic
from ulpine.ops.ggml.table import Kernel, kernel_of, under
from ulpine.targets.ggml.precision import compared, factor_of, fit, kind_of
from ulpine.targets.ggml.screen import Screened, bias_of, habit_of, kernel_key

_PROOFS: dict[str, Topic] = {"float16-accumulation": "exact-sums", "int8": "exact-int8"}


def check_steps(context: Context, screened: Sequence[Screened]) -> Outcome:
    groups: dict[Hashable, list[Screened]] = {}
    for one in screened:
        if one.habit is not None:
            groups.setdefault((kernel_key(context.trace.call(one.node)), one.habit), []).append(one)
    outcome = Outcome()
    for number, members in enumerate(groups.values()):
        context.options.progress("proving narrow arithmetic", number, len(groups))
        for index, one in enumerate(members):
            if (fault := _refutation(context, one)) is None:
                break
            is_of_the_kernel = fault.failure is not None or fault.verdict == "undecided"
            nodes = tuple(other.node for other in members[index:]) if is_of_the_kernel else fault.nodes
            unproved = NodeCheck(
                "failed" if fault.verdict == "wrong" else "unknown", None, one.check.score, one.check.error
            )
            outcome += Outcome((replace(fault, nodes=nodes),), dict.fromkeys(nodes, unproved))
            if is_of_the_kernel:
                break
    return outcome


def in_context(context: Context, node: Kernel, replayed: Tensors) -> Fault:
    """The fault of a node that is right alone. Beside its own right result, no rounding covers the pattern."""
    (got,), right = context.trace.results(node), replayed[node.label]
    exact = right.astype(np.float64) if right.dtype.kind == "f" else right
    comparison = Comparison(node.label, got, exact, right.dtype, lambda: 4 * FLOAT32.u * np.abs(exact))
    why = cause("in-context", why=pattern_of(comparison))
    return Fault("wrong", "node", (node,), why, (*extent_of([comparison]), cause("right-alone")))


def _refutation(context: Context, one: Screened) -> Fault | None:
    node, alone = one.node, context.trace.cut([one.node])
    if not (runs := context.replay(alone)):
        return _unproved(node)
    (traced,), got = context.trace.results(node), runs[0][node.label]
    if not np.array_equal(got, traced, equal_nan=True):
        again = fit(context.trace.call(node), got, context.precision[node])
        if again.comparison.passes and habit_of(again.arithmetic, again.comparison) != one.habit:
            return in_context(context, node, runs[0])

    def is_wrong(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        call, (result,) = lone_call(subgraph, got)
        found = fit(call, result, context.precision[node])
        if found.arithmetic.steps == "int8":  # which holds these activations exactly
            comparison = compared(under(call, Arithmetic("", "float16-sums")), result, context.precision[node])
        else:
            comparison = found.comparison
        if comparison.passes and _is_one_term(call.values[1 if has_products(node) else 3]) and bias_of(comparison):
            return [replace(comparison, find_bound=lambda: FLOAT16.u * np.abs(comparison.exact), mean_bound=None)]
        return failing([comparison])

    for probe in _probes(alone, node, context.options.seed):
        if not (runs := context.replay(probe)):
            return _unproved(node)
        if comparisons := is_wrong(probe, runs[0]):
            fault = convict(context, Failure(probe, runs[0], comparisons, is_wrong), cause("alone-too"))
            return replace(fault, cause=_factor(comparisons[0]) or fault.cause)
    return None


def _factor(comparison: Comparison) -> Cause | None:
    left = np.linalg.norm(comparison.got - (factor := factor_of(comparison)) * comparison.exact)
    is_factor = 2 * left < np.linalg.norm(comparison.got - comparison.exact)
    return cause("factor", factor=1 + float(f"{factor - 1:.2g}")) if is_factor else None


def _unproved(node: Kernel) -> Fault:
    return Fault("undecided", "ambiguous", (node,), cause("unproved", hypothesis=node.arithmetic.steps))


def _is_one_term(chooser: Array) -> bool:
    """Of a product's activations, or of a mask."""
    live = np.isfinite(chooser) if np.isinf(chooser).any() else chooser != 0
    return bool(np.count_nonzero(live, 3).max() <= 1)


def _probes(alone: Subgraph, node: Kernel, seed: int) -> Iterator[Subgraph]:
    rng = np.random.default_rng(seed)
    if has_products(node):
        x = alone.operands[node.inputs[1]]
        rows, terms = x.size // x.shape[3], x.shape[3]
        # One term to a row; and then every term once, dealt out among the rows.
        single = np.arange(terms) == rng.integers(terms, size=(rows, 1))
        dealt = np.arange(terms) % min(rows, terms) == np.arange(rows)[:, None] % terms
        for chosen in (single, dealt):
            signs = np.where(chosen, rng.choice([-1, 1], chosen.shape), 0)
            yield alone.with_operands({node.inputs[1]: signs.astype(x.dtype).reshape(x.shape)})
    elif node.op == "FLASH_ATTN_EXT" and len(node.inputs) > 3 and node.inputs[3]:
        mask = alone.operands[node.inputs[3]]
        # One key to a query, whose value it must then give; and two, between which the scores decide.
        order = np.argsort(np.where(np.isfinite(mask), rng.random(mask.shape), np.inf), 3).argsort(3)
        for count in (1, 2):
            yield alone.with_operands({node.inputs[3]: np.where(order < count, mask, -np.inf).astype(mask.dtype)})


def narrow_faults(context: Context, nodes: Sequence[Kernel]) -> Iterator[Fault]:
    """The arithmetic that was proved and that the processor does not use too, each kind told once."""
    trace, by_kind = context.trace, dict[str, list[Kernel]]()
    for node in nodes:
        if node.arithmetic != Arithmetic() and (kind := kind_of(node, trace.call(node).values[0])):
            by_kind.setdefault(kind, []).append(node)

    def is_imprecise(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        call, (result,) = lone_call(subgraph, got)
        found = fit(call, result, context.precision[call.node])
        if not found.comparison.passes or not kind_of(kernel_of(under(call, found.arithmetic)), call.values[0]):
            return None  # it is right, or else has a fault, which is another matter
        return failing([compared(under(call, Arithmetic()), result, context.precision[call.node])])

    for kind, members in by_kind.items():
        first = members[0]
        failure = None if kind in context.options.allow else context.failure(trace.cut([first]), is_imprecise)
        if kind == "weak-formula":
            why, evidence = (
                cause("weak-formula", op=first.op, type="float32"),
                extent_of(failure.comparisons if failure else ()),
            )
        else:
            why = cause(kind if kind in _PROOFS else "format", format=kind, declared="float32")  # type: ignore[arg-type]
            proof = _PROOFS.get(kind, "unpacked" if first.arithmetic.steps else "residual")
            evidence = (cause(proof, format=kind, count=len(members)),)
        yield Fault("imprecise", kind, tuple(members), why, evidence, failure)
