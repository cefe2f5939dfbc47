"""Seeded random graphs of common layers: real runtimes raise no alarm, and any node that is 1% off is the one named."""

import numpy as np
import pytest

from tests.support.backends import editing, faulty, named
from tests.support.graphs import graph
from tests.support.judging import OPENVINO, blamed, judge

# Each makes {y} from {a} and {b}, earlier tensors; {w} is a matrix, {v} a vector and {k} a scalar.
LAYERS = [
    "{y} = MatMul({a}, {w})",
    "{y}m = MatMul({a}, {w})\n {y} = Add({y}m, {v})",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {v})",
    "{y} = Mul({a}, {v})",
    "{y} = Mul({a}, {b})",
    "{y} = Div({a}, {k})",
    "{y} = Max({a}, {b})",
    "{y} = Relu({a})",
    "{y} = LeakyRelu({a})",
    "{y} = Tanh({a})",
    "{y} = Elu({a})",
    "{y} = Softplus({a})",
    "{y} = HardSwish({a})",
    "{y} = Sin({a})",
    "{y} = Softmax({a})",
    "{y} = LogSoftmax({a})",
    "{y} = LayerNormalization({a}, {v})",
    "{y}s = Sigmoid({a})\n {y} = Mul({a}, {y}s)",
    "{y}p = Softplus({a})\n {y}t = Tanh({y}p)\n {y} = Mul({a}, {y}t)",
    "{y}m = ReduceMean<axes=[-1]>({a})\n {y} = Sub({a}, {y}m)",
    "{y}q = Mul({a}, {a})\n {y}m = ReduceMean<axes=[-1]>({y}q)\n {y}e = Add({y}m, {k})\n {y}r = Sqrt({y}e)\n"
    "{y} = Div({a}, {y}r)",
    "{y}t = Transpose<perm=[0,2,1]>({b})\n {y}s = MatMul({a}, {y}t)\n {y}p = Softmax({y}s)\n {y} = MatMul({y}p, {b})",
    "{y}g = Greater({a}, {b})\n {y} = Where({y}g, {a}, {v})",
]


def random_graph(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    rows, width, depth = rng.integers(2, 20), rng.integers(8, 70), rng.integers(4, 14)
    lines, weights = [], {}
    for i in range(depth):
        drawn = {
            "w": rng.normal(0, width**-0.5, (width, width)),
            "v": rng.normal(0, 1, width),
            "k": rng.uniform(0.5, 2),
        }
        layer = rng.choice(LAYERS)
        weights |= {f"{key}{i}": np.asarray(value, dtype) for key, value in drawn.items() if f"{{{key}}}" in layer}
        lines.append(
            layer.format(a=f"t{i}", b=f"t{rng.integers(i + 1)}", y=f"t{i + 1}", w=f"w{i}", v=f"v{i}", k=f"k{i}")
        )
    port = f"{'float' if dtype == np.float32 else 'float16'}[2,{rows},{width}]"
    return graph(f"g ({port} t0) => ({port} t{depth}) {{ {' '.join(lines)} }}", 17, **weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("spec", "seeds"), [("onnxruntime", 25), (OPENVINO, 6)])
def test_no_node_of_a_healthy_runtime_is_wrong(real, spec, seeds, dtype):
    for seed in range(seeds):
        result = judge(random_graph(seed, dtype), real(spec))
        assert (blamed(result), result.judged) == ([], len(result.nodes)), seed


def test_any_node_that_is_off_is_the_one_named():
    @editing
    def off(y):
        y.reshape(-1)[np.abs(y).argmax()] *= 1.01

    for seed in range(30):
        model = random_graph(seed)
        label = np.random.default_rng(seed).choice([node.label for node in model.nodes if node.op != "Greater"])
        result = judge(model, faulty(named(label), off))
        assert blamed(result) == [[label]] or not result.outputs[0].high, seed
