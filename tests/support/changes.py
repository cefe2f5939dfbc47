"""Small models to change, and a comparison of them."""

import numpy as np
import onnx

import ulpine
from tests.support.graphs import model, normal


def weights(*shape, seed):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(shape[0] if len(shape) == 2 else np.prod(shape[1:])))


def convnet():
    return model(
        """g (float[n,3,12,12] x) => (float[n,10] logits) {
            c1 = Conv<pads=[1,1,1,1]>(x, w1)
            n1 = BatchNormalization(c1, gamma, beta, mean, variance)
            r1 = Relu(n1)
            p1 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
            c2 = Conv<pads=[1,1,1,1], group=16>(p1, w2, b2)
            r2 = Clip(c2, zero, top)
            c3 = Conv(r2, w3, b3)
            gate = Sigmoid(c3)
            gated = Mul(gate, p1)
            sum = Add(gated, r2)
            pooled = GlobalAveragePool(sum)
            flat = Flatten(pooled)
            logits = Gemm<transB=1>(flat, w4, b4)
        }""",
        opset=17,
        w1=weights(16, 3, 3, 3, seed=1),
        gamma=normal(16, seed=2),
        beta=normal(16, seed=3),
        mean=normal(16, seed=4) / 4,
        variance=np.exp(normal(16, seed=5) / 2),
        w2=weights(16, 1, 3, 3, seed=6),
        b2=normal(16, seed=7),
        zero=np.float32(0),
        top=np.float32(2),
        w3=weights(16, 16, 1, 1, seed=8),
        b3=normal(16, seed=9),
        w4=weights(10, 16, seed=10),
        b4=normal(10, seed=11) / 4,
    )


def encoder():
    return model(
        """g (int64[n,t] input_ids, int64[n,t] attention_mask) => (float[n,t,32] hidden) {
            e = Gather(table, input_ids)
            h = LayerNormalization<epsilon=1e-12>(e, gamma, beta)
            seen = Cast<to=1>(attention_mask)
            unseen = Sub(one, seen)
            low = Mul(unseen, lowest)
            mask = Unsqueeze(low, second)
            q = MatMul(h, wq)
            k = MatMul(h, wk)
            v = MatMul(h, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            qk = MatMul(q, kt)
            scaled = Div(qk, root)
            masked = Add(scaled, mask)
            p = Softmax(masked)
            mixed = MatMul(p, v)
            skip = Add(mixed, h)
            up = MatMul(skip, wu)
            biased = Add(up, bias)
            act = Tanh(biased)
            down = MatMul(act, wd)
            total = Add(down, skip)
            hidden = LayerNormalization<epsilon=1e-12>(total, gamma, beta)
        }""",
        opset=17,
        table=normal(50, 32),
        gamma=1 + normal(32, seed=1) / 4,
        beta=normal(32, seed=2) / 4,
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
        second=np.int64([1]),
        root=np.float32(np.sqrt(32)),
        bias=normal(64, seed=3),
        **{f"w{name}": weights(32, 32, seed=seed) for seed, name in enumerate("qkv", 4)},
        wu=weights(32, 64, seed=7),
        wd=weights(64, 32, seed=8),
    )


def feed_for(proto, seed=0):
    if proto.graph.input[0].name == "x":
        return {"x": normal(2, 3, 12, 12, seed=seed)}
    ids = np.random.default_rng(seed).integers(0, 50, (2, 9))
    return {"input_ids": ids, "attention_mask": (np.arange(9) < np.array([[9], [6]])).astype(np.int64)}


def through(tool, proto, folder, **settings):
    """The model after one of the tools in benchmarks/changes/tools.py."""
    onnx.save(proto, folder / "original.onnx")
    tool(folder / "original.onnx", folder / "changed.onnx", **settings)
    return onnx.load(folder / "changed.onnx")


def compared(original, changed, on="numpy", **settings):
    (result,) = ulpine.compare(original, changed, on, **settings).results
    return result
