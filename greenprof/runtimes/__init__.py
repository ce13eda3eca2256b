"""What can run a model: a Python callable, a torch module or ONNX Runtime, each behind one protocol."""
