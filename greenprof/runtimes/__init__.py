"""Runs a model, whether it is a Python callable, a torch module or an ONNX model, behind one protocol."""
