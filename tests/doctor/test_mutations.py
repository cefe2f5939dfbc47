"""The mutation benchmark's own verdicts."""

import pytest

from benchmarks import planting
from benchmarks.mutations import try_mutation
from ulpine.checkup.suites import cases_of

CASES = [("layers", case) for case in cases_of("layers", 0)]


def test_a_planted_fault_is_found():
    fate, words = try_mutation("Resize", planting.ignoring("coordinate_transformation_mode"), CASES)
    assert (fate, words) == ("found", "wrong at Resize in layers/nearest interpolation")


def test_a_mutation_that_changes_nothing_is_not_counted():
    assert try_mutation("Relu", planting.wgsl("no such text", ""), CASES)[0] == "BROKEN"


def test_a_mutation_that_no_longer_fits_says_so():
    with pytest.raises(planting.StaleError):
        try_mutation("Relu", planting.python("plan:naming", "no such text", ""), CASES)
