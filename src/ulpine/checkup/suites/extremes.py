"""Values at which a careless formula fails although the right result is an ordinary number."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from ulpine.checkup.case import Case, sketched
from ulpine.checkup.sketch import fed, node
from ulpine.checkup.suites.blocks import affine, noise
from ulpine.ops.samples import normal, uniform

_LOWEST = np.finfo(np.float32).min


def wide_ranges(rng: Generator) -> Iterator[Case]:
    group = "extreme values"
    sizes = np.geomspace(1e-8, 1e8, 129) * rng.uniform(0.8, 1.25, 129)
    wide = fed(np.concatenate([-sizes, [0], sizes]).astype(np.float32))
    for op in ("Tanh", "Sigmoid", "Erf", "Softplus", "Softsign", "Elu", "HardSwish", "Atan", "Asinh"):
        yield sketched(group, f"{op} from 1e-8 to 1e8", node(op, wide))
    yield sketched(group, "Mish from 1e-8 to 1e8", node("Mish", wide), opset=18)
    for form in ("none", "tanh"):
        yield sketched(group, f"Gelu ({form}) from 1e-8 to 1e8", node("Gelu", wide, approximate=form), opset=20)
    positive = fed((np.geomspace(1e-30, 1e30, 129) * rng.uniform(0.8, 1.25, 129)).astype(np.float32))
    for op in ("Log", "Sqrt", "Reciprocal"):
        yield sketched(group, f"{op} from 1e-30 to 1e30", node(op, positive))
    yield sketched(group, "Exp from -80 to 80", node("Exp", fed(uniform(rng, [257], -80, 80))))
    yield sketched(group, "Pow of negative bases", node("Pow", noise(rng, 33, 1), fed(np.arange(5, dtype=np.float32))))
    yield sketched(group, "Round at ties", node("Round", fed(np.arange(-8, 9, dtype=np.float32) / 2)))
    for op in ("Softmax", "LogSoftmax", "ReduceLogSumExp"):
        logits = fed(normal(rng, [2, 37]) + np.array([[500], [-500]], np.float32))
        yield sketched(group, f"{op} of logits near ±500", node(op, logits, **_last_axis(op)))


def _last_axis(op: str) -> dict[str, int | list[int]]:
    return {"axes": [-1]} if op.startswith("Reduce") else {"axis": -1}


def special_values(rng: Generator) -> Iterator[Case]:
    """The ends of float32, which a shader's source must spell exactly, and what lies beyond them."""
    group = "special values"
    lowest = fed(np.full((1, 2, 6, 6), _LOWEST, np.float32))
    yield sketched(group, "MaxPool of the lowest float32", node("MaxPool", lowest, kernel_shape=[3, 3], pads=[1] * 4))
    masked = fed(np.where([[True], [False]], -np.inf, normal(rng, [2, 9])).astype(np.float32))
    yield sketched(group, "ReduceMax of only -inf", node("ReduceMax", masked, axes=[1]))
    for name, mask in (("-inf", -np.inf), ("the lowest float32", _LOWEST)):
        logits = fed(np.where(np.tri(9, 300, dtype=bool), normal(rng, [9, 300]), mask).astype(np.float32))
        yield sketched(group, f"Softmax masked by {name}", node("Softmax", logits))
    odd = fed(np.array([np.nan, np.inf, -np.inf, 0, 1, _LOWEST], np.float32))
    for op in ("IsNaN", "IsInf"):
        yield sketched(group, op, node(op, odd))
    for op in ("Equal", "GreaterOrEqual"):
        yield sketched(group, f"{op} with NaN", node(op, odd, odd))
    yield sketched(group, "Where that avoids NaN", node("Where", fed(np.arange(6) > 2), odd, noise(rng, 6)))
    x = noise(rng, 67)
    for constant in (1.2345678e-12, 0.33333334, 1.2345678e30):
        yield sketched(group, f"Mul by the constant {constant}", x * constant)
    yield sketched(group, "LeakyRelu with a tiny slope", node("LeakyRelu", x, alpha=1.2345678e-10))
    faint = fed(normal(rng, [3, 67], scale=1e-6))
    yield sketched(group, "a tiny epsilon", node("LayerNormalization", faint, *affine(rng, 67), epsilon=1e-12))


def cancellation(rng: Generator) -> Iterator[Case]:
    """A variance taken as the mean square less the squared mean is lost when the mean is large."""
    group, x = "large means", fed(1000 + normal(rng, [2, 4, 8, 33]))
    yield sketched(group, "LayerNormalization", node("LayerNormalization", x, *affine(rng, 33)))
    yield sketched(group, "InstanceNormalization", node("InstanceNormalization", x, *affine(rng, 4)))
    yield sketched(group, "GroupNormalization", node("GroupNormalization", x, *affine(rng, 4), num_groups=2), opset=21)


def half_precision(rng: Generator) -> Iterator[Case]:
    """Operands and results that float16 holds, with sums and squares between them that it does not."""
    group = "float16"
    terms, ones = fed(uniform(rng, [5, 4096], 0.5, 1.5, np.float16)), np.ones(4096, np.float16)
    yield sketched(group, "a long ReduceSum", node("ReduceSum", terms, [1]))
    yield sketched(group, "a long MatMul", terms @ uniform(rng, [4096, 8], 0.5, 1.5, np.float16))
    large = fed(normal(rng, [3, 4096], np.float16, scale=300))
    yield sketched(group, "LayerNormalization of large values", node("LayerNormalization", large, ones))
    yield sketched(group, "ReduceL2 of large values", node("ReduceL2", large, axes=[1]))
    bright = fed(uniform(rng, [1, 3, 64, 64], 50, 150, np.float16))
    yield sketched(group, "GlobalAveragePool of large values", node("GlobalAveragePool", bright))


def large_integers(rng: Generator) -> Iterator[Case]:
    """Integers that a detour through float32 would round."""
    group = "large integers"
    left, right = (fed(rng.integers(2**24, 2**29, 37, np.int32)) for _ in range(2))
    small = fed(rng.integers(1, 10, 37, np.int32) * rng.choice(np.array([-1, 1], np.int32), 37))
    yield sketched(group, "Add", left + right)
    yield sketched(group, "Max", node("Max", left, right))
    yield sketched(group, "Div", left / small)
    yield sketched(group, "Mod", node("Mod", left, small))
    yield sketched(group, "ReduceSum", node("ReduceSum", fed(rng.integers(2**20, 2**25, (5, 37), np.int32)), [1]))
    yield sketched(group, "int64 CumSum past 2^31", node("CumSum", fed(rng.integers(2**28, 2**29, 37)), 0))


FAMILIES = (wide_ranges, special_values, cancellation, half_precision, large_integers)
