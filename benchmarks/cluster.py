"""Sweeps a folder locally, on two Dask workers, and on two of which one is killed. Exits 1 if the findings differ.

python -m benchmarks.cluster FOLDER BACKEND...
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ulpine
from tests.support.cluster import rulings, two_workers


def swept(title, options, **where):
    with tempfile.TemporaryDirectory() as out:
        report = ulpine.sweep(options.folder, options.backends, out=out, **where)
        repros = sum(Path(finding.repro, "repro.py").is_file() for finding in report.findings if finding.repro)
    print(f"{title}: {dict(Counter(result.verdict for result in report.results))}, {repros} repros", flush=True)
    return rulings(report), repros


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("backends", nargs="+", metavar="BACKEND")
    options = parser.parse_args()
    local = swept("local", options)
    with two_workers() as cluster:
        whole = swept("two workers", options, scheduler=cluster.address)
        broken = swept("one killed", options, scheduler=cluster.address, progress=cluster.kill_a_busy_worker)
    agree = local == whole == broken
    print(f"worker killed: {cluster.killed}; the same findings: {agree}")
    return 0 if agree and cluster.killed else 1


if __name__ == "__main__":
    sys.exit(main())
