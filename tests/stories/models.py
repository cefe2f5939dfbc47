"""Small seeded stand-ins for the models of the stories, with the same kinds of layer."""

import numpy as np

from tests.support.graphs import model, normal

INT64_MAX = np.iinfo(np.int64).max


def weights(**shapes):
    """Scaled by their fan-in, so that values keep their size from layer to layer."""
    return {
        name: normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0]))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def detector():
    """As in YOLO: convolutions with SiLU, a split block, pooling, upsampling, and a head that decodes boxes."""
    return model(
        """g (float[1,3,16,16] images) => (float[1,7,64] detections) {
            stem = Conv<strides=[2,2], pads=[1,1,1,1]>(images, w_stem)
            gate = Sigmoid(stem)
            silu = Mul(stem, gate)
            kept, worked = Split<axis=1, num_outputs=2>(silu)
            bottleneck = Conv<pads=[1,1,1,1]>(worked, w_bottleneck)
            shortcut = Add(worked, bottleneck)
            pool = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(shortcut)
            upsample = Resize<mode="nearest">(pool, "", twice)
            neck = Concat<axis=1>(kept, shortcut, upsample)
            head = Conv(neck, w_head)
            cells = Reshape(head, flat)
            sides = Slice(cells, zero, four, one)
            classes = Slice(cells, four, last, one)
            corners = Sub(anchors, sides)
            boxes = Mul(corners, strides)
            scores = Sigmoid(classes)
            detections = Concat<axis=1>(boxes, scores)
        }""",
        **weights(w_stem=(8, 3, 3, 3), w_bottleneck=(4, 4, 3, 3), w_head=(7, 12, 1, 1)),
        twice=np.float32([1, 1, 2, 2]),
        flat=np.int64([1, 7, 64]),
        zero=np.int64([0]),
        one=np.int64([1]),
        four=np.int64([4]),
        last=np.int64([INT64_MAX]),
        anchors=np.arange(64, dtype=np.float32) % 8 + 0.5,
        strides=np.float32([[2], [4], [2], [4]]),
    )


def classifier(side=16, classes=10):
    """A convolution, both kinds of pool, and a linear layer. The average leaves its padding out."""
    return model(
        f"""g (float[1,3,{side},{side}] image) => (float[1,{classes}] logits) {{
            conv = Conv<strides=[2,2], pads=[1,1,1,1]>(image, filters)
            max_pool = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(conv)
            average_pool = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=0>(max_pool)
            features = ReduceMean<keepdims=0>(average_pool, plane)
            logits = MatMul(features, dense)
        }}""",
        **weights(filters=(7, 3, 3, 3), dense=(7, classes)),
        plane=np.int64([2, 3]),
    )


_STEM = """
    patches = Conv<strides=[4,4]>(image, w_patches)
    rows = Reshape(patches, flat)
    tokens = Transpose<perm=[0,2,1]>(rows)
    normed = LayerNormalization(tokens, gain)
    qkv = MatMul(normed, w_qkv)
    by_head = Reshape(qkv, heads)
    stacked = Transpose<perm=[0,2,1,3]>(by_head)
    q, k, v = Split<axis=1, num_outputs=3>(stacked)
"""
_TOP = """
    gathered = Transpose<perm=[0,2,1,3]>(mixed)
    joined = Reshape(gathered, width)
    residual = Add(tokens, joined)
    gelu = Gelu(residual)
    pooled = ReduceMean<keepdims=0>(gelu, one)
    logits = MatMul(pooled, w_classes)
"""
ATTENTIONS = {
    # A bias for each relative position, brought into place by padding, reshaping and slicing.
    "botnet": """
        keys = Transpose<perm=[0,1,3,2]>(k)
        content = MatMul(q, keys)
        relative = MatMul(q, w_positions)
        padded = Pad(relative, after)
        unrolled = Reshape(padded, line)
        trimmed = Slice(unrolled, first, past, two)
        skewed = Reshape(trimmed, square)
        bias = Slice(skewed, zero, sixteen, three)
        scores = Add(content, bias)
        attention = Softmax(scores)
        mixed = MatMul(attention, v)
    """,
    # Talking heads: the heads are mixed before and after the Softmax.
    "cait": """
        keys = Transpose<perm=[0,1,3,2]>(k)
        content = MatMul(q, keys)
        scores = Conv(content, w_before)
        attention = Softmax(scores)
        talked = Conv(attention, w_after)
        mixed = MatMul(talked, v)
    """,
    # Attention between channels, on queries and keys of unit length.
    "xcit": """
        q_length = ReduceL2(q, two)
        k_length = ReduceL2(k, two)
        q_unit = Div(q, q_length)
        k_unit = Div(k, k_length)
        queries = Transpose<perm=[0,1,3,2]>(q_unit)
        scores = MatMul(queries, k_unit)
        attention = Softmax(scores)
        mixed = MatMul(v, attention)
    """,
}
_SHAPES = {
    "flat": [1, 8, 16],
    "heads": [1, 16, 6, 4],
    "width": [1, 16, 8],
    "after": [0, 0, 0, 0, 0, 0, 0, 1],
    "line": [1, 2, 512],
    "square": [1, 2, 16, 31],
    "first": [15],
    "past": [511],
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "sixteen": [16],
}


def transformer(name):
    """One block of a vision transformer, with 16 tokens, two heads and one of `ATTENTIONS`."""
    text = f"g (float[1,3,16,16] image) => (float[1,20] logits) {{ {_STEM} {ATTENTIONS[name]} {_TOP} }}"
    constants = {key: np.int64(value) for key, value in _SHAPES.items()} | {"gain": np.ones(8, np.float32)}
    constants |= weights(w_patches=(8, 3, 4, 4), w_qkv=(8, 24), w_classes=(8, 20), w_positions=(4, 31))
    constants |= weights(w_before=(2, 2, 1, 1), w_after=(2, 2, 1, 1))
    return model(text, **{key: value for key, value in constants.items() if f" {key})" in text or f" {key}," in text})
