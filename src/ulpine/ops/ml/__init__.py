"""The operators of `ai.onnx.ml`: trees, linear models, support vector machines and the steps that feed them."""
