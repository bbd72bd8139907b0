"""Lets a TorchScript model be the model to compile."""
