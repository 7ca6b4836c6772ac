"""Conversion to ONNX, and rewrites of the graph for ONNX Runtime. This package needs the extra `onnx`."""
