"""The output of real tools: no healthy change is `wrong`, and a planted one is traced to its node."""

import zlib
from functools import partial

import numpy as np
import onnx
import pytest

from benchmarks.changes import tools
from benchmarks.changes.planted import plant
from tests.support.changes import compared, convnet, encoder, feed_for, through
from tests.support.graphs import model, normal
from ulpine.changes.lowering import lowered
from ulpine.errors import BackendError
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.graph.inputs import make_feed
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import from_proto, to_proto
from ulpine.judge.comparison import relative_error
from ulpine.ops import records

pytestmark = pytest.mark.filterwarnings("ignore")


def calibrated(source, target, **settings):
    tools.static(source, target, [feed_for(onnx.load(source), seed) for seed in (1, 2)], **settings)


def in_turn(*steps):
    def tool(source, target):
        for step in steps:
            step(source, target)
            source = target

    return tool


def normal_floats(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=16)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


CHANGES = {
    "convnet folded": (convnet, tools.onnxscript, set()),
    "convnet dynamic": (convnet, tools.dynamic, {"int8"}),
    "convnet folded, static": (convnet, in_turn(tools.onnxscript, calibrated), {"int8"}),
    "convnet folded, operators": (convnet, in_turn(tools.onnxscript, partial(calibrated, operators=True)), {"int8"}),
    "convnet folded, float16": (convnet, in_turn(tools.onnxscript, tools.float16), {"float16"}),
    "encoder dynamic": (encoder, partial(tools.dynamic, per_channel=True), {"int8"}),
    "encoder static": (encoder, calibrated, {"int8"}),
    "encoder 4-bit": (encoder, partial(tools.four_bits, op_types_to_quantize=("MatMul", "Gather")), {"int4"}),
    "encoder 4-bit, 8-bit activations": (encoder, tools.FURTHER["4-bit-asymmetric"], {"int4", "int8"}),
    "encoder NF4": (encoder, normal_floats, {"int4"}),
    "encoder fused": (encoder, tools.fused, set()),
    "encoder float16": (encoder, partial(tools.float16, keep_io_types=False), {"float16"}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_tool_is_cleared_and_a_mistake_in_its_output_is_traced(real, tmp_path, case):
    build, tool, kinds = CHANGES[case]
    original, backend = build(), real("onnxruntime")
    changed, feed = through(tool, original, tmp_path), feed_for(original)

    result = compared(original, changed, backend, inputs=feed)
    assert {(f.verdict, f.kind) for f in result.findings} == {("imprecise", kind) for kind in kinds}
    assert (result.judged, bool(result.layers)) == (len(result.nodes), bool(kinds))

    graph, rng, traced = from_proto(changed), np.random.default_rng(zlib.crc32(case.encode())), 0
    own = make_feed(graph, feed)[0]
    healthy = backend.run(graph, own).outputs[0]
    while traced < 4:
        faulty, label, words = plant(graph, rng)
        try:
            outputs = backend.run(faulty, own).outputs[0]
        except BackendError:
            continue
        if max(relative_error(outputs[name], healthy[name]) for name in healthy) > 1e-2:
            first = compared(original, to_proto(faulty), backend, inputs=feed).findings[0]
            assert (first.verdict, label in first.nodes) == ("wrong", True), (label, words, first)
            traced += 1


def test_a_quantised_lstm_is_imprecise(real, tmp_path):
    text = "g (float[5,2,8] x) => (float[5,1,2,6] y) { y = LSTM<hidden_size=6>(x, w, r, b) }"
    original = model(text, 17, w=normal(1, 24, 8) / 3, r=normal(1, 24, 6, seed=1) / 3, b=normal(1, 48, seed=2))
    changed = through(tools.dynamic, original, tmp_path)
    assert changed.graph.node[-1].op_type == "DynamicQuantizeLSTM"
    assert [f.kind for f in compared(original, changed, real("onnxruntime")).findings] == ["int8"]


def test_a_quantised_model_is_the_same_as_itself_and_as_its_optimised_copy(real, tmp_path):
    quantised = through(calibrated, convnet(), tmp_path)
    for changed in (quantised, through(tools.onnxscript, quantised, tmp_path)):
        assert compared(quantised, changed, real("onnxruntime")).verdict == "sound"


QUANTISED = [
    record
    for (_, op), record in records().items()
    if record.cases and (op.startswith(("QLinear", "QGemm", "QAtt", "QEmbed")) or "Integer" in op or "Bits" in op)
] + [records()["com.microsoft", op] for op in ("MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeMatMul")]


@pytest.mark.parametrize("record", QUANTISED, ids=lambda record: record.op)
def test_a_lowered_operator_gives_what_its_record_does(record):
    for case in record.cases(np.random.default_rng(0)):
        operands = {f"x{index}": value for index, value in enumerate(case.inputs) if value is not None}
        names = [f"x{index}" if value is not None else "" for index, value in enumerate(case.inputs)]
        outputs = [f"y{index}" for index in range(case.outputs)]
        node = onnx.helper.make_node(record.op, names, outputs, "n", domain=record.domain, **case.attrs)
        proto = model("g () => () {}")
        proto.graph.node.append(node)
        graph = Graph(from_proto(proto).nodes, (), (Port("y0"),), operands, {"": 21, "com.microsoft": 1})
        parts = lowered(graph).graph
        got, right = (evaluate(one, {}, declared_step)["y0"].astype(np.float64) for one in (parts, graph))
        assert len(parts.nodes) > 1
        step = 1 if record.op.startswith(("QLinear", "QGemm")) else 0
        np.testing.assert_allclose(got, right, atol=step + 0.02 * np.abs(right).max() * (not step))
