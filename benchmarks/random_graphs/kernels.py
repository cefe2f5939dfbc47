"""ONNX operators in float32 NumPy, written as a runtime would. They share nothing with Ulpine's reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from scipy.special import erf

Array = np.ndarray
Product = Callable[[Array, Array], Array]  # multiplies matrices


def _windows(x, kernel, strides, pads, dilations, fill):
    """Batch, channel, output row and column, kernel row and column."""
    top, left, bottom, right = pads
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    view = sliding_window_view(padded, spans, (2, 3))
    return view[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def _conv(product, x, w, b=None, *, strides=(1, 1), pads=(0,) * 4, dilations=(1, 1), group=1, kernel_shape=None):
    windows = _windows(x, w.shape[2:], strides, pads, dilations, 0)
    batch, _, height, width = windows.shape[:4]
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, group, w[0].size, height * width)
    y = product(w.reshape(group, -1, w[0].size), columns).reshape(batch, len(w), height, width)
    return y if b is None else y + b[:, None, None]


def _gemm(product, a, b, c=None, *, transA=0, transB=0, alpha=1.0, beta=1.0):
    y = alpha * product(a.T if transA else a, b.T if transB else b)
    return y if c is None else y + beta * c


def _max_pool(x, *, kernel_shape, strides=(1, 1), pads=(0,) * 4):
    return _windows(x, kernel_shape, strides, pads, (1, 1), -np.inf).max((4, 5))


def _average_pool(x, *, kernel_shape, strides=(1, 1), pads=(0,) * 4, count_include_pad=0):
    sums = _windows(x, kernel_shape, strides, pads, (1, 1), 0).sum((4, 5))
    return sums / _windows(np.ones_like(x[:1, :1]), kernel_shape, strides, pads, (1, 1), count_include_pad).sum((4, 5))


def _standardised(x, axes, epsilon):
    centred = x - x.mean(axes, keepdims=True)
    return centred * (1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon))


def _layer_norm(x, scale, bias=None, *, axis=-1, epsilon=1e-5):
    y = _standardised(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale
    return y if bias is None else y + bias


def _instance_norm(x, scale, bias, *, epsilon=1e-5):
    return _standardised(x, (2, 3), epsilon) * scale[:, None, None] + bias[:, None, None]


def _batch_norm(x, scale, bias, mean, variance, *, epsilon=1e-5):
    factor = scale / np.sqrt(variance + epsilon)
    return x * factor[:, None, None] + (bias - mean * factor)[:, None, None]


def _softmax(x, *, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x, *, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _gelu(x, *, approximate="none"):
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _reduction(function):
    def kernel(x, axes=None, *, keepdims=1):
        return function(x, axis=None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return kernel


def _reshape(x, shape):
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


# These take the device's way of multiplying matrices first.
PRODUCTS = {"MatMul": lambda product, a, b: product(a, b), "Gemm": _gemm, "Conv": _conv}

ELEMENTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Erf": erf,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    "Gelu": _gelu,
    "BatchNormalization": _batch_norm,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "And": np.logical_and,
    "Where": np.where,
    "Identity": lambda x: x,
    "Cast": lambda x, *, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
}

REDUCTIONS = {
    "ReduceMean": _reduction(np.mean),
    "ReduceSum": _reduction(np.sum),
    "ReduceMax": _reduction(np.max),
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.square(x).sum(**how))),
}

_OTHERS = {
    **ELEMENTWISE,
    **REDUCTIONS,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": lambda x, indices, *, axis=0: np.take(x, indices, axis),
    "Shape": lambda x: np.array(x.shape, np.int64),
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, start.dtype),
}
OPERATORS = frozenset({*PRODUCTS, *_OTHERS})


def widened(x: Array) -> Array:
    """As the kernels hold it."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def compute(op: str, operands: list[Array | None], attributes: dict, product: Product = np.matmul) -> Array:
    with np.errstate(all="ignore"):
        y = PRODUCTS[op](product, *operands, **attributes) if op in PRODUCTS else _OTHERS[op](*operands, **attributes)
    return widened(np.asarray(y))
