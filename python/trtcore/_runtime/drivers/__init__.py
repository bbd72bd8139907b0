"""The drivers that run a plan: TensorRT, the reference executor and ONNX Runtime."""
