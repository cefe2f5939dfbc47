"""Recognising attention among fused groups: a product, any elementwise steps, a softmax, and another product."""

from __future__ import annotations

from collections.abc import Mapping

from ulpine.engine.groups import Attention, Group
from ulpine.engine.ir.functions import is_nan
from ulpine.engine.ir.index import variable
from ulpine.engine.ir.scalar import SELECT, Apply, Literal, Load, Scalar
from ulpine.engine.ir.tensor import Contraction, Map, Softmax, Tensor
from ulpine.engine.layout import Layouts


def recognise(second: Tensor, home: Mapping[Tensor, Group], layouts: Layouts) -> Attention | None:
    """The groups behind the left operand of `second`, if each of its rows is the softmax of a row of a product."""
    if not isinstance(second, Contraction):
        return None
    *_, key = at = tuple(map(variable, ("batch", "row", "column"), second.left.shape))
    read = second.left.at(at)
    weights = before_nan_guard(read)
    if (
        not isinstance(read, Load)
        or not isinstance(weights, Load)
        or not isinstance(softmax := weights.tensor, Softmax)
    ):
        return None
    scores = softmax.scores.at(weights.point)
    if not isinstance(scores, Load) or scores.tensor not in home:
        return None
    scoring = home[scores.tensor]
    if not isinstance(scoring.root, Contraction) or scoring.attention or scoring.coordinates != at:
        return None
    along_keys = [(weights.point[axis], softmax.shape[axis]) for axis in softmax.over] == [(key, key.high + 1)]
    aligned = layouts.address(scores.tensor, scores.point) is scoring.anchors[scores.tensor][0]
    found = Attention(scoring, scores.tensor, home[softmax], read.tensor, forgiving=weights is not read)
    return found if along_keys and aligned else None


def _formula(read: Scalar) -> Scalar | None:
    return read.tensor.element(read.point) if isinstance(read, Load) and isinstance(read.tensor, Map) else None


def before_nan_guard(read: Scalar) -> Scalar:
    """x, if the element that is read is `where(is_nan(x), 0, x)`; otherwise that element."""
    guard = _formula(read)
    if not isinstance(guard, Apply) or guard.form != SELECT:
        return read
    kept, replacement, condition = guard.operands
    test = _formula(condition)
    if not isinstance(test, Apply) or test.form is not is_nan:
        return read
    tested = test.operands[0]
    if not (isinstance(kept, Load) and isinstance(tested, Load) and isinstance(replacement, Literal)):
        return read
    return kept if (kept.tensor, kept.point, replacement.value) == (tested.tensor, tested.point, 0) else read
