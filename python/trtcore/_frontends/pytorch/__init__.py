"""The front end for PyTorch models."""
