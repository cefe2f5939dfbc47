"""The doctor on build 9222, whose real faults it must find."""

import subprocess
import sys

import pytest

import ulpine
from ulpine.checkup.ggml.cases import cases
from ulpine.errors import UsageError
from ulpine.ops.ggml.table import operators


def exit_code(repro):
    return subprocess.run([sys.executable, "-I", "repro.py"], cwd=repro, capture_output=True, check=False).returncode


def test_every_record_agrees_with_the_processor_but_for_its_real_faults(cpu):
    checkup = ulpine.doctor(cpu, only="operators")
    troubled = {
        outcome.case.removesuffix(", for 33").removesuffix(", for 1")
        for outcome in checkup.outcomes
        if outcome.status != "sound"
    }
    assert troubled == {
        "FLASH_ATTN_EXT: flat, over values of 1,000",
        "GELU_QUICK: from 1e-8 to 1e8",
        "GEGLU_QUICK: from 1e-8 to 1e8",
    }
    assert len(checkup.outcomes) > 350


def test_nearly_every_record_has_a_case():
    assert operators().keys() - set().union(*(case.words() for case in cases(0))) == {"VIEW", "ADD1", "DUP", "SET"}


def test_a_fault_has_a_repro_that_needs_no_ulpine(cpu, tmp_path):
    checkup = ulpine.doctor(cpu, only="gelu_quick", out=tmp_path)
    (finding,) = checkup.findings
    assert exit_code(finding.repro) == 1


def test_the_norm_of_vulkan_loses_a_large_mean(prefix):
    checkup = ulpine.doctor(f"ggml:vulkan,lib={prefix}", only="NORM")
    found = [(outcome.case, finding.kind) for outcome in checkup.outcomes for finding in outcome.faults]
    assert found == [("NORM: a mean of 1,000", "weak-formula")]


def test_a_misspelt_operator_is_refused(cpu):
    with pytest.raises(UsageError, match="did you mean ROPE"):
        ulpine.doctor(cpu, only="rpoe")
