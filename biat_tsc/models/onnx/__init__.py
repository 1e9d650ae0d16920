"""Conversion of JAX functions to ONNX models, and int8 inference in ONNX Runtime."""
