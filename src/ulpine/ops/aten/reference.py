"""The record of any aten call: its exact results, with bounds that follow from its rule or its formula."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpine.errors import NoReferenceError
from ulpine.numerics.compare import finite_part, magnitude
from ulpine.numerics.formats import FLOAT32, Array, DType, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten import schema
from ulpine.ops.aten.interpreter import Interpreter, rule_of
from ulpine.ops.aten.invocation import Invocation, results_of
from ulpine.ops.aten.promotion import as_type, unrounded
from ulpine.ops.aten.rule import Choice
from ulpine.ops.record import Call, Result, Value
from ulpine.ops.term import Bound, Term, ancestry

_FAMILIES = (
    "attention compounds functions indexing linalg movement norms optimisers pointwise pools products randomness "
    "ranking recurrent reductions resampling spectral"
)
for _family in _FAMILIES.split():
    importlib.import_module(f"{__package__}.{_family}")

# The user's functions, by the name of a custom operator.
REGISTERED: dict[str, Callable[..., Any]] = {}
# A kernel need not take a compound operator's steps. Another order is as if its operands were off by this many u.
_REORDERED = 2
_FAINTEST = 1e-17  # of the largest bound
# Besides those that move data, these operators' rules hold for complex numbers.
_COMPLEX = (
    *("add", "sub", "mul", "neg", "abs", "angle", "sgn", "sum", "eq", "ne", "where", "complex", "polar", "zeros"),
    *("cat", "stack", "slice_backward", "select_backward", "_conj_physical", "_fft_r2c", "_fft_c2c", "_fft_c2r"),
)
# Results that are a kernel's own scratch data, by their position.
_SCRATCH = {"log_sigmoid_forward": 1, "multilabel_margin_loss_forward": 1}


def reference(invocation: Invocation, call: Call) -> list[Result]:
    interpreter = Interpreter()
    if any(dtype.is_complex for dtype in (*invocation.dtypes, *(slot.dtype for slot in invocation.slots))):
        _require_complex_rule(invocation)
    try:
        with torch._C._DisableAutocast(), torch.no_grad():
            outputs = _outputs(interpreter, invocation, call)
    except (NoReferenceError, MemoryError):
        raise
    except Exception as error:  # a decomposition refuses its operands with whatever exception it likes
        raise NoReferenceError(f"its reference fails: {type(error).__name__}: {error}".splitlines()[0]) from error
    if all(y is None for y in outputs):
        raise NoReferenceError("it has no result that is specified")
    rule = rule_of(invocation.op)
    is_plain = not interpreter.is_compound and (rule is None or rule.typing in ("promoted", "float"))
    formula = _Formula(call, interpreter.is_compound, is_plain, invocation.has_products)
    results = []
    for index, (y, dtype) in enumerate(zip(outputs, invocation.dtypes, strict=True)):
        # The type that promotion gives is certain. Those of other results vary with the kernel, and are taken from it.
        due = y.dtype if is_plain and rule and y.dtype.is_floating_point and dtype.is_floating_point else dtype
        term = None if y is None else unrounded(as_type(interpreter.term(y), y.dtype, due), due)
        results.append(formula.result(index, term, schema.numpy_type(due)))
    return results


def _outputs(interpreter: Interpreter, invocation: Invocation, call: Call) -> list[Any]:
    op, defaults = invocation.op, schema.defaults_of(invocation.op)
    if schema.base_name(op).startswith("as_strided"):
        _require_plain_layouts(invocation)
    operands = [
        interpreter.stand_in(Term(_as_held(call.tensor(slot.index)), operand=slot.index), slot.dtype)
        for slot in invocation.slots
    ]
    # A setting that the judge took out of the node's attributes goes back to its default.
    kept = {slot.name for slot in invocation.slots} | call.node.attrs.keys() | schema.PLACEMENT
    arguments = {k: v for k, v in invocation.bound(operands).items() if k in kept or k not in defaults}
    if "device" in arguments:
        arguments["device"] = torch.device("cpu")
    own = REGISTERED.get(schema.name_of(op))
    results = results_of(op, interpreter.follow(own, op, arguments) if own else interpreter.apply(op, arguments))
    return invocation.outputs(results[: _SCRATCH.get(schema.base_name(op))], operands)


def _require_complex_rule(invocation: Invocation) -> None:
    rule, name = rule_of(invocation.op), schema.base_name(invocation.op)
    if invocation.draws or not (name in _COMPLEX or (rule and rule.typing == "like")):
        raise NoReferenceError("it is not known for complex numbers")


def _require_plain_layouts(invocation: Invocation) -> None:
    layout = invocation.slots[0].layout
    if layout.offset or not layout.is_dense or layout.order != sorted(layout.order):
        raise NoReferenceError("it reads the storage around its operand")


def _as_held(x: Array) -> Array:
    return x.astype(np.complex128) if x.dtype.kind == "c" else np.asarray(x)


@dataclass(frozen=True, eq=False)
class _Formula:
    call: Call
    is_compound: bool
    is_plain: bool  # one step of IEEE arithmetic, which settles what becomes of NaN and infinity
    has_products: bool

    def result(self, index: int, term: Term | None, dtype: DType) -> Result:
        if term is None:
            return Result(np.zeros((), dtype), dtype=dtype, choose=lambda got: np.asarray(got[index]))
        value, steps = np.asarray(term.value), ancestry(term)
        rounds = any(step.slack for step in steps)

        def choose(got: Sequence[Value]) -> Array:
            if isinstance(term, Choice):
                chosen = np.asarray(term.choose(got if term.takes_all else got[index]))
                return chosen if is_float(dtype) else chosen.astype(dtype)
            return self._beyond_range(np.asarray(got[index]), value, steps, dtype)

        return Result(
            value,
            partial(self._slack, term, dtype) if rounds else None,
            lambda errors: np.broadcast_to(term.bound(None, errors), value.shape),
            dtype,
            choose if isinstance(term, Choice) or (rounds and is_float(dtype)) else None,
        )

    def _slack(self, term: Term, dtype: DType, r: Rounding) -> Bound:
        if dtype.kind == "c":  # the judge has no format for those, and takes that of a real operand or float32
            r = Rounding.declared(format_of(dtype), lenient=r.lenient)
        floats = (x if self.is_compound and _is_float(x) else None for x in self.call.values)
        bound = term.bound(r, [None if x is None else _REORDERED * r.u * _sizes(x) for x in floats])
        if dtype.kind == "c":  # no allowance adds the last rounding of those
            bound = bound + 2 * r.u * np.abs(term.value) + r.step.tiny
        if self.is_compound:  # products carry errors in float32, where the squares of the faintest are lost
            bound = bound + _FAINTEST * magnitude(np.asarray(bound))
        is_known = not np.size(bound) or not np.isnan(np.max(bound))
        return bound if is_known else np.where(np.isnan(bound), np.inf, bound)

    def _beyond_range(self, got: Array, value: Array, steps: Sequence[Term], dtype: DType) -> Array:
        """What becomes of NaN and infinity in a formula of several steps depends on their order."""
        if got.shape != value.shape or (_is_finite(got) and (self.is_plain or _is_finite(value))):
            return value
        largest = max(format_of(dtype).largest, FLOAT32.largest)
        overflows = any(_is_float(step.value) and magnitude(step.value) > largest for step in steps[:-1])
        if self.is_plain:
            return np.where(np.isfinite(got) | (not overflows), value, got)
        operands = [x for x in self.call.values if _is_float(x)]
        has_nan = [bool(np.isnan(x).any()) for x in operands]
        spreads = overflows or any(has_nan) or any((x == np.inf).any() for x in operands)
        # A NaN in the first operand alone has to show. One that meets padding or a mask may never be read.
        must_show = not self.has_products and has_nan[:1] == [True] and not any(has_nan[1:])
        may_hide = not must_show and not all(map(_is_finite, operands))
        is_open = np.where(np.isfinite(got), np.isnan(value) & may_hide, ~np.isfinite(value) | spreads)
        return np.where(is_open, got, value)


def _is_float(x: Value) -> bool:
    return isinstance(x, np.ndarray) and is_float(x.dtype)


def _is_finite(x: Array) -> bool:
    return bool(np.isfinite(x).all())


def _sizes(x: Array) -> Array:
    return finite_part(np.abs(x.astype(np.float64)))
