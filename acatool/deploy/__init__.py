"""ONNX export and latency measurement."""
