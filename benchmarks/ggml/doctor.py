"""Each of the doctor's cases that is not sound, as it comes: `python -m benchmarks.ggml.doctor SPEC [WORD,...]`."""

import sys
from collections import Counter
from contextlib import closing

from ulpine.checkup.ggml.cases import cases
from ulpine.checkup.ggml.trial import run_cases
from ulpine.judge.options import Options
from ulpine.judge.results import ALLOWABLE
from ulpine.targets.ggml.runtime import Runtime


def main(spec, words="", seed=0):
    chosen = [case for case in cases(int(seed)) if not words or case.words().intersection(words.split(","))]
    counts = Counter()
    with closing(Runtime(spec)) as runtime:
        for outcome in run_cases(chosen, runtime, Options(seed=int(seed), repeat=2, allow=frozenset(ALLOWABLE))):
            counts[outcome.status] += 1
            for finding in outcome.faults:
                evidence = () if finding.kind.startswith("float16-") else (finding.cause, *finding.evidence[:1])
                print(outcome.case, "|", outcome.status, finding.kind, *evidence, finding.workaround, flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
