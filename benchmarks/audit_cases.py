"""The audit on a folder of real faults and healthy look-alikes, each in a process of its own.

    python -m benchmarks.audit_cases FOLDER [--out DIR] [NAME ...]

A case is a folder. Its case.py has `program` and `inputs()`; its case.json says whether to compile it and run its
backward pass, in which releases it is wrong, and which operators are to blame. With --out, each repro is run too.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def audited(folder, out):
    import torch

    import ulpine

    facts, case = json.loads((folder / "case.json").read_text()), runpy.run_path(str(folder / "case.py"))
    program = (
        torch.compile(case["program"], dynamic=facts["dynamic"]) if facts["mode"] == "compile" else case["program"]
    )
    inputs = case["inputs"]()
    with ulpine.audit(out=out) as audit:
        results = program(*inputs)
        if facts["backward"]:
            first = results[0] if isinstance(results, tuple | list) else results
            first.backward(torch.rand_like(first) + 0.5)
    report, is_faulty = audit.report, torch.__version__.split("+")[0] in facts["wrong_in"]
    findings = [finding for finding in report.findings if finding.verdict == report.verdict]
    ops = [place.op for finding in findings for place in finding.places]
    accepted = ("wrong", "imprecise", "undecided") if facts["arguable"] else ("wrong",)
    is_named = report.verdict in accepted and any(op.startswith(tuple(facts["culprit_ops"])) for op in ops)
    is_right = is_named if is_faulty else report.verdict == "sound"
    print(f"{'pass' if is_right else 'MISS'} {folder.name}{' (arguable)' * facts['arguable']}: {report.verdict} {ops}")
    for finding in findings[:1]:
        print(f"     {finding.cause}; {finding.evidence[1:]} {finding.workaround}")
        if finding.repro:
            size = sum(path.stat().st_size for path in Path(finding.repro).iterdir())
            run = subprocess.run([sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True)
            print(f"     repro: {size:,} bytes, exit {run.returncode}, {(run.stdout or run.stderr[-300:])!r:.90}")
    print(f"     {sum(os.times()[:4]):.0f} CPU s", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out")
    options = parser.parse_intermixed_args()
    if (options.folder / "case.json").exists():
        sys.exit(not audited(options.folder, options.out))
    cases = [options.folder / name for name in options.names] or sorted(
        p.parent for p in options.folder.glob("*/case.json")
    )
    command = [sys.executable, "-m", __spec__.name, *["--out", options.out] * bool(options.out)]
    passed = sum(not subprocess.run([*command, case]).returncode for case in cases)
    print(f"{passed} of {len(cases)} cases pass")


if __name__ == "__main__":
    main()
