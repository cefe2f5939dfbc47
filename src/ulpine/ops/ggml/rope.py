"""Rotary position embeddings, with YaRN and with several positions to a token."""

from __future__ import annotations

import math

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.curves import LIBRARY, on_shader
from ulpine.ops.ggml.table import operator
from ulpine.ops.record import Call, Result
from ulpine.ops.rotary import rotated
from ulpine.ops.term import DIVISION, Term, operand
from ulpine.ops.transcendental import COS, SIN

_NORMAL, _NEOX, _SECTIONS, _INTERLEAVED = 0, 2, 8, 40
_PARAMETERS = (
    "_:i n_dims:i mode:i untruncated:i n_ctx_orig:i freq_base:f freq_scale:f ext_factor:f attn_factor:f beta_fast:f "
    "beta_slow:f section_0:i section_1:i section_2:i section_3:i"
)


def _positions(call: Call, pairs: int, tokens: int) -> Array:
    """For each token and pair."""
    given, mode = call.tensor(1).reshape(-1, tokens), call.attr("mode", 0)
    if mode in (_NORMAL, _NEOX):
        return given.reshape(tokens, 1)
    sections = np.array([call.attr(f"section_{index}", 0) for index in range(4)])
    sector = np.arange(pairs) % sections.sum()
    if mode == _INTERLEAVED:
        return np.asarray(given[np.where(sector < 3 * sections[sector % 3], sector % 3, 3)].T)
    return np.asarray(given[np.searchsorted(np.cumsum(sections), sector, "right")].T)


def _extrapolated(call: Call, pairs: int) -> Array:
    """YaRN's share of each frequency that is not scaled."""

    def pair_of(turns: float) -> float:
        return pairs * math.log(call.attr("n_ctx_orig") / (2 * math.pi * turns)) / math.log(call.attr("freq_base"))

    low, high = pair_of(call.attr("beta_fast")), pair_of(call.attr("beta_slow"))
    if not call.attr("untruncated", 0):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.asarray(call.attr("ext_factor") * (1 - np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)))


@operator("ROPE", sources=3, parameters=_PARAMETERS)
def rope(call: Call) -> Result:
    x, mode, pairs = operand(call, 0), call.attr("mode", 0), call.attr("n_dims") // 2
    if mode not in (_NORMAL, _NEOX, _SECTIONS, _INTERLEAVED):
        raise NoReferenceError(f"Ulpine has no reference for ROPE in mode {mode}")
    pair, scale, gain = np.arange(pairs), call.attr("freq_scale", 1.0), call.attr("attn_factor", 1.0)
    logarithm = pair / pairs * math.log(call.attr("freq_base"))
    unscaled = _positions(call, pairs, x.value.shape[1]) * np.exp(-logarithm)
    if call.has(2):
        unscaled = unscaled / call[2].reshape(-1)[:pairs]
    mix = np.zeros(pairs)
    if call.attr("ext_factor", 0):
        mix, gain = _extrapolated(call, pairs), gain * (1 + 0.1 * math.log(1 / scale))
    value = unscaled * (scale * (1 - mix) + mix)

    def slack(r: Rounding) -> Array:
        # The ratio of frequencies is rounded, and then multiplied out, or raised by way of a logarithm that a GPU has
        # to 8 roundings of 1. The ramp is a quotient that is taken from 1.
        share = pair * (2 + LIBRARY * on_shader(r)) + 4 * logarithm + LIBRARY + 2 * DIVISION
        ramp = DIVISION + 2 + 2 * LIBRARY * pairs * call.attr("untruncated", 0)  # its ends then come from logarithms
        return np.asarray(r.u * (share * np.abs(value) + ramp * (mix != 0) * np.abs(unscaled)))

    angle = Term(value, slack=slack)
    cos, sin = (_amplified(wave(angle), gain)[None] for wave in (COS, SIN))
    return rotated(x.transpose(0, 2, 1, 3), cos, sin, interleaved=mode == _NORMAL).transpose(0, 2, 1, 3).result()


def _amplified(wave: Term, gain: float) -> Term:
    """The gain may come from a logarithm in float32."""
    return wave if gain == 1 else wave * Term(np.asarray(gain), slack=lambda r: LIBRARY * r.u * abs(gain))
