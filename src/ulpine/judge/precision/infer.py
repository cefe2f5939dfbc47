"""Putting failures to the hypotheses, with the probes of all failures in one build."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ulpine.errors import NoReferenceError
from ulpine.judge.comparison import TOO_WIDE, Comparisons, passes, sensitivity_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure
from ulpine.judge.precision.hypotheses.accumulator import float16_accumulator
from ulpine.judge.precision.hypotheses.claim import Claim, Hypothesis
from ulpine.judge.precision.hypotheses.correlated import correlated_rounding
from ulpine.judge.precision.hypotheses.int8 import quantised_product
from ulpine.judge.precision.hypotheses.narrow import narrow_format
from ulpine.judge.precision.hypotheses.steps import narrow_steps
from ulpine.judge.precision.hypotheses.transformed import transformed_convolution

# Those that keep a node sound come first, and the one with the least particular probe last.
HYPOTHESES: tuple[Hypothesis, ...] = (
    correlated_rounding,
    transformed_convolution,
    narrow_steps,
    float16_accumulator,
    quantised_product,
    narrow_format,
)
# For a window that is not yet cut down to the nodes that fail: it may show a format again, but not a new one.
KNOWN_FORMATS: tuple[Hypothesis, ...] = (partial(narrow_format, known_only=True),)
_BY_BOUND = ("noise-like", "on-grid")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Explanation:
    claim: Claim
    comparisons: Comparisons  # under the claim
    is_proved: bool  # otherwise the error fits, but the probes could not run or could not tell


def explain_by_arithmetic(
    context: Context, failures: Sequence[Failure], hypotheses: Sequence[Hypothesis] = HYPOTHESES
) -> dict[Failure, Explanation]:
    """For each failure, the first claim that fits and that its probes do not refute."""
    explained: dict[Failure, Explanation] = {}
    pending = {failure: _fitting(context, failure, hypotheses) for failure in failures}
    while claims := {failure: fit for failure, fits in pending.items() if (fit := next(fits, None))}:
        runs = iter(context.target.replay_all([probe for claim, _ in claims.values() for probe in claim.probes]))
        for failure, (claim, comparisons) in claims.items():
            outputs = [got for got in [next(runs) for _ in claim.probes] if got is not None]
            label, is_probed = failure.subgraph.graph.nodes[-1].label, len(outputs) == len(claim.probes)
            # Under a bound as wide as the signal, a model's own chaos makes any error look like noise.
            if not is_probed or (claim.topic in _BY_BOUND and sensitivity_of(comparisons) > TOO_WIDE):
                explained.setdefault(failure, Explanation(claim, comparisons, False))
            elif claim.confirms(outputs):
                explained[failure] = Explanation(claim, comparisons, True)
                del pending[failure]
            _log.info("%s: %s is %s", label, claim.topic, "not proved" if failure in pending else "proved")
    return explained


def _fitting(
    context: Context, failure: Failure, hypotheses: Sequence[Hypothesis]
) -> Iterator[tuple[Claim, Comparisons]]:
    for hypothesis in hypotheses:
        with suppress(NoReferenceError):
            for claim in hypothesis(context, failure):
                if passes(comparisons := context.assuming(claim.entries).compare(failure.subgraph, failure.got)):
                    yield claim, comparisons
