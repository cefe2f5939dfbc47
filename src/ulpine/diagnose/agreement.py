"""Whether two runs of a model differ by no more than the rounding that one of them shows."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from ulpine.diagnose.ruling import pairs
from ulpine.numerics.compare import distance, finite_part, magnitude, pooled, unmasked, worst
from ulpine.numerics.formats import FLOAT32, Array, is_float
from ulpine.ops.record import Value

# The exposed run, judged node by node, is a sample of the backend's rounding. Another sample stays within this many of
# its deviations, or has to be looked into: exceeding it accuses no one.
_SAMPLES_APART = 12
# Rounding that moves the outputs by more than this share of their range (bf16, quantisation) can cover a fault.
COVER = 2.0**-10
_CANCELLED = 1e-4  # the share of a tensor's elements that may be small by cancellation


class Agreement(IntEnum):
    SAME = 0  # as near as two roundings of one computation
    COVERED = 1  # likewise, but the rounding is so large that a fault could hide in it
    APART = 2


def agreement(outputs: Mapping[str, Value], sample: Mapping[str, Value], exact: Mapping[str, Value]) -> Agreement:
    """How outputs stand to the `sample` of them that the exposed run gave."""
    worst_case = Agreement.SAME
    for output, value in outputs.items():
        if output not in exact or output not in sample:
            continue
        exacts = {name: right for name, _, right in pairs(output, value, exact[output])}
        for name, got, exposed in pairs(output, value, sample[output]):
            worst_case = max(worst_case, agreement_of(got, exposed, exacts.get(name, exposed)))
    return worst_case


def agreement_of(got: Array, exposed: Array, exact: Array) -> Agreement:
    if got.shape != exposed.shape:
        return Agreement.APART
    gap = distance(got, exposed)
    if not gap.any():
        return Agreement.SAME
    if exact.shape != got.shape or not is_float(got.dtype):
        return Agreement.APART
    noise, data = finite_part(distance(exposed, exact)), unmasked(exact)

    needed = gap / _SAMPLES_APART - FLOAT32.u * finite_part(np.abs(exact))  # the deviation that would explain it
    doubtful = needed > noise

    def beyond(deviation: Array) -> int:
        return int(np.count_nonzero(doubtful & (needed > deviation)))

    # A few elements of a large tensor are small by cancellation, and have the noise of their row, not of their size.
    by_row = pooled(np.square(np.where(data, noise, 0)), data)
    if beyond(by_row) or beyond(pooled(np.square(noise), exact)) > _CANCELLED * gap.size:
        return Agreement.APART
    return Agreement.SAME if worst(gap[data]) <= COVER * magnitude(exact[data]) else Agreement.COVERED
