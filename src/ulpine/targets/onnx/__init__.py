"""An ONNX model on a backend."""
