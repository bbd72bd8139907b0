"""The TorchScript form of a compiled module."""
