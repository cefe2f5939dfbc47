"""Reaching the faults that the user's inputs do not: a dropped channel is invisible while a ReLU keeps it at zero."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, expose
from ulpine.graph.evaluate import declared_step, evaluate, typed
from ulpine.judge.checks.fusions import FusionSearch
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.context import Context
from ulpine.judge.faults import Fault, cause
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.node import Node
from ulpine.ops.traits import signature

# In units of the tensor's own size: zeros, ties of rounding, values near zero, and values far out in the tails.
_EDGES = np.array([0, 0, 0.5, 1, 1.5, 2.5, 1e-6, 1e-3, 10, 100])
_DEPTH = 10  # levels in a window, which overlaps the next by half

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


def check_stressed(context: Context, barred: Collection[Node]) -> Outcome:
    """Runs each distinct node on dense and edge values, and each window of nodes on dense ones."""
    trace, rng = context.trace, np.random.default_rng(context.options.seed)
    plan = FusionSearch(context, barred)
    distinct = {_demands(trace, node): node for node in reversed(plan.nodes)}
    probes = [
        probe for node in trace.in_order(distinct.values()) for probe in _probes(trace.cut([node]), rng, _dense, _edgy)
    ]
    windows = [window for phase in plan.phases(_DEPTH, _DEPTH // 2) for window in phase]
    probes += [probe for window in windows for probe in _probes(trace.window(window), rng, _dense)]
    faults: list[Fault] = []
    barred = set(barred)
    for index, (probe, got) in enumerate(zip(probes, context.target.replay_all(probes), strict=True)):
        context.options.progress("probing nodes", index, len(probes))
        if got is None or not barred.isdisjoint(probe.graph.nodes) or context.is_right(probe, [got]):
            continue
        inner = {**probe.feed, **evaluate(expose(probe.graph), probe.feed, declared_step)}
        values = {**trace.values, **{name: typed(value) for name, value in inner.items()}}
        search = FusionSearch(replace(context, trace=replace(trace, values=values)), barred)
        search.exhaust(probe.graph.nodes)
        faults += search.faults
        barred.update(node for fault in search.faults for node in fault.nodes)
    return Outcome.of(*(replace(fault, evidence=(*fault.evidence, cause("stress"))) for fault in faults))


def _demands(trace: Trace, node: Node) -> object:
    """Equal for nodes that make the same demands of a kernel. Nodes with weights of their own all differ."""
    values = ((name, *trace.values[name]) for name in node.reads)
    return signature(node), *(name if name in trace.static else (getattr(x, "shape", ()), t) for name, x, t in values)


def _probes(subgraph: Subgraph, rng: np.random.Generator, *draws: Draw) -> Iterator[Subgraph]:
    """The subgraph on new inputs of each kind, where the model itself stays finite on them."""
    for draw in draws:
        changed = {name: _like(x, draw(rng, x.shape), rng) for name, x in subgraph.feed.items() if _is_data(x)}
        if changed and _stays_finite(probe := subgraph.with_operands(changed)):
            yield probe


def _dense(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.asarray(rng.standard_normal(shape))


def _edgy(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.asarray(rng.choice(_EDGES, shape) * rng.choice([-1, 1], shape))


def _is_data(x: object) -> bool:
    """Floats and quantised values. Wider integers are indices and sizes, which have to stay as they are."""
    return isinstance(x, np.ndarray) and x.size > 4 and (is_float(x.dtype) or x.dtype in (np.int8, np.uint8))


def _like(x: Array, draw: Array, rng: np.random.Generator) -> Array:
    """The draw at the size of `x`, and positive if `x` is: the model may never give this node a negative value."""
    if not is_float(x.dtype):
        limits = np.iinfo(x.dtype)
        return rng.integers(limits.min, limits.max, x.shape, x.dtype, endpoint=True)
    sizes = np.abs(finite_part(x.astype(np.float64)))
    scale = 2.0 ** np.round(np.log2(np.median(sizes[sizes > 0]))) if sizes.any() else 1.0
    with np.errstate(over="ignore"):
        return np.asarray(scale * (np.abs(draw) if x.min() >= 0 else draw)).astype(x.dtype)


def _stays_finite(subgraph: Subgraph) -> bool:
    try:
        values = (*subgraph.feed.values(), *evaluate(subgraph.graph, subgraph.feed, declared_step).values())
    except NoReferenceError:
        return False
    return all(np.isfinite(x).all() for x in values if is_float_tensor(x))
