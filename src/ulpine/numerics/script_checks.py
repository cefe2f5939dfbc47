"""How a repro's script tells whether its fault shows. The source of one check is copied into the script.

Each takes one output, prints what it sees, and is true if the fault is there. They may use nothing but NumPy.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def has_wrong_values(got: Any, expected: Any, allowance: Any) -> bool:
    bad = np.asarray(got != expected)
    if expected.dtype.kind in "fiu":
        with np.errstate(invalid="ignore"):
            error = np.abs(got.astype(np.float64) - expected.astype(np.float64))
        near = (error <= allowance) & (allowance > 0)
        bad = bad & ~near & ~(np.isnan(got) & np.isnan(expected))
    print(f"{bad.sum()} of {bad.size} elements are wrong")
    for index in map(tuple, np.argwhere(bad)[:5].tolist()):
        print(f"  at {list(index)}: got {got[index]}, expected {expected[index]}")
    return bool(bad.any())


def has_wrong_mean(got: Any, expected: Any, allowance: Any) -> bool:
    counted = np.isfinite(allowance)
    error = np.abs(got.astype(np.float64) - expected.astype(np.float64))[counted]
    excess = float(np.mean(error / np.maximum(allowance[counted], 1e-38))) if counted.any() else 0.0
    print(f"on average the elements are off by {excess:.2f} times what rounding allows")
    return not excess <= 1


def is_not_finite(got: Any, expected: Any, _allowance: Any) -> bool:
    bad = ~np.isfinite(got)
    print(f"{bad.sum()} of {bad.size} elements are not finite")
    for index in map(tuple, np.argwhere(bad)[:5].tolist()):
        print(f"  at {list(index)}: got {got[index]}, expected {expected[index]}")
    return bool(bad.any())


def has_wrong_type(got: Any, expected: Any, _allowance: Any) -> bool:
    print(f"type {got.dtype}, expected {expected.dtype}")
    return bool(got.dtype != expected.dtype)


def has_wrong_distribution(got: Any, expected: Any, allowance: Any) -> bool:
    excess = disparity(got, expected, allowance)
    print(f"its distribution is {excess:.2f} times as far from that of a right draw as chance allows")
    return excess > 1


def disparity(got: Any, expected: Any, allowance: Any) -> float:
    """How far apart two draws' cumulative shares are, in units that two right draws exceed once in 10⁹ times."""
    mine, right = (np.sort(draw.astype(np.float64), axis=None) for draw in (got, expected))
    rounding = np.max(allowance, initial=0)
    ranks = np.arange(mine.size)
    ahead = ranks + 1 - np.searchsorted(right, mine + rounding, "right")
    behind = np.searchsorted(right, mine - rounding, "left") - ranks
    # Each draw stays within half of this of the true shares (Dvoretzky, Kiefer and Wolfowitz).
    by_chance = np.sqrt(2 * max(mine.size, 1) * np.log(4e9))
    return float(np.max([ahead, behind], initial=0) / by_chance)
