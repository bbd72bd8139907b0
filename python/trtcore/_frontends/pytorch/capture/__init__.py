"""Captures a PyTorch model as graphs of ATen operators that cover its range of shapes."""
