"""The probes, on two real software drivers."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ulpine
from ulpine.checkup.driver import session
from ulpine.checkup.driver.probes import probes

SWIFTSHADER = os.environ.get("SWIFTSHADER_ICD", "/usr/lib/chromium/vk_swiftshader_icd.json")


def observations(checkup):
    return {outcome.case: outcome.result.notes[0] for outcome in checkup.outcomes}


def test_swiftshader_clamps_a_write_past_the_end(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", SWIFTSHADER)
    checkup = ulpine.doctor(only="driver")
    seen = observations(checkup)
    assert checkup.verdict == "sound"
    assert seen["a write past the end"] == "lands on the last element"
    assert seen["subgroup size"] == "4"
    assert seen["barriers"] == "0 of 16,384 exchanges lost"
    assert "a software renderer" in checkup.paste()


def test_faulty_probes_are_reported_with_repros_and_a_crash_is_survived(real, tmp_path, monkeypatch):
    known = {probe.name: probe for probe in probes()}
    barriers = known["barriers"]
    racy = replace(barriers, name="racy", body=barriers.body.replace("workgroupBarrier();", ""))
    invalid = replace(barriers, name="invalid", body="no such statement")
    ask = session._ask

    def crashing(worker, scratch, probe, timeout):
        if probe.name == "atomics":
            worker._process.kill()
        return ask(worker, scratch, probe, timeout)

    monkeypatch.setattr(session, "probes", lambda: [racy, invalid, known["atomics"], barriers])
    monkeypatch.setattr(session, "_ask", crashing)
    checkup = ulpine.doctor(real("wgpu"), only="driver", out=tmp_path)
    assert [outcome.status for outcome in checkup.outcomes] == ["wrong", "failed", "crashed", "sound"]
    assert checkup.exit_code == 1
    for finding, code in zip(checkup.findings[::2], (1, 0), strict=True):
        script = subprocess.run([sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True)
        assert (script.returncode, "elements are wrong" in script.stdout) == (code, True)
