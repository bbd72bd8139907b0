"""Records the PyTorch operators that an ONNX model is translated into, as a graph with symbolic sizes."""
