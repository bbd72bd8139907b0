"""Converts a compiled module to TorchScript."""
