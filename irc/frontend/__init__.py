"""Text, ONNX and Python, to a graph."""
