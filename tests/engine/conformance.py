"""Holding the engine to the onnx package's node tests and to the operator records."""

from dataclasses import dataclass, replace

from tests.support.conformance import EXCUSES, RANDOM, Excuse
from tests.support.graphs import graph as parsed
from ulpine.engine import Engine
from ulpine.errors import BackendError
from ulpine.graph.evaluate import call_of, declared_step, evaluate, typed
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.precision.arithmetic import Precision

GPU, FOLDED, HOST, REFUSED, EXCUSED, WRONG = "gpu", "folded", "host", "refused", "excused", "wrong"
_EXCUSES = (
    *EXCUSES,
    Excuse(
        r"logsoftmax_small_log_probability_float32_.*_expanded(_ver18)?",
        "The expanded graph takes Log(1 + 3e-8), which is 0 in float32.",
    ),
)


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""


def node_test_outcome(test, **options):
    """A test counts as GPU if it passes, ran a kernel, and left no node to the host."""
    engine = Engine(test.graph, **{"launch": "validate", **options})
    try:
        outputs = engine.run(test.feed)
    except BackendError as error:
        return Outcome(REFUSED, str(error))
    listed = [outputs[port.name] for port in test.graph.outputs]
    if difference := test.difference(listed):
        return Outcome(EXCUSED if is_excused(test, listed) else WRONG, difference)
    if engine.on_host:
        return Outcome(HOST, ", ".join(sorted({node.op for node in test.graph.nodes if node.label in engine.on_host})))
    return Outcome(GPU if engine.plans() else FOLDED)


def is_excused(test, outputs):
    """Where the expected output is at fault, the engine must agree with the reference instead."""
    if RANDOM.covers(test.name):
        return True
    if not any(excuse.covers(test.name) for excuse in _EXCUSES):
        return False
    reference = list(evaluate(test.graph, test.feed, declared_step).values())
    return not replace(test, expected=reference, rtol=2e-3, atol=1e-6).difference(outputs)


def misses(graph, feed, outputs, lenient=False):
    """The outputs of a graph of one node that lie outside its record's allowance, by default the strict one."""
    (node,) = graph.nodes
    call = call_of(node, {name: typed(value) for name, value in {**graph.weights, **feed}.items()})
    precision = Precision(lenient=lenient, narrow_steps=True)
    for comparison in compare_node(call, [outputs.get(name) for name in node.outputs], precision):
        if not comparison.passes or comparison.got.dtype != comparison.dtype:
            yield f"{comparison.name} ({comparison.got.dtype}) is off by {comparison.score:.3g} allowances"


def node_graph(text, opset=21, weights=None, **feed):
    """A graph of the nodes in `text`, such as `y, i = TopK(x, k)`, whose outputs are those of the last line."""
    outputs = text.strip().splitlines()[-1].partition("=")[0]
    return parsed(f"g ({', '.join(feed)}) => ({outputs}) {{ {text} }}", opset, **(weights or {}))


def run_on_gpu(graph, feed, **options):
    engine = Engine(graph, **{"launch": "validate", **options})
    outputs = engine.run(feed)
    assert engine.on_host == ()
    return outputs


def judged(text, opset=21, weights=None, lenient=False, **feed):
    """Runs one node on the GPU, asserts that it is within its allowance, and returns its outputs."""
    graph = node_graph(text, opset, weights, **feed)
    outputs = run_on_gpu(graph, feed)
    assert list(misses(graph, feed, outputs, lenient)) == []
    return outputs
