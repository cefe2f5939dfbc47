"""The layers that random graphs are made of. Each takes a sketch and a tensor's name, and gives its result's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from benchmarks.random_graphs.sketch import Sketch

Block = Callable[[Sketch, str], str]


def dense(s: Sketch, x: str, width: int = 0, gain: float = 1.0) -> str:
    *leading, depth = s.shape(x)
    width = width or depth
    w = s.normal(depth, width, spread=gain / s.level(x) / math.sqrt(depth))
    if len(leading) == 1 and s.chance(0.7):
        return s.add("Gemm", x, w.T, s.normal(width, spread=0.3), transB=1)
    y = s.add("MatMul", x, w)
    return s.add("Add", y, s.normal(width, spread=0.3)) if s.chance(0.6) else y


def conv(s: Sketch, x: str, channels: int = 0, gain: float = 1.0, stride: int = 1) -> str:
    depth = s.shape(x)[1]
    channels = channels or depth
    kernel, dilation = s.pick([(1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2)])
    group = depth if channels == depth and kernel > 1 and s.chance(0.3) else 1
    shape = (channels, depth // group, kernel, kernel)
    w = s.normal(*shape, spread=gain / s.level(x) / math.sqrt(math.prod(shape[1:])))
    bias = [s.normal(channels, spread=0.3)] if s.chance(0.7) else []
    pads = [kernel // 2 * dilation] * 4
    return s.add("Conv", x, w, *bias, pads=pads, strides=[stride] * 2, dilations=[dilation] * 2, group=group)


def linear(s: Sketch, x: str, size: int = 0, gain: float = 1.0) -> str:
    return (conv if len(s.shape(x)) == 4 else dense)(s, x, size, gain)


def _features(s: Sketch, x: str) -> int:
    return s.shape(x)[1 if len(s.shape(x)) == 4 else -1]


def gelu(s: Sketch, x: str) -> str:
    form = s.pick(["none", "tanh", "spelled erf", "spelled erf", "spelled tanh"])
    if not form.startswith("spelled"):
        return s.add("Gelu", x, approximate=form)
    with s.pattern():
        if form == "spelled erf":
            curve = s.add("Erf", s.add("Div", x, math.sqrt(2)))
        else:
            cubic = s.add("Add", x, s.add("Mul", s.add("Pow", x, 3.0), 0.044715))
            curve = s.add("Tanh", s.add("Mul", cubic, math.sqrt(2 / math.pi)))
        return s.add("Mul", s.add("Mul", x, s.add("Add", curve, 1.0)), 0.5)


def activation(s: Sketch, x: str) -> str:
    match s.pick(["Relu", "Relu", "LeakyRelu", "gelu", "gelu", "gelu", "silu", "mish"]):
        case "gelu":
            return gelu(s, x)
        case "silu":
            return s.add("Mul", x, s.add("Sigmoid", x))
        case "mish":
            return s.add("Mul", x, s.add("Tanh", s.add("Softplus", x)))
        case op:
            return s.add(op, x)


def activated(s: Sketch, x: str) -> str:
    return activation(s, linear(s, x))


def saturated(s: Sketch, x: str) -> str:
    """With a large gain, most elements lie where the function is flat."""
    x = linear(s, x, gain=s.pick([1, 3, 8]))
    match s.pick(["Tanh", "Sigmoid", "Clip", "HardSwish", "HardSigmoid", "Softmax"]):
        case "Clip":
            return s.add("Clip", x, *s.pick([(0.0, 6.0), (-1.0, 1.0)]))
        case "Softmax":
            return s.add("Softmax", x, axis=1 if len(s.shape(x)) == 4 else -1)
        case op:
            return s.add(op, x)


def norm(s: Sketch, x: str) -> str:
    size = _features(s, x)
    scale, bias = s.normal(size, mean=1, spread=0.2), s.normal(size, spread=0.2)
    if len(s.shape(x)) == 4:
        if s.chance(0.3):
            return s.add("InstanceNormalization", x, scale, bias)
        variance = s.level(x) ** 2 * s.rng.uniform(0.5, 1.5, size)
        return s.add("BatchNormalization", x, scale, bias, s.normal(size, spread=0.2), variance)
    form = s.pick(["node", "node", "layer", "layer", "rms"])
    if form == "node":
        return s.add("LayerNormalization", x, scale, bias)
    with s.pattern():
        if form == "layer":
            x = s.add("Sub", x, s.add("ReduceMean", x, [-1]))
        square = s.add("Pow", x, 2.0) if s.chance(0.7) else s.add("Mul", x, x)
        deviation = s.add("Sqrt", s.add("Add", s.add("ReduceMean", square, [-1]), 1e-5))
        y = s.add("Mul", s.add("Div", x, deviation), scale)
        return s.add("Add", y, bias) if form == "layer" else y


def residual(s: Sketch, x: str) -> str:
    size = _features(s, x)
    inner = norm(s, x) if s.chance(0.5) else x
    hidden = activation(s, linear(s, inner, size * s.pick([1, 2])))
    return s.add("Add", x, linear(s, hidden, size, gain=s.pick([0.3, 1])))


def gated(s: Sketch, x: str) -> str:
    return s.add("Mul", linear(s, x), s.add(s.pick(["Sigmoid", "Tanh"]), linear(s, x, gain=s.pick([1, 4]))))


def compared(s: Sketch, x: str) -> str:
    """Some of these jump, so that a rounding can flip an element."""
    match s.pick(["leak", "threshold", "above the mean", "maximum"]):
        case "leak":
            return s.add("Where", s.add("Greater", x, 0.0), x, s.add("Mul", x, 0.1))
        case "threshold":
            return s.add("Where", s.add("Less", x, 0.5 * s.level(x)), x, 0.0)
        case "above the mean":
            return s.add("Mul", x, s.to_float(s.add("Greater", x, s.add("ReduceMean", x, [-1]))))
        case _:
            return s.add(s.pick(["Max", "Min"]), x, linear(s, x))


def reduced(s: Sketch, x: str) -> str:
    match s.pick(["ReduceMean", "ReduceMax", "ReduceL2", "ReduceSum"]):
        case "ReduceL2":
            return s.add("Div", x, s.add("Max", s.add("ReduceL2", x, [-1]), 1e-3))
        case "ReduceSum":
            return s.add("Div", x, s.add("Add", s.add("ReduceSum", s.add("Abs", x), [-1]), 1.0))
        case op:
            return s.add("Sub", x, s.add(op, x, [-1]))


def pooled(s: Sketch, x: str) -> str:
    return s.add(s.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4, strides=[s.pick([1, 2])] * 2)


def excited(s: Sketch, x: str) -> str:
    gate = conv(s, s.add("Relu", conv(s, s.add("GlobalAveragePool", x), 4)), s.shape(x)[1], gain=2)
    return s.add("Mul", x, s.add(s.pick(["Sigmoid", "HardSigmoid"]), gate))


def branched(s: Sketch, x: str) -> str:
    return conv(s, s.add("Concat", x, activated(s, x), axis=1), s.shape(x)[1])


def attention(s: Sketch, x: str, padding: str | None) -> Block:
    """A block that can be used more than once on sequences as long as `x`, always with the same mask."""
    heads = s.pick([1, 2, 4])
    masked = _masking(s, x, padding, rank=3 if heads == 1 else 4)

    def projected(x: str, perm: list[int], gain: float = 1.0) -> str:
        y = dense(s, x, gain=gain)
        return y if heads == 1 else s.add("Transpose", s.add("Reshape", y, [0, 0, heads, -1]), perm=perm)

    def block(s: Sketch, x: str) -> str:
        width = s.shape(x)[-1]
        # Large scores would overflow beside a mask of the lowest float16.
        q = projected(x, [0, 2, 1, 3], gain=0.7 if s.half_range else s.pick([1, 1, 3]))
        k, v = projected(x, [0, 2, 3, 1]), projected(x, [0, 2, 1, 3])
        k = s.add("Transpose", k, perm=[0, 2, 1]) if heads == 1 else k
        with s.pattern():
            scores, root = s.add("MatMul", q, k), math.sqrt(width / heads)
            scores = s.add("Div", scores, root) if s.chance(0.5) else s.add("Mul", scores, 1 / root)
            y = s.add("MatMul", s.add("Softmax", masked(scores), axis=-1), v)
        if heads > 1:
            y = s.add("Reshape", s.add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width])
        return s.add("Add", x, dense(s, y))

    return block


def _masking(s: Sketch, x: str, padding: str | None, rank: int) -> Callable[[str], str]:
    is_causal = s.chance(0.3 if padding else 0.7)
    if not padding and not is_causal:
        return lambda scores: scores
    has_dead_rows = s.chance(0.25)  # queries that may attend to nothing
    kept = []
    if padding:
        kept.append(s.add("Unsqueeze", padding, list(range(1, rank - 1))))
        if has_dead_rows:
            kept[0] = s.add("Mul", kept[0], s.add("Unsqueeze", padding, [*range(1, rank - 2), rank - 1]))
    if is_causal:
        steps = s.add("Range", 0, s.add("Gather", s.add("Shape", x), 1), 1)
        kept.append(s.add("Greater" if has_dead_rows else "GreaterOrEqual", s.add("Unsqueeze", steps, [1]), steps))

    lowest = float(np.finfo(s.dtype).min)
    fills = [-1e4] if s.half_range else [-1e4, -1e9, lowest]
    if s.dtype == np.float16 and not has_dead_rows:
        fills.append(lowest)
    if len(kept) == 1 and not has_dead_rows:  # a row of nothing but −inf would make NaN
        fills.append(-math.inf)
    fill = s.pick(fills)

    if len(kept) == 1 and math.isfinite(fill) and s.chance(0.5):
        bias = s.add("Mul", s.add("Sub", 1.0, s.to_float(kept[0])), fill)
    else:
        if padding:
            kept[0] = s.add("Cast", kept[0], to=TensorProto.BOOL)
        keep = s.add("And", *kept) if len(kept) > 1 else kept[0]
        if s.chance(0.5):
            return lambda scores: s.add("Where", keep, scores, fill)
        bias = s.add("Where", keep, 0.0, fill)
    return lambda scores: s.add("Add", scores, bias)


ANYWHERE: tuple[Block, ...] = (activated, activated, saturated, saturated, norm, norm, residual, residual, gated)
ON_FEATURES: tuple[Block, ...] = (*ANYWHERE, compared, reduced)
ON_IMAGES: tuple[Block, ...] = (*ANYWHERE, compared, pooled, pooled, excited, branched)
