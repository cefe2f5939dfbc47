"""Reaching the faults that the user's inputs do not: a dropped channel is invisible while a ReLU keeps it at zero."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.localise import Search
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.judge.options import Progress
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.node import Node

# In units of the tensor's own size: zeros, ties of rounding, values near zero, and values far out in the tails.
_EDGES = np.array([0, 0, 0.5, 1, 1.5, 2.5, 1e-6, 1e-3, 10, 100])


def thorough_faults(bench: Bench, audit: Audit, search: Search, progress: Progress) -> list[Fault]:
    """Runs each distinct node on dense and edge values, and each window of nodes on its own and on dense inputs."""
    search.sweep(progress, [*search.windows(), *search.combs()])
    known = len(search.faults)
    rng = np.random.default_rng(bench.seed)
    distinct: dict[object, Node] = {}
    for node in search.order:
        if node not in search.barred:
            distinct.setdefault(_signature(audit, node), node)
    for index, node in enumerate(distinct.values()):
        progress("probing nodes", index, len(distinct))
        for probe in _probes(audit.cut([node]), rng, _dense, _edgy):
            if node not in search.barred and (failure := bench.trial(probe, bench.is_wrong)):
                search.accuse(failure)
    windows = search.windows()
    for index, window in enumerate(windows):
        progress("probing groups of nodes", index, len(windows))
        rest = [node for node in window if node not in search.barred]
        for probe in _probes(audit.cut(rest), rng, _dense) if rest else ():
            if bench.trial(probe, bench.is_wrong):
                search.on(probe).exhaust(rest)
    probed, search.faults[known:] = search.faults[known:], []
    seen = "It shows on the dense and edge values of a thorough check, not on the given inputs."
    return [replace(fault, evidence=(*fault.evidence, seen)) for fault in probed]


def _signature(audit: Audit, node: Node) -> object:
    """Equal for nodes that make the same demands of a kernel. Nodes with weights of their own all differ."""
    operands = tuple(
        name if name in audit.static else (np.shape(audit.values[name][0]), audit.values[name][1])
        for name in node.reads
        if not isinstance(audit.values[name][0], list)
    )
    return node.op, operands, tuple(attribute.SerializeToString() for attribute in node.proto.attribute)


def _probes(
    piece: Piece, rng: np.random.Generator, *kinds: Callable[[np.random.Generator, tuple[int, ...]], Array]
) -> Iterator[Piece]:
    """The piece on new inputs of each kind, where the model itself stays finite on them."""
    for kind in kinds:
        changed = {name: _like(x, kind(rng, x.shape), rng) for name, x in piece.feed.items() if _is_data(x)}
        if changed and _stays_finite(probe := piece.with_operands(changed)):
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


def _stays_finite(piece: Piece) -> bool:
    try:
        values = (*piece.feed.values(), *evaluate(piece.graph, piece.feed, declared_step).values())
    except NoReferenceError:
        return False
    return all(np.isfinite(x).all() for x in values if isinstance(x, np.ndarray) and is_float(x.dtype))
