"""Counts the doctor's alarms on a backend over many seeds. A healthy backend must raise none.

python -m benchmarks.doctor_seeds --on wgpu --seeds 20 --jobs 2
"""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial

import ulpine
from ulpine.backends import open_backend
from ulpine.checkup.suites import GRAPH_SUITES


def run_seeds(spec, suites, seeds):
    """One backend serves all the seeds, so that its shaders are compiled once."""
    statuses = Counter()
    with closing(open_backend(spec)) as backend:
        print(backend.identity(), flush=True)
        for seed in seeds:
            checkup = ulpine.doctor(backend, only=suites, seed=seed, timeout=600)
            statuses.update(outcome.status for outcome in checkup.outcomes)
            on_cpu = sum(bool(result.on_cpu) for result in checkup.results)
            cases = f"{len(checkup.outcomes)} cases, {on_cpu} on the CPU"
            print(f"seed {seed}: {checkup.verdict}, {cases}, {checkup.seconds:.0f} s", flush=True)
            for outcome in checkup.outcomes:
                for finding in outcome.faults:
                    print(f"  {outcome.status} {outcome.result.model}: {finding.cause}", *finding.evidence[:1])
    return statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--on", default="wgpu")
    parser.add_argument("--only", action="append")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    start = time.perf_counter()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    shares = [seeds[job :: arguments.jobs] for job in range(arguments.jobs)]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        statuses = sum(pool.map(partial(run_seeds, arguments.on, arguments.only or GRAPH_SUITES), shares), Counter())
    alarms = statuses.total() - statuses["sound"] - statuses["unsupported"]
    print(f"{alarms} alarms in {len(seeds)} seeds: {dict(statuses)}, in {time.perf_counter() - start:.0f} s")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
