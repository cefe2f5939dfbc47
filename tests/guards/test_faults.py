"""Signals, killed workers and full disks, with real processes."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import onnx
import psutil
import pytest

import ulpine
from tests.backends.support import RELU, X, ended, eventually, program
from tests.support.backends import Stepped
from tests.support.graphs import model
from tests.support.judging import judge
from ulpine.api.folders import write_files
from ulpine.api.targets import replacing
from ulpine.backends import open_backend
from ulpine.backends.adapters import adapter_for
from ulpine.backends.isolated import IsolatedBackend
from ulpine.backends.spec import parse
from ulpine.errors import CrashError, UsageError
from ulpine.graph.evaluate import declared_step

# Leaves a child in a session of its own, as a browser does, and waits until it is told to go on.
WAITING = """
import pathlib, subprocess, sys, time
subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
pathlib.Path(__file__ + ".up").touch()
while not pathlib.Path(__file__).with_name("go").exists():
    time.sleep(0.05)
sys.exit("went on")
"""
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    onnx.save(model("g (float[3] x) => (float[3] y) { y = Relu(x) }"), "m.onnx")
    return tmp_path / "temp"


def started(folder, *line, hangup=signal.SIG_DFL):
    """The command, once its backend's program is running, and all that it has started."""
    command = subprocess.Popen(
        [sys.executable, "-m", "ulpine", *line, "--on", program(folder, WAITING)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
    )
    eventually(lambda: any(folder.glob("*.up")))
    return command, psutil.Process(command.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("send", "number", "subject"),
    [(os.kill, signal.SIGTERM, "m.onnx"), (os.killpg, signal.SIGHUP, "m.onnx"), (os.kill, signal.SIGKILL, ".")],
    ids=["cancelled", "terminal closed", "sweep killed"],
)
def test_an_ended_check_leaves_nothing(send, number, subject, tmp_path, scratch):
    Path("r.json").write_text("earlier")
    command, family = started(tmp_path, "check", subject, "--json", "r.json")
    send(command.pid, number)
    assert command.communicate(timeout=60)[0] == ""
    assert command.returncode == (-number if number == signal.SIGKILL else 128 + number)
    eventually(lambda: all(map(ended, family)))
    assert (list(scratch.iterdir()), list(tmp_path.glob(".*")), Path("r.json").read_text()) == ([], [], "earlier")


# Stands for a process whose main thread hears a signal too late: its handler only takes note.
DEAF = """
import signal, sys, ulpine
signal.signal(int(sys.argv[1]), lambda *_: None)
try:
    print(getattr(ulpine, sys.argv[2])("m.onnx", sys.argv[3]))
except (KeyboardInterrupt, SystemExit) as ending:
    print(repr(ending))
"""


@pytest.mark.parametrize(
    ("number", "function", "ending"),
    [
        (signal.SIGHUP, "check", "SystemExit(129)"),
        (signal.SIGINT, "check", "KeyboardInterrupt()"),
        (signal.SIGTERM, "sweep", "SystemExit(143)"),
    ],
)
def test_a_signal_to_the_group_is_never_blamed_on_the_backend(number, function, ending, tmp_path):
    line = [sys.executable, "-c", DEAF, str(int(number)), function, program(tmp_path, WAITING)]
    command = subprocess.Popen(line, stdout=subprocess.PIPE, text=True, start_new_session=True)
    eventually(lambda: any(tmp_path.glob("*.up")))
    family = psutil.Process(command.pid).children(recursive=True)
    os.killpg(command.pid, number)
    assert command.communicate(timeout=60)[0].strip() == ending
    eventually(lambda: all(map(ended, family)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_during_a_finaliser_is_not_lost(number):
    script = f"""
import signal, time, weakref
from ulpine.cli import console
console.unwind_on_signals()
with console.failures_as_exits():
    weakref.finalize(set(), signal.raise_signal, {int(number)})
    for _ in range(600):
        time.sleep(0.05)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (128 + number, False)


def test_a_signal_that_ended_an_idle_worker_excuses_no_later_crash(tmp_path, scratch):
    with closing(open_backend(program(tmp_path, "import os; os.abort()"))) as backend:
        backend.identity()
        guard, worker = sorted(
            (child for child in psutil.Process().children() if str(scratch) in "".join(child.cmdline())),
            key=lambda child: len(child.cmdline()),
        )
        with pytest.raises(CrashError):
            backend.run(RELU, {"x": X})
        guard.send_signal(signal.SIGINT)
        eventually(lambda: ended(worker))
        with pytest.raises(CrashError, match="SIGABRT"):
            backend.run(RELU, {"x": X})


def test_a_worker_behind_a_launcher_ends_with_its_backend(scratch):
    """In a Windows venv, `python.exe` starts the real interpreter and waits for it."""
    launcher = [sys.executable, "-c", "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])"]
    backend = IsolatedBackend(adapter_for(parse("numpy")), launcher, 60)
    backend.identity()
    family = [c for c in psutil.Process().children(recursive=True) if str(scratch) in "".join(c.cmdline())]
    assert len(family) == 3
    family[-1].suspend()  # so that it cannot end by itself when its pipe closes
    backend.close()
    eventually(lambda: all(map(ended, family)))


def test_ctrl_c_is_heard_even_if_the_backends_thread_receives_it():
    heard = threading.Event()
    waits = []

    def step(call, _):
        if not waits:
            heard.wait(1)  # for the main thread to start waiting
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            waits.append(heard.wait(20))
        return declared_step(call)

    earlier = signal.signal(signal.SIGINT, lambda *_: heard.set())
    try:
        judge(RELU, Stepped(step))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert waits == [True]


def test_under_nohup_a_closed_terminal_ends_nothing(tmp_path):
    command, family = started(tmp_path, "run", "m.onnx", hangup=signal.SIG_IGN)
    os.killpg(command.pid, signal.SIGHUP)
    psutil.wait_procs(family, timeout=1)
    Path("go").touch()
    printed = command.communicate()[0]
    family[-1].kill()  # the child that the program left behind when it ended by itself
    assert "went on" in printed


def test_a_killed_worker_leaves_no_orphan(tmp_path, scratch):
    with closing(open_backend(program(tmp_path, WAITING))) as backend, ThreadPoolExecutor(1) as pool:
        run = pool.submit(backend.run, RELU, {"x": X})
        eventually(lambda: any(tmp_path.glob("*.up")))
        (worker,) = (c for c in psutil.Process().children() if c.children() and str(scratch) in c.cmdline()[-1])
        family = worker.children(recursive=True)
        worker.kill()
        assert isinstance(run.exception(), CrashError)
        assert len(family) == 2
        eventually(lambda: all(map(ended, family)))


@pytest.mark.parametrize("file", ["worker.log", "model.onnx"])
def test_a_full_temporary_folder_is_not_blamed_on_the_backend(file, scratch, monkeypatch):
    opener = Path.open

    def open_on_a_full_disk(path, *arguments, **options):
        if path.name == file and path.is_relative_to(scratch):
            raise FULL
        return opener(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    with pytest.raises(UsageError, match=r"No space left.*TMPDIR"):
        ulpine.check(onnx.load("m.onnx"), "onnxruntime")
    eventually(lambda: not list(scratch.iterdir()))


@pytest.mark.parametrize("failure", [FULL, KeyboardInterrupt()])
def test_a_file_is_replaced_whole_or_not_at_all(failure, tmp_path):
    Path("r.json").write_text("earlier")
    with pytest.raises((UsageError, KeyboardInterrupt)), replacing(Path("r.json")) as file:
        file.write(b"half")
        raise failure
    assert (Path("r.json").read_text(), list(tmp_path.glob(".*"))) == ("earlier", [])


@pytest.mark.parametrize("failure", [FULL, KeyboardInterrupt()])
def test_an_export_is_replaced_whole_or_not_at_all(failure, monkeypatch):
    write_files(Path("site"), {"a": b"old", "b": b"old"})
    before = {path: path.read_bytes() for path in Path("site").iterdir()}
    writer = Path.write_bytes

    def write(path, data):
        if path.name == "b":
            raise failure
        return writer(path, data)

    monkeypatch.setattr(Path, "write_bytes", write)
    for folder in ("site", "new"):
        with pytest.raises((UsageError, KeyboardInterrupt)):
            write_files(Path(folder), {"a": b"new", "b": b"new"})
    assert {path: path.read_bytes() for path in Path("site").iterdir()} == before
    assert not Path("new").exists()


def test_a_message_that_nobody_reads_does_not_turn_bad_usage_into_a_verdict(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed_pipe:
        line = [sys.executable, "-m", "ulpine", "inspect", tmp_path / "missing.onnx"]
        assert subprocess.run(line, stderr=closed_pipe).returncode == 2


def test_a_check_without_a_console_keeps_its_verdict_and_its_report(tmp_path):
    onnx.save(model("g (float[3] x) => (float[3] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    script = "import sys, ulpine.cli; sys.stdout = sys.stderr = None; ulpine.cli.main()"  # as under pythonw
    line = [sys.executable, "-c", script, "check", "m.onnx", "--on", "numpy", "--json", "r.json"]
    assert subprocess.run(line, cwd=tmp_path).returncode == 0
    assert ulpine.Report.from_json((tmp_path / "r.json").read_bytes()).verdict == "sound"
