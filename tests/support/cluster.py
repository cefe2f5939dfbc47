"""A real Dask cluster on loopback, whose workers each stand in a folder of their own."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from distributed import LocalCluster

LOOPBACK = "127.0.0.1"


class Cluster:
    def __init__(self, scheduler, workers, folders):
        self.scheduler, self.workers, self.folders = scheduler, workers, folders
        self.address = scheduler.scheduler_address
        self.killed = None

    def kill_a_busy_worker(self, stage, done, total):
        """As a sweep's `progress`: once there is a result, kills one worker that is in the middle of a check."""
        states = list(self.scheduler.scheduler.workers.values())
        busy = [
            state.name for state in states if any(str(task.key).startswith("perform") for task in [*state.processing])
        ]
        if done and busy and self.killed is None:
            self.killed = busy[0]
            self.workers[self.killed].kill()


@contextmanager
def two_workers():
    quiet = {"dashboard_address": f"{LOOPBACK}:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=0, host=LOOPBACK, **quiet) as scheduler,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as elsewhere,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--nthreads=1"]
        command += ["--no-nanny", "--no-dashboard", f"--host={LOOPBACK}", f"--dashboard-address={LOOPBACK}:0"]
        folders = {name: Path(tempfile.mkdtemp(dir=elsewhere)) for name in ("first", "second")}
        workers = {
            name: subprocess.Popen(
                [*command, f"--name={name}", "--local-directory=."], cwd=folder, stderr=subprocess.DEVNULL
            )
            for name, folder in folders.items()
        }
        try:
            scheduler.wait_for_workers(2, timeout=300)
            yield Cluster(scheduler, workers, folders)
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


def rulings(report):
    """All that two sweeps must agree on."""
    return [
        (result.model, result.backend, result.verdict, [(found.nodes, found.cause) for found in result.findings])
        for result in report.results
    ]
