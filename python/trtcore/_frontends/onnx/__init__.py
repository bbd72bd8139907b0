"""The front end for ONNX models. It needs the extra `trtcore[onnx]`."""
