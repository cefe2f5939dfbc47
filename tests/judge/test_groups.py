"""Faults that vanish when they are observed, and healthy fusions that look like faults."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import backends
from tests.support.backends import Stepped, editing, faulty, fused, named, narrow_step
from tests.support.graphs import graph, normal
from tests.support.judging import OPENVINO, around, blamed, convnet, judge
from ulpine.errors import BackendError
from ulpine.graph.evaluate import declared_step
from ulpine.graph.model import Port
from ulpine.numerics.formats import BFLOAT16


def deep(blocks):
    lines = [f"m{i} = MatMul(x{i}, w{i})\n t{i} = Tanh(m{i})\n x{i + 1} = Add(x{i}, t{i})" for i in range(blocks)]
    weights = {f"w{i}": normal(24, 24, seed=i) / 12 for i in range(blocks)}
    return graph(f"g (float[20,24] x0) => (float[20,24] x{blocks}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("fault", [backends.scaled, backends.one_element, backends.shifted_row])
def test_a_faulty_fusion_is_found_deep_in_a_model(fault):
    result = judge(deep(40), faulty(fused("m17", "t17"), fault))
    assert blamed(result) == [["m17", "t17"]]


def test_repeats_of_a_faulty_fusion_are_one_finding():
    pairs = [fused(f"m{i}", f"t{i}") for i in (3, 20, 38)]
    result = judge(deep(40), faulty(lambda node, g: any(pair(node, g) for pair in pairs), backends.scaled))
    assert blamed(result) == [["m3", "t3", "m20", "t20", "m38", "t38"]]


def test_a_hidden_fault_is_found_beside_a_plain_one():
    hidden, plain = faulty(fused("m9", "t9"), backends.scaled), faulty(named("x3"), backends.one_element)
    result = judge(deep(12), Stepped(lambda call, g: (plain if call.node.op == "Add" else hidden).step(call, g)))
    assert blamed(result) == [["x3"], ["m9", "t9"]]


def test_a_buffer_shared_by_distant_nodes_is_traced_to_both():
    result = judge(deep(40), faulty(fused("m2", "t35"), editing(lambda y: y * 0.5)))
    assert {"m2", "t35"} <= set(*blamed(result))
    assert len(*blamed(result)) <= 3


def test_a_crash_during_the_search_is_not_taken_for_the_fault():
    inner = faulty(fused("c2", "s"), backends.scaled)

    def step(call, g):
        if [node.label for node in g.nodes] in (["c1"], ["c1", "r1"], ["c2"]):
            raise BackendError("crashed")
        return inner.step(call, g)

    assert blamed(judge(convnet(), Stepped(step))) == [["c2", "s"]]


def test_a_node_that_is_wrong_only_in_the_whole_model_is_named():
    result = judge(deep(20), faulty(lambda node, g: node.label == "t9" and len(g.nodes) == 60, backends.one_element))
    assert blamed(result) == [["t9"]]
    assert "only within the whole model" in result.findings[0].cause


def test_a_fault_in_the_exposed_copy_alone_is_not_the_models():
    class Copying(Stepped):
        def run(self, g, feed, repeat=1):
            run = super().run(g, feed, repeat)
            for outputs in run.outputs if len(g.outputs) == 10 else ():
                outputs["c2"] = outputs["s"]  # as if the Add had worked in place
            return run

    assert judge(convnet(), Copying(lambda call, _: declared_step(call))).verdict == "sound"


def test_a_backend_that_refuses_to_expose_is_judged_node_by_node():
    inner = faulty(named("c2"), backends.scaled)

    def step(call, g):
        if len(g.outputs) > 3:
            raise BackendError("too many outputs")
        return inner.step(call, g)

    result = judge(convnet(), Stepped(step))
    assert (blamed(result), result.judged) == ([["c2"]], 10)


class OnlyFinal(Stepped):
    """As a runner that writes the first output and no other."""

    def run(self, g, feed, repeat=1):
        return super().run(replace(g, outputs=g.outputs[:1]), feed, repeat)


def test_nodes_whose_outputs_are_withheld_are_judged_alone_and_in_their_span():
    result = judge(deep(2), OnlyFinal(lambda call, _: declared_step(call)))
    assert (result.verdict, result.nodes[0].note) == ("sound", "judged without all of its own tensors")
    assert blamed(judge(deep(2), OnlyFinal(faulty(named("t1"), backends.scaled).step))) == [["t1"]]


LAYER_NORM = """mean = ReduceMean<axes=[-1]>(a)
    d = Sub(a, mean)
    q = Pow(d, power)
    v = ReduceMean<axes=[-1]>(q)
    ve = Add(v, eps)
    sd = Sqrt(ve)
    n = Div(d, sd)
    k = Mul(n, gain)
    b = Add(k, bias)"""
GELU = "h = Div(a, root)\n f = Erf(h)\n p = Add(f, one)\n q = Mul(a, p)\n b = Mul(q, half)"


@pytest.mark.parametrize("spec", ["onnxruntime", OPENVINO])
@pytest.mark.parametrize(
    "model",
    [
        around(LAYER_NORM, width=64, power=2.0, eps=1e-5, gain=normal(64), bias=normal(64, seed=1)),
        around(GELU, width=64, root=2**0.5, one=1.0, half=0.5),
        around("d = Sub(a, mean)\n b = Mul(d, gain)", width=64, mean=normal(64) / 2, gain=normal(64, seed=1)),
    ],
    ids=["layer norm", "gelu", "regrouped"],
)
def test_healthy_fusions_raise_no_alarm(real, spec, model):
    assert judge(model, real(spec)).findings == ()


def test_a_real_faulty_fusion_is_found_with_a_verified_workaround(real):
    """ONNX Runtime takes a normalisation by the fourth moment for a layer norm."""
    model = around(LAYER_NORM, power=4.0, eps=1e-5, gain=normal(16), bias=normal(16, seed=1))
    (finding,) = judge(model, real("onnxruntime")).findings
    assert (finding.verdict, finding.nodes) == ("wrong", ["mean", "d", "q", "v", "ve", "sd", "n", "k", "b"])
    assert "optimize=off" in finding.workaround


def test_a_mask_in_the_outputs_hides_no_faulty_fusion():
    mask = np.float32([0] * 22 + [-1e9] * 2)
    text = "g (float[20,24] x) => (float[20,24] y) { m = MatMul(x, w)\n t = Tanh(m)\n y = Add(t, mask) }"
    model = graph(text, w=normal(24, 24) / 5, mask=mask)
    assert blamed(judge(model, faulty(fused("m", "t"), backends.scaled))) == [["m", "t"]]


def test_a_fault_that_no_piece_shows_is_traced_by_exposing():
    pair = fused("m9", "t9")
    model = replace(deep(20), inputs=(Port("x0", np.dtype(np.float32), ("rows", 24)),))
    backend = faulty(lambda node, g: g.inputs[0].shape[0] == "rows" and pair(node, g), editing(np.negative))
    assert blamed(judge(model, backend, {"x0": normal(20, 24)})) == [["m9", "t9"]]


def reading_an_input(*labels):
    """Chooses a fusion, but only where its first node reads an input of the graph."""

    def chosen(node, g):
        first = next((other for other in g.nodes if other.label == labels[0]), None)
        return fused(*labels)(node, g) and first.inputs[0] in (port.name for port in g.inputs)

    return chosen


def test_a_fault_that_only_a_cut_sets_off_is_noted_and_accuses_no_one():
    narrow = faulty(reading_an_input("m2", "t2"), editing(np.negative), narrow_step(BFLOAT16))
    wider = fused("t5", "x6")  # a healthy fusion, since identical runs would call for no search
    result = judge(
        deep(6), Stepped(lambda call, g: declared_step(call) if wider(call.node, g) else narrow.step(call, g))
    )
    assert [finding.kind for finding in result.findings] == ["bf16"]
    assert "does not reach. Cut out, m2 (MatMul) and 1 more node" in result.notes[0]


def test_the_same_fault_is_accused_where_the_model_reaches_it():
    backend = faulty(reading_an_input("m0", "t0"), editing(np.negative), narrow_step(BFLOAT16))
    assert blamed(judge(deep(6), backend)) == [["m0", "t0"]]


def test_a_real_fault_of_those_nodes_is_still_found_behind_their_feeders():
    of_cut, always = reading_an_input("m2", "t2"), fused("m2", "t2")
    bf16 = narrow_step(BFLOAT16)
    steps = faulty(of_cut, editing(np.negative), bf16).step, faulty(always, editing(lambda y: y * 1.5), bf16).step
    backend = Stepped(lambda call, g: steps[not of_cut(call.node, g)](call, g))
    (nodes,) = blamed(judge(deep(6), backend))
    assert {"m2", "t2"} <= set(nodes)


def test_a_skipped_rounding_is_imprecise(real):
    model = around("u = Add(a, k)\n h = Cast<to=10>(u)\n f = Cast<to=1>(h)\n b = Sub(f, k)", k=100.0)
    assert judge(model, real("onnxruntime")).verdict == "sound"
    (finding,) = judge(model, real(OPENVINO)).findings
    assert (finding.verdict, finding.kind) == ("imprecise", "skipped-rounding")
    assert "h" in finding.nodes


def test_a_saturated_stand_in_for_infinity_is_a_fault_only_where_it_matters(real):
    """OpenVINO holds int64 in 32 bits."""
    end = "top = Constant<value_ints=[9223372036854775807]>()\n far = Concat<axis=0>(top)\n"
    harmless = around(end + "b = Slice(a, zero, far, one)", zero=np.int64([0]), one=np.int64([1]))
    assert judge(harmless, real(OPENVINO)).findings == ()
    used = graph("g (int64[1] x) => (int64[1] y) { " + end + "y = Sub(far, x) }")
    assert judge(used, real(OPENVINO)).verdict == "wrong"


def test_a_quantiser_that_flips_at_a_tie_raises_no_alarm(real):
    lines = [
        f"m{i} = MatMul(x{i}, w{i})\n q{i} = QuantizeLinear(m{i}, s, z)\n x{i + 1} = DequantizeLinear(q{i}, s, z)"
        for i in range(12)
    ]
    weights = {f"w{i}": normal(96, 96, seed=i) / 9.5 for i in range(12)}
    text = f"g (float[600,96] x0) => (float[600,96] x12) {{ {' '.join(lines)} }}"
    result = judge(graph(text, s=np.float32(3e-4), z=np.int16(0), **weights), real("onnxruntime"))
    assert result.verdict == "sound"
    assert result.outputs[0].max_rel > 1e-5  # some did flip


def test_a_thorough_check_finds_a_faulty_fusion_under_far_larger_values():
    text = (
        "g (float[20,24] x) => (float[20,24] y) { u = MatMul(x, big)\n m = MatMul(x, w)\n t = Tanh(m)\n y = Add(u, t) }"
    )
    model = graph(text, big=normal(24, 24, seed=1) * 1e4, w=normal(24, 24) / 5)
    assert blamed(judge(model, faulty(fused("m", "t"), backends.scaled), thorough=True)) == [["m", "t"]]


def test_a_faulty_fusion_is_found_under_bf16_by_the_bulk_of_its_error():
    def off_by(factor):
        edit = editing(lambda y: BFLOAT16.round(y * np.float32(factor)))
        return faulty(fused("x3", "m3"), edit, narrow_step(BFLOAT16))

    def chained(i):
        return f"m{i} = MatMul(x{i}, w)\n x{i + 1} = Relu(m{i})"

    lines = " ".join(map(chained, range(12)))
    model = graph(f"g (float[20,24] x0) => (float[20,24] x12) {{ {lines} }}", w=normal(24, 24) / 3.5)
    assert blamed(judge(model, off_by(1.05))) == [["x3", "m3"]]
    assert blamed(judge(model, off_by(1.004))) == []


def test_a_node_whose_operand_a_guilty_node_overwrites_is_not_accused():
    guilty, spoilt = faulty(named("r2"), backends.scaled), faulty(behind_r2, backends.one_element)
    backend = Stepped(lambda call, g: (guilty if call.node.label == "r2" else spoilt).step(call, g))
    assert blamed(judge(convnet(), backend)) == [["r2"]]


def behind_r2(node, g):
    return node.label == "c3" and any(other.label == "r2" for other in g.nodes)


def test_an_integer_kernel_that_saturates_is_told_by_its_weights():
    def saturating(compute, operands):
        x, w = operands
        pairs = (np.rint(x / 0.01)[:, :, None] * np.rint(w / 0.01)).reshape(len(x), -1, 2, w.shape[1]).sum(2)
        return np.clip(pairs, -(2**15), 2**15 - 1).sum(1) * 1e-4

    text = """g (uint8[8,64] x) => (float[8,32] y) {
        a = DequantizeLinear(x, s)
        w = DequantizeLinear(q, s)
        y = MatMul(a, w)
    }"""
    model = graph(text, q=np.random.default_rng(0).integers(-127, 128, (64, 32), np.int8), s=np.float32(0.01))
    (finding,) = judge(model, faulty(fused("a", "w", "y"), saturating)).findings
    assert ("pairs of products saturate" in finding.cause, finding.nodes[0]) == (True, "y")
    (finding,) = judge(model, faulty(fused("a", "w", "y"), backends.scaled)).findings
    assert "saturate" not in finding.cause


def test_a_faulty_fusion_with_a_node_that_has_a_choice_shows_in_the_other_elements(real):
    """A third of these positions lie on a tie, where either neighbour is right."""
    text = """g (float[1,2,5,5] x) => (float[1,2,15,15] y) {
        t = Tanh(x)
        r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(t, , scales)
        y = Neg(r)
    }"""
    model = graph(text, scales=np.float32([1, 1, 3, 3]))
    assert judge(model, real("onnxruntime")).verdict == "sound"
    result = judge(model, faulty(fused("t", "r"), backends.scaled))
    assert blamed(result) == [["t", "r"]]


def masked_blocks(dtype):
    """Fifty-four nodes, so that every long window passes several norms and comparisons."""

    def block(i):
        return f"""m{i} = MatMul(x{i}, w{i})
            a{i} = Add(m{i}, bias)
            g{i} = Greater(x0, zero)
            t{i} = Where(g{i}, a{i}, zero)
            s{i} = Add(x{i}, t{i})
            x{i + 1} = LayerNormalization(s{i}, ones)"""

    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {f"w{i}": normal(24, 24, seed=i, dtype=dtype) / 5 for i in range(9)}
    weights |= {"bias": normal(24, dtype=dtype), "zero": dtype(0), "ones": np.ones(24, dtype)}
    return graph(f"g ({kind}[20,24] x0) => ({kind}[20,24] x9) {{ {' '.join(map(block, range(9)))} }}", **weights)


@pytest.mark.parametrize("group", [["m8", "a8"], ["m4", "a4", "g4", "t4"]])
def test_a_faulty_fusion_that_long_windows_drown_is_found_in_float16(group):
    backend = faulty(fused(*group), editing(lambda y: y * np.float32(1.04)))
    assert blamed(judge(masked_blocks(np.float16), backend)) == [group]


def test_a_comparison_in_one_short_window_does_not_blunt_the_others():
    backend = faulty(fused("t5", "s5"), editing(lambda y: BFLOAT16.round(y * np.float32(1.15))), narrow_step(BFLOAT16))
    assert blamed(judge(masked_blocks(np.float32), backend)) == [["t5", "s5"]]
