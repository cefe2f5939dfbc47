"""Fourier transforms and their windows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT32, Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, bounded, integers, observed, type_attr
from ulpine.ops.curves import LIBRARY
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import normal, pick, size, uniform
from ulpine.ops.summation import summed_error
from ulpine.ops.term import Term, operand
from ulpine.ops.transcendental import wave_floor


def _fourier(x: Term, axis: int, length: int, *, inverse: bool, onesided: bool) -> Result:
    """The last axis of x and of the result holds the real part and, unless it is zero, the imaginary one."""
    bounded([length, x.value.size // max(x.value.shape[axis], 1)])
    mirrored = inverse and onesided  # half a spectrum stands for the whole
    x = x[(*[slice(None)] * axis, slice(length // 2 + 1 if mirrored else length))]
    signal = x.value[..., 0] + (1j * x.value[..., 1] if x.value.shape[-1] == 2 else 0j)
    if mirrored:
        y = np.fft.irfft(signal, length, axis)[..., None]
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
        spectrum = spectrum.take(range(length // 2 + 1), axis) if onesided else spectrum
        y = np.stack([spectrum.real, spectrum.imag], -1)
    gain, axes = (1 + mirrored) / length if inverse else 1, (axis, x.value.ndim - 1)

    def slack(r: Rounding) -> Array:
        # A direct sum, or log₂N stages of butterflies. Each factor is a sine or cosine of a rounded angle up to 2π.
        sizes = finite_part(np.abs(x.value))
        angle = 2 * math.pi * (length if r.lenient else 1)  # weak formulas do not reduce k·n, or n², modulo N first
        twiddles = (LIBRARY + 2 * math.pi) * math.log2(2 * length) * r.u + wave_floor(np.asarray(angle), r)
        error = r.sum_of(length) * sizes.sum(axes, keepdims=True) + summed_error(sizes, axes) * twiddles
        return np.asarray(gain * error)

    def choose(outputs: Sequence[Value]) -> Array:
        """A NaN or an infinity spoils its whole transform. Which part of a bin shows it is up to the algorithm."""
        if (got := observed(outputs, 0, y.shape)) is None:
            return y
        return np.where(is_spoilt & ~np.isfinite(got).all(-1, keepdims=True), got, y)

    is_spoilt = ~np.isfinite(x.value).all(axes, keepdims=True)
    result = Term(y, (x,), lambda error: gain * summed_error(error, axes), slack).result()
    return replace(result, choose=choose) if is_spoilt.any() else result


def _transform_cases(rng: Generator) -> Iterator[Case]:
    for length in (pick(rng, (8, 32, 64)), size(rng, 3, 60)):
        parts, inverse = size(rng, 1, 2), size(rng, 0, 1)
        attrs = {"inverse": inverse, "onesided": size(rng, 0, 1) if parts == 1 and not inverse else 0}
        x = normal(rng, [size(rng, 1, 3), length + pick(rng, (0, 0, -1, 2)), parts + (inverse and parts == 1)])
        yield Case([x, np.asarray(length, np.int64)], {**attrs, "axis": 1}, (1,), opset=17)


@operator("DFT", cases=_transform_cases)
def fourier_transform(call: Call) -> Result:
    x = operand(call, 0)
    (named,) = integers(call, 2, "axis") or [1 if call.opset < 20 else -2]
    axis = axis_of(named, x.value.ndim)
    inverse, onesided = bool(call.attr("inverse", 0)), bool(call.attr("onesided", 0))
    natural = 2 * (x.value.shape[axis] - 1) if inverse and onesided else x.value.shape[axis]
    length = int(call[1].item()) if call.has(1) else natural
    return _fourier(x, axis, length, inverse=inverse, onesided=onesided)


def _short_time_cases(rng: Generator) -> Iterator[Case]:
    for frame in (16, size(rng, 5, 40)):
        step, length = np.asarray(size(rng, 1, 9), np.int64), np.asarray(frame, np.int64)
        operands = [normal(rng, [size(rng, 1, 2), size(rng, 50, 90), 1]), step, uniform(rng, [frame], 0, 1), length]
        yield Case(operands, {"onesided": size(rng, 0, 1)}, (1, 2, 3))


@operator("STFT", cases=_short_time_cases)
def short_time_transform(call: Call) -> Result:
    signal, step = operand(call, 0), int(call[1].item())
    signal = signal[..., None] if signal.value.ndim == 2 else signal
    natural = len(call.values[2]) if call.has(2) else signal.value.shape[1]
    length = int(call[3].item()) if call.has(3) else natural
    frames = signal.moved(lambda x: sliding_window_view(x, length, 1)[:, ::step].swapaxes(2, 3))
    if call.has(2):
        frames = frames * operand(call, 2)[:, None]
    return _fourier(frames, 2, length, inverse=False, onesided=bool(call.attr("onesided", 1)))


def _window_cases(rng: Generator) -> Iterator[Case]:
    yield Case([np.asarray(size(rng, 4, 400), np.int64)], {"periodic": size(rng, 0, 1)})


@operator("HannWindow", "HammingWindow", "BlackmanWindow", cases=_window_cases)
def window(call: Call) -> Result:
    (length,) = bounded([int(call[0].item())])
    hamming = (25 / 46, -21 / 46) if call.opset < 29 else (call.attr("alpha", 0.54), -call.attr("beta", 0.46))
    weights = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming, "BlackmanWindow": (0.42, -0.5, 0.08)}[call.node.op]
    turn = 2 * np.pi * np.arange(length) / (length if call.attr("periodic", 1) else length - 1)
    angles = np.arange(len(weights))[:, None] * turn
    y, dtype = weights @ np.cos(angles), type_attr(call, "output_datatype", np.float32)
    if not is_float(dtype):
        return Result(y.astype(dtype), lambda _: np.abs(y - np.rint(y)) < 1e-6)

    def slack(r: Rounding) -> Array:
        # The specification computes in float32 whatever the result's type. An angle takes three roundings.
        single = Rounding.declared(FLOAT32, lenient=r.lenient, shader=r.shader)
        return np.asarray(np.abs(weights) @ ((LIBRARY + 3 * angles) * single.u + wave_floor(angles, single)))

    return Result(y, slack, dtype=dtype)
