"""Finds the operator at which a compiled module parts from its model."""
