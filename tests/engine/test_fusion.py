"""What becomes one kernel, and that it still computes the same."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.support import assert_close, checked_run, kernels, random_feed
from tests.support.graphs import graph, normal
from ulpine.engine import Engine
from ulpine.engine.gpu.device import device
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.plan import SIZES, Target
from ulpine.graph.model import Port

BLOCK = graph(
    """g (float[1,4,6,6] x) => (float y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        r = Relu(c)
        d = Conv(r, v)
        s = Add(d, r)
        y = Relu(s)
    }""",
    w=normal(12, 4, 3, 3),
    b=normal(12),
    v=normal(12, 12, 1, 1),
)


def test_a_residual_block_is_one_kernel_for_each_convolution():
    dispatches = checked_run(BLOCK).plans()[0].dispatches
    assert [dispatch.nodes for dispatch in dispatches] == [("c", "r"), ("d", "s", "y")]


def test_without_fusion_each_node_has_its_own_kernel():
    dispatches = checked_run(BLOCK, fuse=False).plans()[0].dispatches
    assert [dispatch.nodes for dispatch in dispatches] == [(node.label,) for node in BLOCK.nodes]


def test_a_reader_sees_the_very_value_that_was_exposed():
    g = graph("g (float16[64] a, float16[64] b) => (float16 y) { p = Mul(a, b)\n y = Sub(p, a) }")
    feed = random_feed(g)
    outputs = Engine(replace(g, outputs=(Port("p"), Port("y")))).run(feed)
    np.testing.assert_array_equal(outputs["y"], outputs["p"] - feed["a"])


def test_an_epilogue_follows_reshapes_and_transpositions():
    text = """g (float[10,16] x, float[3,10,4] other) => (float y) {
        p = MatMul(x, w)
        heads = Reshape(p, shape)
        turned = Transpose<perm=[1,0,2]>(heads)
        y = Add(turned, other)
    }"""
    assert kernels(checked_run(graph(text, w=normal(16, 12), shape=[10, 3, 4]))) == ["product"]


def test_a_layer_norm_that_is_spelled_out_is_one_kernel():
    text = """g (float[2,5,24] x) => (float y) {
        mean = ReduceMean<axes=[-1]>(x)
        centred = Sub(x, mean)
        squared = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squared)
        deviation = Sqrt(variance)
        normal = Div(centred, deviation)
        y = Mul(normal, scale)
    }"""
    assert kernels(checked_run(graph(text, 11, two=np.float32(2), scale=normal(24)))) == ["rows"]


def test_attention_whose_weights_are_wanted_is_not_fused():
    text = (
        "g (float[2,20,16] q, float[2,16,20] k) => (float y) { s = MatMul(q, k)\n p = Softmax(s)\n y = MatMul(p, q) }"
    )
    assert kernels(checked_run(graph(text))) == ["attention"]
    assert kernels(checked_run(graph(text.replace("(float y)", "(float y, float p)")))) == [
        "product",
        "rows",
        "product",
    ]
    assert kernels(checked_run(graph(text.replace("Softmax", "Softmax<axis=1>")))) == ["product", "rows", "product"]


def test_a_chain_is_cut_at_a_browsers_eight_buffers():
    inputs = ", ".join(f"float[12] x{n}" for n in range(20))
    chain = "\n".join(f"s{n} = Add({f's{n - 1}' if n > 1 else 'x0'}, x{n})" for n in range(1, 20))
    plan = checked_run(graph(f"g ({inputs}) => (float s19) {{ {chain} }}"), target=Target()).plans()[0]
    assert 1 < len(plan.dispatches) <= 5
    assert all(sum(binding.buffer != SIZES for binding in d.bindings) <= 8 for d in plan.dispatches)


def test_layers_that_differ_only_in_a_constant_get_their_own_kernels():
    layers = "\n".join(f"p{n} = MatMul(h{n}, w)\n h{n + 1} = Mul(p{n}, k{n})" for n in range(5))
    scales = {f"k{n}": np.float32(scale) for n, scale in enumerate([0.5, 0.5, 0.25, 0.5, 0.5])}
    plan = checked_run(graph(f"g (float[5,12] h0) => (float h5) {{ {layers} }}", w=normal(12, 12), **scales)).plans()[0]
    assert len({dispatch.source for dispatch in plan.dispatches}) == 2
    assert sum(buffer.contents is None for buffer in plan.buffers) == 2  # five results take turns in two buffers


def random_graph(seed):
    """Square tensors, so that any operator can follow any other."""
    rng = random.Random(seed)
    n = rng.choice([4, 6, 10, 12])
    forms = [
        *["Add({a}, {b})", "Mul({a}, {b})", "Relu({a})", "Tanh({a})"],
        *["Transpose<perm=[0,2,1]>({a})", "MatMul({a}, {b})", "Softmax<axis={axis}>({a})"],
        "Slice({a}, last, before_first, two, last)",
        "ReduceMean<axes=[{axis}]>({a})\n{out} = Sub({b}, {step})",
        "Concat<axis={axis}>({a}, {b})\n{out} = Slice({step}, one, end, axis{axis})",
        "Reshape({a}, folded)\n{step}t = Transpose({step})\n{out} = Reshape({step}t, square)",
    ]
    names, lines = ["x", "z"], []
    for number in range(9):
        form, out = rng.choice(forms), f"t{number}"
        step = f"u{number}" if "\n" in form else out
        operands = {"a": names[-1], "b": rng.choice(names), "axis": rng.choice([1, 2])}
        lines.append(f"{step} = " + form.format(out=out, step=step, **operands))
        names.append(out)
    outputs = ", ".join(f"float {name}" for name in {names[-1]: 0, rng.choice(names[2:]): 0})
    lists = {"one": [1], "two": [2], "last": [-1], "before_first": [-99], "end": [n + 1], "axis1": [1], "axis2": [2]}
    text = f"g (float[2,{n},{n}] x, float[2,{n},{n}] z) => ({outputs}) {{ {chr(10).join(lines)} }}"
    return graph(text, 17, folded=[n, 2, n], square=[2, n, n], **lists)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    g = random_graph(seed)
    feed = {name: value / 2 for name, value in random_feed(g).items()}
    assert_close(Engine(g, launch="validate").run(feed), g, feed)


@pytest.mark.parametrize(("last", "dispatches"), [("Neg(v)", 1), ("Add(v, k)", 2), ("Add(v, s)", 3)])
def test_products_of_one_operand_share_a_kernel_unless_one_waits_for_another(last, dispatches):
    text = f"""g (float[21,24] x) => (float a, float b, float c) {{
        q = MatMul(x, wq)
        a = Relu(q)
        k = MatMul(x, wk)
        b = Tanh(k)
        s = Softmax(b)
        v = MatMul(x, wv)
        c = {last}
    }}"""
    g = graph(text, wq=normal(24, 20), wk=normal(24, 20, seed=1), wv=normal(24, 20, seed=2))
    engine = checked_run(g, target=replace(device(None).target, software=False, cores=128))
    assert len(kernels(engine)) == dispatches


@pytest.mark.parametrize("count", [23, 1000])
def test_the_work_of_writing_a_chain_is_in_proportion_to_its_length(count, monkeypatch):
    """Each square reads the one before it twice, and a short chain is computed inside the reduction."""
    squares = "  ".join(f"x{n + 1} = Mul(x{n}, x{n})" for n in range(count))
    g = graph(f"g (float[4,24] x0) => (float y) {{ {squares}  y = ReduceSum(x{count}) }}")
    reads, at = itertools.count(), Tensor.at

    def counted(tensor, point):
        assert next(reads) < 50 * count
        return at(tensor, point)

    monkeypatch.setattr(Tensor, "at", counted)
    engine = checked_run(g, {"x0": np.sign(normal(4, 24))})
    assert len({dispatch.source for dispatch in engine.plans()[0].dispatches}) <= 3
