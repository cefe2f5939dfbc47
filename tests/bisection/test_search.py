"""The search, over histories that are written out: a letter for each release, the oldest first."""

import itertools

import pytest

from ulpine.bisection.search import search
from ulpine.bisection.trial import CRASH, Evidence
from ulpine.errors import UsageError
from ulpine.judge.results import Finding, Place
from ulpine.report.bisection import Bisection


def at(*labels):
    return tuple(Place(label, label, "Conv", ord(label)) for label in labels)


WRONG = Finding("wrong", "group", at("a", "b"), "a faulty fusion")
BF16 = Finding("imprecise", "bf16", at("a", "b", "c"), "it computes in bf16")
EVIDENCE = {
    ".": Evidence(),
    "W": Evidence((WRONG,)),
    "w": Evidence((Finding("wrong", "node", at("b"), "the same fault, laid at one node"),)),
    "O": Evidence((Finding("wrong", "node", at("c"), "some other fault"),)),
    "i": Evidence((BF16,)),
    "I": Evidence((WRONG, BF16)),
    "C": Evidence((Finding("undecided", CRASH, (), "it was killed by SIGSEGV"),)),
    "?": Evidence((Finding("undecided", "unjudged", at("a"), "a could not be judged"),)),
    "u": Evidence((Finding("undecided", "unjudged", at("c"), "c could not be judged"),)),
    "-": Evidence(obstacle="it cannot be installed"),
}


def searched(history, is_fix=False, progress=lambda *_: None):
    versions = [f"1.{minor}" for minor in range(len(history))]
    good, bad = (versions[0], versions[-1])[:: -1 if is_fix else 1]
    evidence = dict(zip(versions, map(EVIDENCE.get, history), strict=True))
    return search(good, bad, evidence.pop, lambda: versions[1:-1], progress)  # by `pop`, none can be tried twice


@pytest.mark.parametrize("is_fix", [False, True])
def test_the_tightest_pair_is_found_wherever_the_change_and_the_gaps_lie(is_fix):
    for change, gaps in itertools.product(range(1, 7), itertools.product([False, True], repeat=5)):
        truth = "".join("W" if (index >= change) != is_fix else "." for index in range(7))
        history = "".join("-" if gap else letter for letter, gap in zip(truth, (False, *gaps, False), strict=True))
        older, newer = history.rindex(truth[0]), history.index(truth[-1])
        found = searched(history, is_fix)
        assert (found.last_good, found.first_bad) == (f"1.{older}", f"1.{newer}")[:: -1 if is_fix else 1]
        assert found.between == tuple(f"1.{minor}" for minor in range(older + 1, newer))
        assert found.change == ("fixed" if is_fix else "broke")


def test_a_long_history_takes_few_steps_and_tells_of_each():
    stages = []
    found = searched("." * 10 + "W" * 55, progress=lambda stage, done, total: stages.append(stage))
    assert (found.last_good, found.first_bad) == ("1.9", "1.10")
    assert len(found.trials) == 2 + 6
    assert all(any(f"checking {trial.version}," in stage for stage in stages) for trial in found.trials)


@pytest.mark.parametrize(
    ("history", "standing"),
    [
        (".wW", "bad"),
        (".OW", "skipped"),
        (".CW", "skipped"),
        (".?W", "skipped"),
        ("uuW", "good"),
        (".iW", "good"),
        ("iiI", "good"),
        ("OOW", "good"),
        (".ii", "bad"),
        (".Wi", "skipped"),
        (".CC", "bad"),
        ("..C", "good"),
    ],
)
def test_only_the_fault_of_the_bad_end_is_traced(history, standing):
    assert searched(history).trials[1].standing == standing


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ("W..", "swap --good and --bad"),
        ("w.W", "1.0 has the same fault as 1.2"),
        ("...", "1.2 shows no fault"),
        ("..?", "1.2 shows no fault"),
        ("-.W", "1.0 cannot be checked: it cannot be installed; choose another release for --good"),
        ("..-", "for --bad"),
        ("?.W", "1.0 cannot be shown to be good"),
        ("C.W", "1.0 cannot be shown to be good"),
    ],
)
def test_both_ends_are_verified(history, words):
    with pytest.raises(UsageError, match=words):
        searched(history)


def test_the_report_owns_up_to_a_gap():
    lines = str(Bisection(**vars(searched("WW-..", is_fix=True)), model="m.onnx", backend="openvino")).splitlines()
    assert lines[:3] == [
        "fixed after 1.1, and by 1.3: m.onnx on openvino",
        "  1.1 is the last bad release, and 1.3 is the first good one.",
        "  The change may lie in a release that was skipped: 1.2.",
    ]
    assert "  1.2         skipped (it cannot be installed)" in lines
