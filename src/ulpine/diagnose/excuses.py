"""Honest arithmetic that can exceed a node's allowance. Each excuse is a hypothesis that the backend has to pass.

Widening the allowance for them would hide small faults in every model. Instead the error must stay within the bound
of the hypothesis, and must vanish when the node is rerun on operands on which that arithmetic would be harmless.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import numpy_helper, parser

from ulpine.diagnose.arithmetic import declared_format, summed_axis
from ulpine.diagnose.bench import Bench, Failure, lone_call
from ulpine.diagnose.precision import NARROW_FORMATS, is_varied
from ulpine.diagnose.ruling import Ruling, passes, rule, worst_of
from ulpine.diagnose.window import rule_blurred
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece, expose, static_names
from ulpine.graph.evaluate import call_of, declared_step, evaluate, stored, typed
from ulpine.graph.proto import from_proto
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import BFLOAT16, FLOAT16, Array, is_float
from ulpine.ops import compute, has_products
from ulpine.ops.record import Call, Result

# The transforms of Winograd F(4×4, 3×3) scale values by up to 100 and back; cuDNN stays far inside this margin.
_TRANSFORM_GAIN = 4
_PROBES = 8  # a wrong value fits a format's rounding by chance once in a hundred at most
_NUDGE = 2.0**-18  # 64 roundings of float32, which move one operand in a thousand across a step of bf16
_UNMOVED = 0.75  # of the elements that ought to move; in float32 next to none stay
# A narrow sum that overflows or stalls ruins its result: an error past this share of the range is no imprecision.
RUINED = 0.25
# Matrix products with a rounded result. MatMulInteger's is exact, so nothing excuses an error in it.
_MATRIX_PRODUCTS = {"MatMul", "Gemm", "MatMulNBits", "MatMulBnb4"}
_MATRIX_PRODUCTS |= {"QLinearMatMul", "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}


@dataclass(frozen=True)
class Excuse:
    note: str
    ruling: Ruling
    imprecise: bool = False  # true arithmetic, but in fewer bits than a user may expect
    proved: bool = True  # at this node; otherwise it merely fits a format that was proved on another


def excuse(bench: Bench, failure: Failure) -> Excuse | None:
    """What explains a lone node's excess error, if anything does."""
    rng = np.random.default_rng(bench.seed)
    hypotheses = (
        _narrower_format,
        _roundings_in_step,
        _transformed_convolution,
        _format_of_plain_product,
        _float16_accumulator,
    )
    excused = next(filter(None, (hypothesis(bench, failure, rng) for hypothesis in hypotheses)), None)
    return excused or int8_activations(bench, failure)


def vanishes(bench: Bench, probe: Piece) -> bool:
    """Whether the backend runs this variant of a failing piece, and gets it right."""
    attempts = bench.attempts(probe)
    try:
        return bool(attempts) and not any(bench.is_wrong(probe, outputs) for outputs in attempts)
    except NoReferenceError:
        return False


def _narrower_format(bench: Bench, failure: Failure, rng: np.random.Generator) -> Excuse | None:
    """A narrower format, for a result with too few values to prove one: it must fit on fresh operands as well."""
    if not is_float(worst_of(failure.ruling).got.dtype) or is_varied(worst_of(failure.ruling).got):
        return None
    probes = [_level(failure.piece, rng) for _ in range(_PROBES)]
    runs = [(failure.piece, failure.got), *((probe, got) for probe in probes for got in bench.attempts(probe)[:1])]
    for format in NARROW_FORMATS if len(runs) > _PROBES else ():
        assumed = replace(bench, arithmetic=bench.arithmetic.declared.knowing(format), proofs={})
        standings = [assumed.stand(*lone_call(*run), run[0].graph.weights) for run in runs]
        proved = [standing for standing in standings if standing.proved and standing.format == format.name]
        if standings[0].proved and len(proved) > _PROBES // 2 and all(s.status != "suspect" for s in standings):
            bench.arithmetic = bench.arithmetic.knowing(format)
            return Excuse(format.name, standings[0].ruling, imprecise=True)
    return None


def _format_of_plain_product(bench: Bench, failure: Failure, rng: np.random.Generator) -> Excuse | None:
    """A format inside a compound node, such as an LSTM, whose residual no rounding of the operands can collapse.

    In most models another node proves the format. Where none has, a MatMul is run for that purpose.
    """
    if bench.arithmetic.storage:
        return None
    call, got = lone_call(failure.piece, failure.got)
    result, static = compute(call)[0], failure.piece.graph.weights
    has_sum = np.any(_allowance(bench, call, result, accumulator=FLOAT16) > _allowance(bench, call, result))
    if not has_sum:
        return None
    if not passes(rule_blurred(call, got, bench.arithmetic.knowing(BFLOAT16), static)):  # the coarsest saves a run
        return None
    plain, assumed = _plain_product(rng), replace(bench, proofs={})
    for outputs in bench.attempts(plain)[:1]:
        assumed.is_wrong(plain, outputs)
    if not assumed.proofs or (standing := assumed.stand(call, got, static)).status != "imprecise":
        return None
    if is_float(call.values[0].dtype) and not _is_coarse(bench, failure, rng):  # the backend may spare it the format
        return None
    bench.arithmetic = assumed.arithmetic
    return Excuse(standing.format, standing.ruling, imprecise=True, proved=False)


def _is_coarse(bench: Bench, failure: Failure, rng: np.random.Generator) -> bool:
    """Whether the node shows fewer bits itself: in its result, or by ignoring the last bits of its first operand."""
    failed, (call, _) = worst_of(failure.ruling), lone_call(failure.piece, failure.got)
    if BFLOAT16.holds(failed.got) and is_varied(failed.got):
        return True
    x = call.values[0]
    for changed in (x * (1 + _NUDGE * rng.uniform(-1, 1, x.shape)), BFLOAT16.round(x)):
        probe = failure.piece.with_operands({call.node.inputs[0]: changed.astype(x.dtype)})
        moves = evaluate(probe.graph, probe.feed, declared_step)[failed.name] != stored(failed.exact, failed.dtype)
        for outputs in bench.attempts(probe)[:1] if moves.any() else ():
            again = np.asarray(outputs.get(failed.name))
            if again.shape == moves.shape and np.mean((again == failed.got)[moves]) > _UNMOVED:
                return True
    return False


def _plain_product(rng: np.random.Generator) -> Piece:
    x, w = rng.standard_normal((2, 32, 32), np.float32)
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> plain (float[32,32] x) => (float[32,32] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    return Piece(from_proto(model), {"x": x})


def _roundings_in_step(bench: Bench, failure: Failure, rng: np.random.Generator) -> Excuse | None:
    ruling = _within(failure, partial(_allowance, bench, in_step=True))
    if ruling and vanishes(bench, _level(failure.piece, rng)):
        return Excuse("within the worst case of roundings that add up in step, and right on random operands", ruling)
    return None


def _transformed_convolution(bench: Bench, failure: Failure, rng: np.random.Generator) -> Excuse | None:
    call, _ = lone_call(failure.piece, failure.got)
    if call.node.op not in ("Conv", "ConvTranspose") or max(call.values[1].shape[2:]) == 1:
        return None
    loudest = _at_loudest(call)
    ruling = _within(failure, lambda *_: _TRANSFORM_GAIN * _allowance(bench, loudest, compute(loudest)[0]))
    if ruling and vanishes(bench, _level(failure.piece, rng)):
        return Excuse("a Winograd or FFT kernel: the error follows the neighbours' size, not on level inputs", ruling)
    return None


def _float16_accumulator(bench: Bench, failure: Failure, rng: np.random.Generator) -> Excuse | None:
    call, _ = lone_call(failure.piece, failure.got)
    result = compute(call)[0]
    if FLOAT16 not in (declared_format(call, result), bench.arithmetic.storage) or not _sums(bench, call, result):
        return None
    ruling = _within(failure, partial(_allowance, bench, accumulator=FLOAT16))
    if ruling and worst_of(ruling).error <= RUINED and vanishes(bench, _on_whole_numbers(failure.piece, rng)):
        bench.arithmetic = replace(bench.arithmetic, accumulator=FLOAT16)
        return Excuse("float16-accumulation", ruling, imprecise=True)
    return None


def int8_activations(bench: Bench, failure: Failure) -> Excuse | None:
    """A product with quantised weights, for which the runtime quantises the activations too, to use an integer kernel.

    The piece may also hold the nodes that unpack the weights. The product is held to 8 bits from then on.
    """
    piece = failure.piece
    *makers, last = piece.graph.nodes
    if last.op not in _MATRIX_PRODUCTS or last in bench.arithmetic.quantising or last.inputs[0] not in piece.feed:
        return None
    static = static_names(piece.graph)
    has_codes = any(x.dtype.itemsize == 1 and x.ndim for x in piece.graph.weights.values())
    if not has_codes or not all(static.issuperset(node.writes) for node in makers):
        return None
    values = {**piece.operands, **evaluate(expose(piece.graph), piece.feed, declared_step)}
    call = call_of(last, {name: typed(value) for name, value in values.items()})
    assumed = bench.arithmetic.with_wide_sums.quantising_at(last)
    ruling = rule_blurred(call, [failure.got.get(name) for name in last.outputs], assumed, static)
    probes = (piece.with_operands({last.inputs[0]: x}) for x in _exact_in_int8(call, bench.seed))
    if not (passes(ruling) and all(vanishes(bench, probe) for probe in probes)):
        return None
    bench.arithmetic = bench.arithmetic.quantising_at(last)
    return Excuse("int8", ruling, imprecise=True)


def _exact_in_int8(call: Call, seed: int) -> list[Array]:
    """Activations that no choice of scale rounds: zero and one other value, or one code to a row.

    Between them they reach every channel and both signs, and a code other than the zero point.
    """
    x = call.values[0]
    if is_float(x.dtype):
        ones = np.random.default_rng(seed).integers(0, 2, x.shape)
        return [ones.astype(x.dtype), (ones - 1).astype(x.dtype)]
    return [np.broadcast_to(end(x, summed_axis(call), keepdims=True), x.shape).copy() for end in (np.min, np.max)]


def _within(failure: Failure, bound: Callable[[Call, Result], Array | float]) -> Ruling | None:
    ruling = rule(*lone_call(failure.piece, failure.got), bound)
    return ruling if passes(ruling) else None


def _allowance(bench: Bench, call: Call, result: Result, **assumed: Any) -> Array | float:
    """The node's allowance, with some fields of its `Rounding` assumed otherwise."""
    return result.allowance(replace(bench.arithmetic.with_wide_sums.rounding(call, result), **assumed))


def _sums(bench: Bench, call: Call, result: Result) -> bool:
    """Whether the node has a long sum in it: nothing else has an allowance that grows if roundings fall in step."""
    if has_products(call.node):
        return True
    return bool(np.any(_allowance(bench, call, result, in_step=True) > _allowance(bench, call, result)))


def _at_loudest(call: Call) -> Call:
    """The call with each input plane and each filter at its largest magnitude throughout."""
    values = list(call.values)
    for index in (0, 1):
        size = np.abs(call[index])
        values[index] = np.broadcast_to(size.max(tuple(range(2, size.ndim)), keepdims=True), size.shape)
    return replace(call, values=values)


def _floats(operands: dict[str, Array]) -> dict[str, Array]:
    return {name: x for name, x in operands.items() if isinstance(x, np.ndarray) and is_float(x.dtype) and x.size > 1}


def _level(piece: Piece, rng: np.random.Generator) -> Piece:
    """The piece on inputs of one size and no pattern. The weights stay, so that a fault that needs them stays too."""
    inputs = _floats(dict(piece.feed)) or dict(list(_floats(piece.operands).items())[:1])
    level = {name: (magnitude(x) or 1) * rng.uniform(-1, 1, x.shape) for name, x in inputs.items()}
    return piece.with_operands({name: x.astype(inputs[name].dtype) for name, x in level.items()})


def _on_whole_numbers(piece: Piece, rng: np.random.Generator) -> Piece:
    """The piece on operands of −1, 0 and 1, whose partial sums even float16 holds exactly."""
    operands = _floats(piece.operands if has_products(piece.graph.nodes[0]) else dict(piece.feed))
    return piece.with_operands({name: rng.integers(-1, 2, x.shape).astype(x.dtype) for name, x in operands.items()})
