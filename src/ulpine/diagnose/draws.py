"""A random node that draws wrongly. No stored value is the right one, so its repro compares distributions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulpine.diagnose.bench import Bench, Failure, Outputs, is_single, lone_call
from ulpine.diagnose.explain import explain_values
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.repro_checks import disparity
from ulpine.diagnose.ruling import Comparison, Ruling, worst_of
from ulpine.graph.cut import Piece
from ulpine.numerics.formats import Array
from ulpine.ops import record_of

# A disparity scatters by 0.15 from draw to draw, so one of this size exceeds 1 whenever the script is run.
_PLAIN = 1.75
_SAMPLES = 2**13  # enough to show shares that are off by an eighth


def is_draw(piece: Piece) -> bool:
    """Whether the piece is one node that draws random numbers."""
    record = record_of(piece.graph.nodes[0]) if is_single(piece) else None
    return bool(record and record.random and record.random(lone_call(piece, {})[0]))


def draw_fault(bench: Bench, failure: Failure) -> Fault:
    """The fault of a random node that fails alone. It has a repro if its values, in any order, show it plainly."""

    def is_plainly_wrong(piece: Piece, got: Outputs) -> Ruling | None:
        ruling = bench.is_wrong(piece, got)
        return ruling if ruling and any(map(_is_plain, ruling)) else None

    (node,), failed = failure.piece.graph.nodes, worst_of(failure.ruling)
    pattern, cause = explain_values(failed)
    if pattern not in ("shape", "factor"):  # any other pattern is against a draw that the backend need not have made
        pattern, cause = "distribution", f"its draws do not follow the distribution that {node.op} asks for"
    evidence = (
        f"Its draw: {_moments(failed.got)}. A right draw: {_moments(failed.exact)}.",
        "It fails when run alone too.",
    )
    shown = next(filter(None, (bench.trial(piece, is_plainly_wrong) for piece in _variants(failure.piece))), None)
    return Fault("wrong", "node", (node,), cause, evidence, shown, pattern)


def _is_plain(comparison: Comparison) -> bool:
    return comparison.misshapen or disparity(comparison.got, comparison.exact, comparison.allowance) > _PLAIN


def _variants(piece: Piece) -> Iterator[Piece]:
    """The piece, and then with many elements that are all drawn alike: opposite errors may cancel in a mixture."""
    yield piece
    for name in piece.graph.nodes[0].inputs[:1]:
        x = piece.operands[name]
        if x.ndim and x.size:
            shape = (len(x) * -(-_SAMPLES // x.size), *x.shape[1:])
            yield from (piece.with_operands({name: np.full(shape, level, x.dtype)}) for level in (x.max(), x.min()))


def _moments(draw: Array) -> str:
    values = draw.astype(np.float64)
    if not values.size:
        return "empty"
    return f"mean {values.mean():.4g}, deviation {values.std():.4g}, from {values.min():.4g} to {values.max():.4g}"
