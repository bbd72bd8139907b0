"""Lower precision, as far as PyTorch and ONNX models share it. The rules are in csrc/graph/precision.h."""
