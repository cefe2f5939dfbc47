"""Limits, failures and the three launch modes."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.engine.support import checked_run
from tests.support.graphs import graph, model, normal
from ulpine import Session
from ulpine.engine import Engine
from ulpine.engine.compiler import Compiler
from ulpine.engine.gpu.device import device
from ulpine.engine.gpu.player import Player
from ulpine.engine.gpu.validation import run_validated
from ulpine.engine.ir.tensor import FLOAT, Input, Map
from ulpine.engine.plan import Target
from ulpine.engine.wgsl import numbers
from ulpine.errors import BackendError, UsageError

NEGATION = "g (float[600] x) => (float[600] y) { y = Neg(x) }"
NEGATE = graph(NEGATION)
X = normal(600)


def negate_plan():
    engine = Engine(NEGATE)
    engine.run({"x": X})
    return engine.plans()[0]


def with_dispatch(plan, **changes):
    return replace(plan, dispatches=(replace(plan.dispatches[0], **changes),))


@pytest.mark.parametrize("launch", ["unchecked", "checked", "validate"])
def test_an_index_out_of_range_is_an_error_and_the_engine_goes_on(launch):
    g = graph(
        "g (int64[2] i, int64[2] j) => (float a, float b) { a = Gather(w, i)\n b = Gather(w, j) }", w=normal(5, 4)
    )
    engine, good = Engine(g, launch=launch), np.array([-5, 4])
    for bad in (5, -6, 2**32 + 1):
        with pytest.raises(BackendError, match=r"node b: .*outside"):
            engine.run({"i": good, "j": np.array([0, bad])})
    np.testing.assert_array_equal(engine.run({"i": good, "j": good})["b"], g.weights["w"][good])


def test_int64_is_never_cut_silently():
    g = graph("g (int64[2] x) => (int64 y) { y = Mul(x, x) }")
    big = np.array([3, 100_000])
    np.testing.assert_array_equal(Engine(g).run({"x": big})["y"], big * big)
    narrow = Engine(g, target=Target())
    for feed in (big, big * big):
        with pytest.raises(BackendError, match="does not fit"):
            narrow.run({"x": feed})
    assert narrow.run({"x": np.array([3, -4])})["y"].tolist() == [9, 16]


def test_a_formula_that_strays_is_clamped_or_reported():
    x = Input((8,), FLOAT, "x")
    stray = Map((8,), FLOAT, lambda point: x[point[0] + 3])
    stray.node = "culprit"
    gpu, feed = device(None), {"x": np.arange(8, dtype=np.float32)}
    guarded = Player(gpu, Compiler(gpu.target).compile({"y": stray}), checked=False)
    assert guarded.run(feed)["y"].tolist() == [3, 4, 5, 6, 7, 7, 7, 7]
    watched = Player(gpu, Compiler(gpu.target, validate=True).compile({"y": stray}), checked=True)
    with pytest.raises(BackendError, match="node culprit: kernel map reached outside its buffer"):
        run_validated(watched, feed)


def test_validation_finds_unwritten_output():
    player = Player(device(None), with_dispatch(negate_plan(), workgroups=(1, 1)), checked=True)
    with pytest.raises(BackendError, match="node y: kernel map left 88 elements unwritten"):
        run_validated(player, {"x": X})


def test_a_result_that_looks_like_the_poison_passes():
    checked_run(NEGATE, {"x": -np.full(2400, 0xA5, np.uint8).view(np.float32)})


@pytest.mark.parametrize("checked", [True, False])
def test_a_shader_that_does_not_compile_names_its_node(checked):
    with pytest.raises(BackendError, match="node y: kernel map failed to compile"):
        Player(device(None), with_dispatch(negate_plan(), source="@compute fn main( {"), checked)
    checked_run(NEGATE)


def test_memory_that_cannot_be_had_names_its_node():
    plan = negate_plan()
    with pytest.raises(BackendError, match=r"node y: .* could not be allocated"):
        Player(device(None), replace(plan, buffers=tuple(replace(b, nbytes=1 << 45) for b in plan.buffers)), False)
    checked_run(NEGATE)


def test_weights_past_the_binding_limit_are_split_and_other_tensors_refused():
    small = replace(device(None).target, binding_bytes=2048)
    text = "g (int64[3] i) => (float y) { e = Gather(w, i)\n t = Transpose(w)\n y = MatMul(e, t) }"
    checked_run(graph(text, w=normal(101, 12)), {"i": np.array([0, 57, 100])}, target=small)
    with pytest.raises(BackendError, match=r"node y: a tensor of shape \(600,\) takes 2,400 bytes"):
        Engine(NEGATE, target=small).run({"x": X})


def test_a_lost_device_is_an_error():
    script = """
from tests.engine.test_safety import *
from ulpine.engine.gpu import native
sessions = [Session(model(NEGATION), on) for on in ("wgpu", "wgpu,launch=validate")]
for session in sessions * 6:
    session.run({"x": X})
device(None).handle.destroy()
native.lib.wgpuDevicePoll(device(None).handle._internal, True, native.ffi.NULL)  # now wgpu destroys its buffers too
for session in (*sessions, *sessions, Session(model(NEGATION))):
    for attempt in (session.run, session.profile):
        with pytest.raises(BackendError, match=r"(?s)(node y|tensor x).*lost"):
            attempt({"x": X})
"""
    run_script(script)


def run_script(script):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2], timeout=120)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_gets_an_error_and_its_parent_goes_on():
    script = """
from tests.engine.test_safety import *
import multiprocessing
sessions = [Session(model(NEGATION))]
sessions[0].run({"x": X})
def child():
    for attempt in (lambda: sessions[0].run({"x": X}), lambda: Session(model(NEGATION))):
        with pytest.raises(BackendError, match="forked.*spawn"):
            attempt()
    sessions.clear()
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(60)
assert process.exitcode == 0
assert (sessions[0].run({"x": X})["y"] == -X).all()
"""
    run_script(script)


@pytest.mark.parametrize("on", ["wgpu", "numpy"])
@pytest.mark.parametrize("count", [360_000, 10])
def test_a_session_keeps_its_weights_when_their_file_is_overwritten(tmp_path, on, count):
    proto = model("g (float[N,600] x) => (float[N,600] y) { y = MatMul(x, w) }", w=np.ones((600, 600), np.float32))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    session = Session(tmp_path / "m.onnx", on)
    np.full(count, 2, np.float32).tofile(tmp_path / "m.data")
    assert (session.run({"x": np.ones((1, 600), np.float32)})["y"] == 600).all()


def test_every_kind_of_float_constant_keeps_its_bits():
    edges = [0x7F7FFFFF, 0xFF7FFFFF, 0x7F800000, 0xFF800000, 0x7FC00000, 0x80000000, 1, 0x807FFFFF, 0x15AE43FD]
    words = np.array([*edges, *np.random.default_rng(0).integers(0, 0x7F800000, 23)], np.uint32)
    nodes = "\n".join(f"y{n} = Where(c, k{n}, x)" for n in range(len(words)))
    joined = ", ".join(f"y{n}" for n in range(len(words)))
    constants = {f"k{n}": value for n, value in enumerate(words.view(np.float32))}
    g = graph(f"g (bool[1] c, float[1] x) => (float y) {{ {nodes}\n y = Concat<axis=0>({joined}) }}", **constants)
    result = Engine(g).run({"c": np.array([True]), "x": normal(1)})["y"]
    np.testing.assert_array_equal(result.view(np.uint32), words)


def test_the_lowest_float_is_written_as_browsers_need_it():
    assert numbers.literal(float(np.finfo(np.float32).min), "f32") == "(-«0x1.fffffep+127f»)"


def test_operands_of_different_types_are_refused_in_words():
    g = graph("g (float[600] x) => (float y) { y = Div(x, n) }", n=np.int64(5))
    with pytest.raises(BackendError, match=r"node y: .*float32 and int64"):
        Engine(g).run({"x": X})


def test_bad_options():
    with pytest.raises(UsageError, match="not a launch mode"):
        Engine(NEGATE, launch="fast")
    with pytest.raises(UsageError, match="no wgpu adapter 99"):
        Engine(NEGATE, 99)


def test_kernels_on_swiftshader():
    """There a write past the end lands on the last element, where lavapipe drops it."""
    driver = os.environ.get("SWIFTSHADER_ICD", "/usr/lib/chromium/vk_swiftshader_icd.json")
    assert Path(driver).exists(), "install Debian's chromium-common, or set SWIFTSHADER_ICD"
    chosen = "tiling or odd_sizes or softmax or workgroups or (attention and guarded)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        str(Path(__file__).with_name("test_kernels.py")),
        "-k",
        chosen,
    ]
    subprocess.run(
        command, check=True, env={**os.environ, "VK_ICD_FILENAMES": driver, "VK_DRIVER_FILES": driver}, timeout=600
    )
