"""How much a file may ask of Ulpine. A few bytes of a model can describe a tensor or a loop of any size.

Weights that a file really holds count against no limit.
"""

import os
import sys

from ulpine.errors import UsageError

_SWITCH = "ULPINE_NO_LIMITS"  # in the environment, so that workers follow it too
ARE_LIFTED = os.environ.get(_SWITCH, "0") not in ("", "0")


def _liftable(limit: int) -> int:
    return sys.maxsize if ARE_LIFTED else limit


# Of an input, an expected output, or all of a model's sparse tensors: 2 GiB in float64.
MOST_GIVEN_ELEMENTS = _liftable(2**28)
# Of a node's result: 8 GiB in float64. The logits of a language model over 4,096 tokens fit.
MOST_ELEMENTS = _liftable(2**30)
# That an archive unpacks to, or that external weights take beyond the size of their files by sharing bytes.
MOST_UNPACKED_BYTES = _liftable(2**32)
# Of one Loop. This is well past any decoder's length.
MOST_TRIPS = _liftable(20_000)
# Of a Loop or a Scan, times those of the loops around it.
MOST_NESTED_TRIPS = _liftable(1_000_000)
# Functions that call each other can describe exponentially many nodes, and copies of their constants.
MOST_NODES = _liftable(1_000_000)
MOST_INLINED_BYTES = _liftable(2**30)
# Of subgraphs and function calls inside one another. Protocol buffers cannot be read beyond about 30.
MOST_DEPTH = 24
# Of a tensor that Ulpine makes. NumPy ends at 64, and some of its functions at 32.
MOST_AXES = 32


def past_limit(fact: str, limit: int, unit: str, remedy: str) -> UsageError:
    """The error for one of the limits that can be lifted."""
    return UsageError(
        f"{fact}, past Ulpine's limit of {limit:,} {unit}; {remedy}, or set {_SWITCH}=1 if you trust the file."
    )
