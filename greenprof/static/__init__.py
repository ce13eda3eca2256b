"""Counts what an ONNX, Core ML or torch model costs from its graph, without running it."""
