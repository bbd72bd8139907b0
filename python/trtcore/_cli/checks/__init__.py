"""The checks of `trtcore doctor --full`. Each is a function that raises if the GPU or TensorRT fails it."""
