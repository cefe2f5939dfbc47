import json
import subprocess
import sys

import pytest

TRAIN = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
print(sys.argv[1:], torch.get_num_threads())
x = torch.ones(3, requires_grad=True)
optimiser = torch.optim.SGD([x], 0.1)
for step in range(4):
    loss = (x.cos() if step == 2 else x.sin()).sum()
    loss.backward()
    optimiser.step()
    print("step", step)
sys.exit(7)
"""


@pytest.fixture
def audit(tmp_path):
    def run(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        command = [sys.executable, "-m", "ulpine", "audit", "--json", "-", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout)["results"][0] if done.stdout else None, done.stderr

    return run


def test_only_the_chosen_steps_are_judged_and_then_the_run_ends(audit):
    code, result, output = audit(TRAIN, "train.py", "--steps", "2:3", "--", "--batch", "a b")
    assert (code, output.splitlines()) == (0, ["['--batch', 'a b'] 1", "step 0", "step 1"])
    forward = {(node["place"]["op"], node["place"]["source"]) for node in result["nodes"]}
    assert ("aten.cos", "train.py:9") in forward
    assert "ended after the last audited step" in result["notes"][0]


def test_a_program_that_goes_on_and_fails_is_no_pass(audit):
    code, result, output = audit(TRAIN, "-m", "train", "--keep-running")
    assert (code, output.splitlines()[-1]) == (3, "step 3")
    assert "exit status 7" in result["findings"][0]["cause"]


def test_a_crash_leaves_the_findings_so_far(audit):
    script = "import os, torch\ntorch.full([2], -1.0, requires_grad=True).log().sum().backward()\nos.abort()"
    code, result, _ = audit(script, "train.py")
    assert (code, [finding["verdict"] for finding in result["findings"]]) == (1, ["model-fault", "undecided"])


def test_the_script_is_the_main_module_until_the_process_ends(audit):
    script = """
import atexit, os, pickle
class Net: pass
atexit.register(lambda: print(os.path.isabs(__file__), bool(pickle.dumps(Net()))))
"""
    code, result, output = audit(script, "train.py")
    assert (code, output, result["findings"][0]["cause"]) == (3, "True True\n", "the program did not import PyTorch")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["none.py"], "no script"), (["-m", "no.such"], "no module"), (["train.py", "--steps", "3:3"], "names no steps")],
)
def test_bad_usage_is_named(audit, arguments, words):
    code, _, output = audit("", *arguments)
    assert code == 2
    assert words in output
