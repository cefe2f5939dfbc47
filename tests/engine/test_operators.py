"""Every lowering rule against its operator's record, and a sample of the onnx package's node tests."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.backends.conftest import SWIFTSHADER
from tests.engine.conformance import GPU, REFUSED, WRONG, misses, node_test_outcome, run_on_gpu
from tests.support.node_tests import node_tests
from ulpine.engine.lowering import rules
from ulpine.engine.plan import Target
from ulpine.graph.cases import case_graphs
from ulpine.ops import records

SEED = int(os.environ.get("ULPINE_TEST_SEED", 0))
EXPANDED = [
    "AffineGrid",
    "CausalConvWithState",
    "CenterCropPad",
    "GroupedMatMul",
    "NegativeLogLikelihoodLoss",
    "SoftmaxCrossEntropyLoss",
]
LOWERED = sorted({*rules(), *(("", op) for op in EXPANDED)})
# These have cases of a form that runs on the host.
SOMETIMES_ON_HOST = {"Loop", "RoiAlign"}


def test_every_rule_has_a_record_with_cases():
    assert [key for key in LOWERED if key not in records() or not records()[key].cases] == []


@pytest.mark.parametrize("key", [key for key in LOWERED if key[1] not in SOMETIMES_ON_HOST], ids="-".join)
def test_a_case_of_the_record_is_within_its_strict_allowance(key):
    rng = random.Random(f"{SEED} {key}")
    graph, feed = rng.choice(list(case_graphs(records()[key], SEED)))
    outputs = run_on_gpu(graph, feed, target=rng.choice([None, Target(software=True)]))
    assert list(misses(graph, feed, outputs)) == []


def test_a_sample_of_the_node_tests():
    names = random.Random(SEED).sample(sorted(node_tests()), 50)
    outcomes = {name: node_test_outcome(node_tests()[name]) for name in names}
    assert {name: outcome for name, outcome in outcomes.items() if outcome.kind in (WRONG, REFUSED)} == {}
    assert Counter(outcome.kind for outcome in outcomes.values())[GPU] >= 35


def test_scattered_stores_and_hand_written_functions_on_swiftshader():
    """There a write past the end lands on the last element, and the built-in functions are others."""
    driver = os.environ.get("SWIFTSHADER_ICD", str(SWIFTSHADER))
    assert Path(driver).exists(), "install Debian's chromium-common, or set SWIFTSHADER_ICD"
    chosen = (
        "(record and (Scatter or TopK or CumSum or ArgM or Unpool or Random)) "
        "or whole_range or special or arithmetic or every_code"
    )
    files = [
        __file__.replace("test_operators", f"test_{name}")
        for name in ("operators", "elementary", "arithmetic", "weights")
    ]
    environment = {**os.environ, "VK_ICD_FILENAMES": driver, "VK_DRIVER_FILES": driver}
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-x", *files, "-k", chosen], check=True, env=environment)
