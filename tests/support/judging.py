"""Small models for the judge's tests, and a short way to judge one."""

import numpy as np

from tests.support.graphs import graph, normal
from ulpine.graph.inputs import make_feed
from ulpine.judge.options import Options
from ulpine.targets.onnx.examine import examine

OPENVINO = "openvino:cpu,precision=f32"


def judge(model, backend, feed=None, expected=None, **options):
    feed = feed or make_feed(model, None, None, options.get("seed", 0))[0]
    return examine(model, feed, [backend], Options(**options), expected)[0]


def blamed(result, verdict="wrong"):
    return [finding.nodes for finding in result.findings if finding.verdict == verdict]


def convnet(dtype=np.float32):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    shapes = {"w1": (24, 3, 3, 3), "w2": (24, 24, 3, 3), "w3": (16, 24, 1, 1), "w4": (16, 10), "b2": (24,)}
    weights = {
        n: (normal(*s, seed=i) / np.sqrt(np.prod(s[1:]))).astype(dtype) for i, (n, s) in enumerate(shapes.items())
    }
    return graph(
        f"""g ({kind}[1,3,14,14] x) => ({kind}[1,10] y) {{
            c1 = Conv<pads=[1,1,1,1]>(x, w1)
            r1 = Relu(c1)
            c2 = Conv<pads=[1,1,1,1]>(r1, w2, b2)
            s = Add(c2, r1)
            r2 = Relu(s)
            c3 = Conv(r2, w3)
            t = Tanh(c3)
            p = GlobalAveragePool(t)
            f = Flatten(p)
            y = MatMul(f, w4)
        }}""",
        **weights,
    )


def around(middle, opset=17, width=16, **weights):
    """`middle`, which makes `b` from `a`, between two dense layers."""
    return graph(
        f"""g (float[{width},12] x) => (float[{width},5] y) {{
            m = MatMul(x, first)
            a = Tanh(m)
            {middle}
            e = Elu(b)
            y = MatMul(e, last)
        }}""",
        opset,
        first=normal(12, width, seed=1) / 3,
        last=normal(width, 5, seed=2),
        **{name: np.float32(w) if isinstance(w, float) else w for name, w in weights.items()},
    )
