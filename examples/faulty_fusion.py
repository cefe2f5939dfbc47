"""Writes fusion.onnx, a model of four nodes that ONNX Runtime 1.32 computes wrongly.

    python examples/faulty_fusion.py
    ulpine check fusion.onnx --on onnxruntime

Every node is right alone. The optimiser folds the Transpose into the MatMul, and loses it if the other operand is a
vector.
"""

import onnx

TEXT = """
<ir_version: 10, opset_import: ["": 17]>
scoring (float[6,6] features, float[6] query) => (float[6] scores) {
    [squash] squashed = Tanh(features)
    [turn] turned = Transpose(squashed)
    [project] logits = MatMul(turned, query)
    [score] scores = Sigmoid(logits)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(TEXT), "fusion.onnx")
