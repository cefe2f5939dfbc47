"""Which samples get the full judge after the cheap pass.

A sample goes without it only if, at every tensor that the cheap pass saw, it is about as near to float64 as most
samples are, and as some sample that was judged. So neither one noisy sample nor a faulty majority can cover a fault.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.targets.onnx.screening import Screened

# Between healthy samples, the largest error of a tensor varies by a factor of two or so.
USUAL = 4
_LEAST = 2.0**-19  # errors below this are not told apart: a tensor with few elements may be exact by chance
_LEAST_QUANTISED = 2.0**-7  # there, one sample has a code that flips at a tie and the next has none
_MOST_CHANGED = 3  # samples that are judged because their top-1 changed


class Selection:
    def __init__(self, screened: Mapping[int, Screened], first: int, is_quantised: bool) -> None:
        """`screened` is by the position of each sample. That at `first` has been judged."""
        self._screened, self.judged = screened, {first}
        self._least = _LEAST_QUANTISED if is_quantised else _LEAST
        self._measured = [index for index, one in screened.items() if one.errors is not None]
        self._errors = np.array([screened[index].errors for index in self._measured]).reshape(
            len(self._measured), -1 if self._measured else 0
        )
        with warnings.catch_warnings(action="ignore"):  # of a tensor that no sample showed
            self._median = np.nan_to_num(np.nanmedian(self._errors, 0), posinf=1e30)

    def __iter__(self) -> Iterator[int]:
        """The caller judges each before it asks for the next, and adds it to `judged`."""
        yield from self._unjudged(self._worst())
        while outliers := self.outliers():
            yield outliers[0]
        yield from self._unjudged(self._unseen())

    def left(self) -> list[int]:
        """Those that are still due."""
        return list(dict.fromkeys([*self.outliers(), *self._unjudged(self._unseen())]))

    def limits(self) -> Array:
        """For each tensor, the error up to which a sample is not judged."""
        judged = self._errors[np.isin(self._measured, list(self.judged))]
        highest = np.nan_to_num(judged, posinf=1e30).max(0, initial=0)
        return np.asarray(USUAL * np.maximum(np.minimum(self._median, highest), self._least))

    def outliers(self) -> list[int]:
        """The furthest first."""
        excess = np.nan_to_num(self._errors / self.limits()).max(1, initial=0)
        rows = np.argsort(-excess, kind="stable")[: np.count_nonzero(excess > 1)]
        return [self._measured[row] for row in rows if self._measured[row] not in self.judged]

    def _worst(self) -> Iterator[int]:
        """Those that the report's first lines name."""
        results = {index: one.result for index, one in self._screened.items() if one.result.error is not None}
        ranked = sorted(results, key=lambda index: results[index].error or 0.0, reverse=True)
        yield from ranked[:1]
        with_cosine = [index for index in ranked if results[index].cosine is not None]
        yield from sorted(with_cosine, key=lambda index: results[index].cosine or 0.0)[:1]
        yield from [index for index in ranked if results[index].changed and results[index].has_scores][:_MOST_CHANGED]

    def _unseen(self) -> Iterator[int]:
        """Each that the cheap pass could not measure, and one of each form."""
        forms = {self._screened[index].form for index in self.judged}
        for index, one in self._screened.items():
            if one.errors is None or one.form not in forms:
                forms.add(one.form)
                yield index

    def _unjudged(self, indices: Iterator[int]) -> Iterator[int]:
        return (index for index in indices if index not in self.judged)
