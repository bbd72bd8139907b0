"""Tools for the ONNX graphs that serve as networks. They need the extra `trtcore[onnx]`."""
