import subprocess
import sys

TESTS = """
import pytest, torch

@pytest.mark.ulpine_audit
def test_healthy():
    torch.ones(3).softmax(0)

@pytest.mark.ulpine_audit(allow="tf32")
def test_nan():
    torch.zeros(3).log().sin()

def test_unmarked():
    torch.zeros(3).log().sin()
"""


def test_a_marked_test_fails_with_the_report(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 passed" in done.stdout
    assert "model-fault: test_it.py::test_nan" in done.stdout
    assert "test_it.py:10" in done.stdout
