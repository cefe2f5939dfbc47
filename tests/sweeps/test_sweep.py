import json
import os
import shutil
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.backends import faulty, named, scaled
from tests.support.cluster import rulings, two_workers
from tests.support.graphs import model, normal
from ulpine.cli import app
from ulpine.errors import CrashError
from ulpine.sweeps import course, jobs, ledger
from ulpine.sweeps.models import find_models
from ulpine.sweeps.pools import LocalPool


def save(path, inner="a", seed=0, **how):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = f"g (float[n,16] x) => (float[n,32] y) {{ {inner} = MatMul(x, w)  y = Tanh({inner}) }}"
    onnx.save(model(text, w=normal(16, 32, seed=seed) / 8), path, **how)


def save_apart(seed=0):
    Path("zoo/deep/weights.bin").unlink(missing_ok=True)
    save("zoo/deep/apart.onnx", seed=seed, save_as_external_data=True, location="weights.bin")


@pytest.fixture(autouse=True)
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("zoo/good.onnx")
    save("zoo/faulty.onnx", inner="planted")
    save_apart()
    np.savez("zoo/deep/inputs.npz", x=normal(2, 16))
    Path("zoo/cut.onnx").write_bytes(Path("zoo/good.onnx").read_bytes()[:100])


class InProcess(LocalPool):
    def submit(self, places, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture
def backend(monkeypatch):
    """Sweeps run in this process, on a backend that spoils the node called `planted`."""
    backend = faulty(named("planted"), scaled)
    monkeypatch.setattr(course, "LocalPool", InProcess)
    monkeypatch.setattr(jobs, "_idle", {})
    monkeypatch.setattr(jobs, "open_backend", lambda spec, timeout: backend)
    return backend


def swept(**options):
    return ulpine.sweep("zoo", "stepped", **{"out": "out", "jobs": 1} | options)


def verdicts(report):
    return {Path(result.model).stem: result.verdict for result in report.results}


def test_a_bad_model_stops_no_other_and_repros_are_kept(backend):
    report = swept()
    assert verdicts(report) == {"cut": "undecided", "faulty": "wrong", "good": "sound", "apart": "sound"}
    assert "truncated" in report.results[0].findings[0].cause
    assert "read from inputs.npz" in report.results[3].inputs[0]
    repro = Path(report.results[1].findings[0].repro)
    assert repro.parent == Path("out")
    assert [node.name for node in onnx.load(repro / "model.onnx").graph.node] == ["planted"]


def test_a_bug_in_one_check_stops_no_other(backend, monkeypatch):
    check = jobs.check
    monkeypatch.setattr(jobs, "check", lambda model, **rest: 1 / 0 if "faulty" in str(model) else check(model, **rest))
    report = swept()
    assert (verdicts(report)["faulty"], verdicts(report)["good"], report.exit_code) == ("undecided", "sound", 3)
    assert "ZeroDivisionError" in str(report)


def test_a_backend_serves_many_models_but_none_after_a_fault(backend, monkeypatch):
    starts = []
    monkeypatch.setattr(jobs, "open_backend", lambda spec, timeout: starts.append(spec) or backend)
    ulpine.sweep(["zoo/good.onnx", "zoo/deep"], "stepped")
    assert len(starts) == 1
    starts.clear()
    ulpine.sweep(["zoo/faulty.onnx", "zoo/good.onnx"], "stepped")
    assert len(starts) == 2


def test_options_are_those_of_check(backend):
    assert swept(show="y").results[2].views
    with pytest.raises(TypeError, match="sede"):
        swept(sede=1)
    with pytest.raises(ulpine.UsageError, match="from a file"):
        swept(inputs={"x": normal(2, 16)})


def test_every_file_of_the_package_counts_as_its_source():
    _, digests = ledger._build()
    assert {"ulpine/web/static/player.js", "ulpine/sweeps/ledger.py"} <= set(digests)
    assert not any(name.endswith(".pyc") for name in digests)


def test_an_interrupted_sweep_resumes(backend):
    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swept(progress=interrupt)
    resumed = swept()
    assert resumed.reused == 2
    assert rulings(resumed) == rulings(swept(fresh=True))


def newer(backend, monkeypatch, **changes):
    identity = replace(backend.identity(), **changes)
    monkeypatch.setattr(backend, "identity", lambda: identity)


def same_size_and_time(backend, monkeypatch):
    before = Path("zoo/good.onnx").stat()
    save("zoo/good.onnx", seed=1)
    os.utime("zoo/good.onnx", ns=(before.st_atime_ns, before.st_mtime_ns))


def install_a_package(backend, monkeypatch):
    Path("site/kernels-2.dist-info").mkdir(parents=True)
    Path("site/kernels-2.dist-info/METADATA").write_text("Name: kernels\nVersion: 2\n")
    monkeypatch.syspath_prepend("site")


def spoil_records(backend, monkeypatch):
    for record in Path("out/sweep").iterdir():
        record.write_bytes(record.read_bytes()[:200])


@pytest.mark.parametrize(
    ("change", "options", "reused"),
    [
        (None, {}, 3),
        (None, {"seed": 0, "allow": [], "shapes": {}}, 3),
        (None, {"fresh": True}, 0),
        (None, {"seed": 1}, 0),
        (None, {"allow": "bf16"}, 0),
        (None, {"shapes": {"n": 2}}, 0),
        (None, {"inputs": "zoo/deep/inputs.npz"}, 1),
        (same_size_and_time, {}, 2),
        (lambda *_: save_apart(seed=1), {}, 2),
        (lambda *_: np.savez("zoo/deep/inputs.npz", x=normal(2, 16, seed=1)), {}, 2),
        (lambda *_: shutil.rmtree(next(Path("out").glob("faulty-*"))), {}, 2),
        (lambda *both: newer(*both, version="2"), {}, 0),
        (lambda *both: newer(*both, driver="another"), {}, 0),
        (lambda _, monkeypatch: monkeypatch.setattr(ledger, "_build", lambda: ["another Ulpine"]), {}, 0),
        (lambda _, monkeypatch: monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41"), {}, 0),
        (lambda _, monkeypatch: monkeypatch.setenv("GITHUB_RUN_ID", "2"), {}, 3),
        (lambda _, monkeypatch: monkeypatch.setattr(onnx, "__version__", "1.0"), {}, 0),
        (install_a_package, {}, 0),
        (spoil_records, {}, 0),
    ],
)
def test_a_result_is_reused_only_while_nothing_has_changed(backend, monkeypatch, change, options, reused):
    first = swept()
    if change:
        change(backend, monkeypatch)
    second = swept(**options)
    assert (second.reused, verdicts(second)) == (reused, verdicts(first))
    assert len(list(Path("out/sweep").iterdir())) == 3


def test_nothing_is_reused_from_another_processor(monkeypatch):
    """As when a CI cache brings the folder to a machine on which 8-bit products saturate."""
    assert [ulpine.sweep("zoo/deep", "numpy", out="out", jobs=1).reused for _ in range(2)] == [0, 1]
    found = np.show_config("dicts")["SIMD Extensions"].get("found") or pytest.skip("no instruction set is optional")
    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", found[-1])
    assert ulpine.sweep("zoo/deep", "numpy", out="out", jobs=1).reused == 0


def test_nothing_is_reused_from_a_runtime_without_a_version(backend, monkeypatch):
    newer(backend, monkeypatch, version="")
    swept()
    assert swept().reused == 0


@pytest.mark.parametrize("spared", [[], ["y"]], ids=["every run", "every run but the whole model's"])
def test_a_crash_is_tried_again(backend, monkeypatch, spared):
    run = backend.run

    def crash(graph, *rest):
        if [port.name for port in graph.outputs] != spared or len(graph.nodes) < 2:
            raise CrashError("planted crash")
        return run(graph, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(backend, "run", crash)
        assert verdicts(swept())["good"] == "undecided"
    assert verdicts(swept()) == {"cut": "undecided", "faulty": "wrong", "good": "sound", "apart": "sound"}


def test_a_model_that_changes_during_its_check_is_not_recorded(backend, monkeypatch):
    def swap_first(job):
        if Path(job.model).stem == "faulty":
            save("zoo/faulty.onnx")
        return jobs.perform(job)

    with monkeypatch.context() as patch:
        patch.setattr(course, "perform", swap_first)
        assert verdicts(swept())["faulty"] == "sound"
    save("zoo/faulty.onnx", inner="planted")
    assert verdicts(swept())["faulty"] == "wrong"


def test_which_files_are_models():
    for path in ("zoo/LOUD.ONNX", "zoo/._good.onnx", "zoo/.venv/sample.onnx", "zoo/out/one/model.onnx"):
        save(path)
    Path("zoo/out/one/repro.json").touch()
    Path("zoo/deep/again").symlink_to("..", target_is_directory=True)
    assert [Path(name).stem for name in find_models(["zoo", "zoo"])] == ["LOUD", "cut", "faulty", "good", "apart"]
    assert [Path(name).stem for name in find_models(["zoo/out"])] == ["model"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("empty", "holds no .onnx file"),
        ("zoo --on nothing", "no backend called 'nothing'"),
        ("zoo --jobs 0", "at least one"),
        ("zoo --inputs missing.npz", "no file missing.npz"),
        ("zoo --inputs zoo/good.onnx", "not a kind of tensor file"),
        ("zoo --expected empty", "holds no samples"),
        ("zoo --shape x=large", "'large' is not a shape"),
        ("zoo --scheduler=", "address is empty"),
        ("zoo --html report --markdown report", "the same place"),
        ("zoo --html zoo/good.onnx", "is not a report"),
    ],
)
def test_bad_usage(line, words):
    Path("empty").mkdir()
    outcome = CliRunner().invoke(app, ["check", *line.split()])
    assert (outcome.exit_code, words in outcome.output) == (2, True), outcome.output


def test_a_process_that_dies_costs_only_its_own_job():
    pool = LocalPool(1)
    try:
        dying, following = pool.submit([], os._exit, 7), pool.submit([], abs, -2)
        assert "exited with status 7" in str(dying.exception())
        assert following.result() == 2
    finally:
        pool.close()


def test_a_cluster_gives_the_local_verdicts_although_a_worker_is_killed():
    Path("zoo/real").mkdir()
    onnx.save(model("g (float[2] x) => (float[2] y) { y = Exp(x) }"), "zoo/real/model.onnx")
    np.savez("zoo/real/inputs.npz", x=np.float32([1, 100]))  # it overflows, which makes a repro

    line = "check zoo --on onnxruntime --jobs 2 --json local.json --html local.html --markdown local.md"
    outcome = CliRunner().invoke(app, line.split())
    assert outcome.exit_code == 1, outcome.output
    assert outcome.output.startswith("model-fault: 1 of 5 checks")
    assert "real-model-onnxruntime-y" in Path("local.html").read_text(encoding="utf-8")
    assert "**model-fault**" in Path("local.md").read_text(encoding="utf-8")
    local = ulpine.Report.from_json(Path("local.json").read_bytes())

    # The models' paths are relative, and lead nowhere from the workers' folder.
    with two_workers() as cluster:
        far = ulpine.sweep(
            "zoo", "onnxruntime", out="far", scheduler=cluster.address, progress=cluster.kill_a_busy_worker
        )
        assert cluster.killed
        assert rulings(far) == rulings(local)
        assert json.loads(Path("far/real-model-onnxruntime-y/repro.json").read_bytes())["nodes"] == ["y"]
        assert ulpine.sweep("zoo", "onnxruntime", out="far", scheduler=cluster.address).reused == 4


def test_a_check_goes_only_to_workers_that_have_its_backend():
    """The runner lies in the folder of only one worker, which is busy while the other is idle."""
    with two_workers() as cluster:
        runner = cluster.folders["first"] / "runner"
        runner.write_text(f"#!{sys.executable}\n" + (Path(__file__).parents[2] / "examples/runner.py").read_text())
        runner.chmod(0o755)
        for seed in range(4):
            save(f"few/{seed}.onnx", seed=seed)
        far = ulpine.sweep("few", "command:./runner {model} {inputs} {outputs}", scheduler=cluster.address)
    assert [result.verdict for result in far.results] == ["sound"] * 4


class Changing(InProcess):
    """As on a cluster, a job stays pending once its places are gone. The first check takes its worker down."""

    def __init__(self, successors):
        super().__init__(1)
        self.present, self.successors, self.checked_at = ["able", "bare"], list(successors), set()

    def places(self):
        return self.present

    def submit(self, places, function, *arguments):
        future = Future()
        if function is jobs.identify and places == ["bare"]:
            future.set_exception(ulpine.UsageError("not installed"))
        elif function is jobs.perform and self.successors:
            self.present = ["bare", *self.successors.pop(0)]
        else:
            self.checked_at.update(places if function is jobs.perform else ())
            future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize(
    ("successors", "checked_at", "words"),
    [
        ([["new"]], {"new"}, "sound"),
        ([[]], set(), "No worker that has stepped is left"),
        ([["second"], ["third"], ["fourth"]], set(), "died 3 times"),
    ],
)
def test_a_check_whose_workers_have_left(backend, monkeypatch, successors, checked_at, words):
    pool = Changing(successors)
    monkeypatch.setattr(course, "LocalPool", lambda width: pool)
    monkeypatch.setattr(course, "_RESTART_SECONDS", 0)
    assert words in str(ulpine.sweep("zoo/good.onnx", "stepped"))
    assert pool.checked_at == checked_at
