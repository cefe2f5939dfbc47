"""The audit on PyTorch's own table of operator samples: coverage, false alarms, and planted factors of 1.001.

    python -m benchmarks.audit_opinfo [--dtype float32] [--device cpu] [--samples 6] [--backward] [NAME ...]

It needs the package expecttest. An overload counts as judged only if every call of it was.
"""

import argparse
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.precision.proof import judge_node
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import is_float
from ulpine.targets.pytorch.eager import Eager
from ulpine.targets.pytorch.journal import Journal
from ulpine.targets.pytorch.tensors import tensors_in
from ulpine.targets.pytorch.watch import Watch


class Tally(Eager):
    """Judges each call in a journal of its own, and again with its first result scaled."""

    def __init__(self):
        self.entry, self.outcomes, self.planted, self.missed = "", defaultdict(dict), 0, Counter()

    def judge(self, target, place):
        journal, name = Journal("", Options()), str(target.invocation.op)
        if not any(is_float(x.dtype) for x in (*target.operands, *target.got)):
            name += " (no floats)"
        self.outcomes[name]
        precision = Eager(journal).judge(target, place)
        findings = journal.result().findings
        for finding in findings:
            self.outcomes[name].setdefault(finding.verdict, f"{self.entry}: {finding.cause} {finding.evidence[:1]}")
        first = target.got[0]
        if not findings and first.dtype == np.float32 and finite_part(first).any() and not target.invocation.draws:
            self.planted += 1
            scaled = replace(target, got=[np.asarray(first * np.float32(1.001)), *target.got[1:]])
            judged = judge_node(scaled.call, scaled.got, scaled.node.inputs, Precision())
            self.missed[name] += judged.passes and not judged.precision.kinds
        return precision


def run(info, sample, backward):
    results = [y for y in tensors_in(info(sample.input, *sample.args, **sample.kwargs)) if y.requires_grad]
    if backward and results:
        torch.autograd.backward(results, [torch.randn_like(y) for y in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=6, help="of each entry, evenly spaced")
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, tally, start = getattr(torch, options.dtype), Tally(), time.process_time()
    watch = Watch(Journal("", Options()))
    watch.eager = tally
    for info in op_db:
        if dtype not in info.supported_dtypes(options.device) or (options.names and info.name not in options.names):
            continue
        backward = (
            options.backward and info.supports_autograd and dtype in info.supported_backward_dtypes(options.device)
        )
        tally.entry, samples = info.name, list(info.sample_inputs(options.device, dtype, requires_grad=backward))
        for sample in samples[:: -(-len(samples) // options.samples) or 1]:
            try:
                with watch:
                    run(info, sample, backward)
            except (RuntimeError, TypeError, AssertionError) as error:
                print(f"PyTorch refuses a sample of {info.name}: {error!s:.80}")
                break
    report(tally, watch.journal.result().findings, time.process_time() - start)


def report(tally, others, seconds):
    """`others` are of calls that never reached the judge, and of adjoint tests."""
    unread = {finding.places[0].op: finding.cause for finding in others if finding.verdict in ("undecided", "wrong")}
    for op, why in sorted(unread.items()):
        print(f"outside the judge: {op}: {why}")
    for name, outcomes in sorted(tally.outcomes.items()):
        for verdict, why in outcomes.items():
            print(f"{verdict}: {name}: {why:.300}")
    floats = {name: outcomes for name, outcomes in tally.outcomes.items() if "no floats" not in name}
    total = len(floats) + sum(not any(name.startswith(f"{op}.") for name in floats) for op in unread)
    judged = sum("undecided" not in outcomes for outcomes in floats.values())
    alarms = sum(bool(outcomes.keys() - {"undecided"}) for outcomes in tally.outcomes.values())
    missed = sum(tally.missed.values())
    print(f"missed: {dict(+tally.missed)}")
    print(f"torch {torch.__version__}: {judged} of {total} float overloads judged; {alarms} with an alarm; ", end="")
    print(f"{tally.planted - missed:,} of {tally.planted:,} planted factors caught; {seconds:.0f} CPU s")


if __name__ == "__main__":
    main()
