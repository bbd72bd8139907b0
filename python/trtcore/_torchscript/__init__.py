"""Compiled modules as TorchScript, and TorchScript as the model to compile."""
