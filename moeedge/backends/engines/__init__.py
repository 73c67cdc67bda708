"""ONNX graphs cut at each router, and the dispatcher that runs them on TensorRT or ONNX Runtime."""
