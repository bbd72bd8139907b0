"""The layer that turns a network into a plan, by driving TensorRT's builder."""
