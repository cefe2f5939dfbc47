"""Crashes, hangs and interruptions, with real processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.backends.support import ENDLESS, EXAMPLE, RELU, X, assert_same, ended, eventually, program
from tests.support.graphs import graph, normal
from ulpine.backends import Feed, default_specs
from ulpine.backends.endings import ending
from ulpine.errors import BackendError

# Ignores Ctrl-C, as any Python program does while it hangs in native code. Its child marks that both are running.
STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
subprocess.Popen([sys.executable, "-c", "import sys, time; open(sys.argv[1], 'w'); time.sleep(600)", __file__ + ".up"])
time.sleep(600)
"""


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Makes new interpreters run some source when they start."""

    def plant(source):
        (tmp_path / "sitecustomize.py").write_text(source, encoding="utf-8")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return plant


def before_each_run(statement):
    return f"""
import ctypes, os, sys
if sys.orig_argv[3:4] and sys.orig_argv[3].endswith("launch.py"):
    import onnxruntime
    original = onnxruntime.InferenceSession.run
    def run(self, names, feed):
        if feed["x"][0] > 0:
            {statement}
        return original(self, names, feed)
    onnxruntime.InferenceSession.run = run
"""


def worker_of(scratch):
    (worker,) = (
        child
        for child in psutil.Process().children()
        if not ended(child) and str(scratch) in child.cmdline()[-1] and "launch.py" in " ".join(child.cmdline())
    )
    return worker


def assert_works(backend):
    assert_same(backend.run(RELU, {"x": -abs(X)}).outputs[0], {"y": 0 * abs(X)})


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("os.write(2, b'shader \\xff failed\\n'); os.abort()", "onnxruntime was killed by SIGABRT\nshader . failed$"),
        ("ctypes.string_at(0)", "killed by SIGSEGV$"),
        ("print('giving up'); os._exit(7)", "exited with status 7\ngiving up$"),
        ("sys.exit(0)", "exited with status 0$"),
        ("raise MemoryError", "^MemoryError$"),
    ],
)
def test_a_crash_becomes_an_error_and_the_backend_recovers(opened, sabotage, statement, words):
    sabotage(before_each_run(statement))
    backend = opened("onnxruntime")
    with pytest.raises(BackendError, match=words):
        backend.run(RELU, {"x": X})
    assert_works(backend)


def test_a_runtime_that_fails_to_load_is_an_error(opened, sabotage, tmp_path):
    sabotage("")
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('libcudart.so is missing')")
    with pytest.raises(BackendError, match=r"libcudart\.so is missing"):
        opened("onnxruntime").identity()


def test_chatter_reaches_neither_the_terminal_nor_the_channel(opened, sabotage, capfd):
    chatter = "os.write(1, b'x' * 200_000); os.write(2, b'y' * 200_000); sys.stdin.read()"
    sabotage("print('hello', end='', flush=True)" + before_each_run(chatter))
    assert opened("onnxruntime").run(RELU, {"x": X}).outputs[0]["y"].tolist() == [1, 0, 3]
    assert capfd.readouterr() == ("", "")


def test_files_in_the_working_directory_are_not_imported(opened, tmp_path, monkeypatch):
    for name in ("numpy", "onnxruntime", "signal"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert_works(opened("onnxruntime"))


@pytest.mark.parametrize("spec", ["onnxruntime", "openvino"])
def test_the_worker_needs_only_numpy_and_its_runtime(opened, sabotage, spec):
    sabotage("import sys; sys.modules.update(dict.fromkeys(['onnx', 'ml_dtypes', 'scipy', 'psutil', 'platformdirs']))")
    assert_works(opened(spec))


def test_one_worker_serves_many_runs_from_many_threads(opened, scratch):
    backend = opened("onnxruntime")
    backend.identity()
    worker = worker_of(scratch)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda seed: backend.run(RELU, {"x": normal(3, seed=seed)}), range(40)))
    for seed, run in enumerate(runs):
        assert_same(run.outputs[0], {"y": normal(3, seed=seed).clip(0)})
    assert not ended(worker)


def test_a_worker_that_died_while_idle_is_replaced(opened, scratch):
    backend = opened("onnxruntime")
    assert_works(backend)
    worker = worker_of(scratch)
    worker.kill()
    eventually(lambda: ended(worker) and worker.num_threads() == 1)
    assert_works(backend)


def test_a_hang_is_stopped(opened):
    backend = opened("onnxruntime", timeout=1.5)
    with pytest.raises(BackendError, match=r"no answer within 1\.5 s"):
        backend.run(ENDLESS, {"x": X})
    assert_works(backend)


def test_closing_ends_a_run_and_all_that_it_started(opened, scratch, tmp_path):
    backend = opened(program(tmp_path, STUBBORN))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(backend.run, RELU, {"x": X})
        eventually(lambda: any(tmp_path.glob("*.up")))
        family = [worker_of(scratch), *worker_of(scratch).children(recursive=True)]
        backend.close()
        assert isinstance(run.exception(), BackendError)
    assert len(family) == 3
    eventually(lambda: all(map(ended, family)))
    with pytest.raises(BackendError, match="closed"):
        backend.run(RELU, {"x": X})


@pytest.mark.parametrize("end", ["kill", "Ctrl-C", "Ctrl-C with the run in a thread"])
def test_nothing_outlives_the_parent(scratch, tmp_path, end):
    source = f"""
import signal, sys
from concurrent.futures import ThreadPoolExecutor
from tests.backends.support import RELU, X
from ulpine.backends import open_backend
signal.signal(signal.SIGINT, signal.default_int_handler)
run = open_backend(sys.argv[1]).run
{"ThreadPoolExecutor().submit(run, RELU, dict(x=X)).result()" if "thread" in end else "run(RELU, dict(x=X))"}
"""
    arguments = [sys.executable, "-c", source, program(tmp_path, STUBBORN)]
    root = __file__.rpartition("tests")[0]
    with subprocess.Popen(arguments, cwd=root, start_new_session=True, stderr=subprocess.DEVNULL) as parent:
        eventually(lambda: any(tmp_path.glob("*.up")))
        family = psutil.Process(parent.pid).children(recursive=True)
        if end == "kill":
            parent.kill()
        else:
            os.killpg(parent.pid, signal.SIGINT)
    assert len(family) == 4  # the guard, the worker, the program and its child
    eventually(lambda: all(map(ended, family)))
    assert not list(scratch.iterdir())


def test_a_crash_on_windows_is_named():
    assert ending(0xC0000005) == "crashed (access violation)"


def test_the_defaults_take_every_gpu_and_survive_a_driver_that_crashes(sabotage, swiftshader):
    sabotage("""
import os, sys, types
if sys.orig_argv[4:6] == ["scout", "onnxruntime"]:
    os.abort()
core = types.SimpleNamespace(available_devices=["CPU", "GPU.0", "GPU.1"])
sys.modules["openvino"] = types.SimpleNamespace(Core=lambda: core)
""")
    assert default_specs() == ["onnxruntime", "openvino", "torch", "openvino:gpu.0", "openvino:gpu.1"]


def test_earlier_feeds_run_first_on_the_same_built_model(sabotage, opened):
    sabotage(before_each_run('feed = self.__dict__.setdefault("held", feed)'))
    backend, first = opened("onnxruntime"), np.float32([5, 6, 7])
    run = backend.run(RELU, Feed({"x": X}, [{"x": first}]), 2)
    assert run.earlier == 1
    assert [outputs["y"].tolist() for outputs in run.outputs] == [[5, 6, 7]] * 2
    assert backend.run(RELU, {"x": X}).outputs[0]["y"].tolist() == [1, 0, 3]


@pytest.mark.parametrize("statement", ["os.abort()", "raise ValueError('no')"])
def test_an_earlier_feed_that_fails_is_left_out(sabotage, opened, statement):
    sabotage(before_each_run(statement))
    backend, good, bad = opened("onnxruntime"), {"x": -abs(X)}, {"x": X}
    run = backend.run(RELU, Feed(good, [bad, good, bad]))
    assert (run.earlier, run.outputs[0]["y"].tolist()) == (1, [0, 0, 0])
    with pytest.raises(BackendError):
        backend.run(RELU, Feed(bad, [good]))


def test_a_command_runs_no_earlier_feeds(opened):
    assert opened(EXAMPLE).run(RELU, Feed({"x": X}, [{"x": -X}])).earlier == 0


def test_a_runtime_may_keep_to_the_first_shape_that_it_ran(sabotage, opened):
    sabotage(before_each_run('assert self.__dict__.setdefault("shape", feed["x"].shape) == feed["x"].shape'))
    backend, relu = opened("onnxruntime"), graph("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    assert backend.run(relu, Feed({"x": X}, [{"x": X[:2]}, {"x": 2 * X}])).earlier == 1
    assert backend.run(relu, Feed({"x": X}, [{"x": X[:2]}])).earlier == 0
