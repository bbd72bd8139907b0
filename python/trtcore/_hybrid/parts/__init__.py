"""Compiles the parts of a model that cannot be captured whole."""
